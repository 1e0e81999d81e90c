// Qwen3.5 (Qwen Team, 2026): the gated delta rule in three layers of four, and gated attention in the others.
#include "model/transformer.hpp"

namespace lockstep::model::families {
namespace {

void map_qwen3_5(ConfigMap& config) {
  map_usual_config(config, {.positions = "32768",
                            .heads = "16",
                            .kv_heads = "4",
                            .head_size = "256",
                            .vocabulary = "248320",
                            .rotary = {.share = "partial_rotary_factor", .has_sections = true}});
  // It is the convolution's function too.
  config.word("model.activation", "hidden_act", {{"silu", "swiglu"}, {"swish", "swiglu"}});
  config.flags("model.biases", {"attention_bias"}, {"none", "attention"});
  config.constant("attn_output_gate", true);
  config.count("model.delta_key_heads", {"linear_num_key_heads"}, "16");
  config.count("model.delta_value_heads", {"linear_num_value_heads"}, "32");
  config.count("model.delta_key_size", {"linear_key_head_dim"}, "128");
  config.count("model.delta_value_size", {"linear_value_head_dim"}, "128");
  config.count("model.delta_convolution", {"linear_conv_kernel_dim"}, "4");
  config.delta_layers();
}

}  // namespace

Family qwen3_5_text() {
  Family family = llama_variant("qwen3_5_text", "Qwen3.5", "Qwen3_5");
  family.defaults["model.norm"] = "rms-1p";
  family.defaults["model.norm_epsilon"] = "1e-6";
  family.defaults["model.qk_norm"] = "head";
  family.defaults["model.rotary_share"] = "0.25";
  family.defaults["model.attention_gate"] = "true";
  family.defaults["model.delta_layers"] = "1,1,1,0";
  Architecture& theirs = family.architecture;
  theirs.classes.back() = "Qwen3_5TextModel";
  theirs.map_config = map_qwen3_5;
  theirs.find_lack = [](const Settings& settings) -> std::string {
    return settings.delta.layers == LayerPattern{1} ? "a layer with attention" : "";
  };
  theirs.wrapper = {"qwen3_5",
                    "Qwen3_5ForConditionalGeneration",
                    {"model.language_model.", "language_model."},
                    {"visual.", "mtp."}};
  return family;
}

}  // namespace lockstep::model::families
