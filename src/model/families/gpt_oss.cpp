// gpt-oss (OpenAI, 2025): experts with biases and a clamped SwiGLU, sinks, and a window in every other layer.
#include "model/transformer.hpp"

namespace lockstep::model::families {
namespace {

void map_gpt_oss(ConfigMap& config) {
  map_usual_config(config, {.positions = "131072",
                            .heads = "64",
                            .kv_heads = "8",
                            .head_size = "64",
                            .vocabulary = "201088",
                            .epsilon = "1e-5",
                            .rotary = {.absent = R"({"rope_type": "yarn", "factor": 32, "truncate": false,
                                                     "original_max_position_embeddings": 4096})"}});
  map_experts(config, {"num_local_experts", "num_experts"}, "intermediate_size");
  config.word("model.activation", "hidden_act", {{"silu", "swiglu-clamped"}});
  config.exactly("swiglu_alpha", 1.702);
  config.exactly("swiglu_limit", 7);
  config.flags("model.biases", {"attention_bias"}, {"mlp", "all"});
  config.windows({"128", ConfigMap::Windows::Layers::but_every_nth, 2});
}

}  // namespace

Family gpt_oss() {
  Family family = sparse_variant("gpt_oss", "gpt-oss", "GptOss");
  family.defaults["model.experts"] = "128";
  family.defaults["model.experts_per_token"] = "4";
  family.defaults["model.router_bias"] = "true";
  family.defaults["model.activation"] = "swiglu-clamped";
  family.defaults["model.biases"] = "all";
  family.defaults["model.attention_sinks"] = "true";
  family.defaults["model.rotary_theta"] = "150000";
  family.defaults["model.window"] = "128";
  family.defaults["model.window_layers"] = "1,0";
  Architecture& theirs = family.architecture;
  theirs.map_config = map_gpt_oss;
  theirs.modules["mlp.router"] = {"mlp.router"};
  theirs.modules["mlp.experts.*.gate"] = {"mlp.experts.gate_up_proj"};
  theirs.modules["mlp.experts.*.up"] = {"mlp.experts.gate_up_proj"};
  theirs.modules["mlp.experts.*.down"] = {"mlp.experts.down_proj"};
  theirs.experts = Architecture::Experts::interleaved;
  return family;
}

}  // namespace lockstep::model::families
