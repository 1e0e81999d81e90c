// Gemma 2 (Gemma Team, 2024): norms around the branches, soft caps, and a window in every other layer.
#include "model/transformer.hpp"

namespace lockstep::model::families {
namespace {

void map_gemma2(ConfigMap& config) {
  map_usual_config(config, {.positions = "8192",
                            .kv_heads = "4",
                            .head_size = "256",
                            .padding_id = "0",
                            .activation_member = "hidden_activation"});
  config.flags("model.biases", {"attention_bias"}, {"none", "attention"});
  config.inverse_root("model.attention_multiplier", "query_pre_attn_scalar", 256);
  config.optional("model.logit_cap", "final_logit_softcapping");
  config.constant("use_bidirectional_attention", false);
  config.optional("model.attention_cap", "attn_logit_softcapping");
  config.windows({"4096", ConfigMap::Windows::Layers::but_every_nth, 2});
}

}  // namespace

Family gemma2() {
  Family family = llama_variant("gemma2", "Gemma 2", "Gemma2");
  family.defaults["model.norm"] = "rms-1p";
  family.defaults["model.norm_placement"] = "both";
  family.defaults["model.norm_epsilon"] = "1e-6";
  family.defaults["model.activation"] = "geglu-tanh";
  family.defaults["model.tied"] = "true";
  family.defaults["model.embedding_multiplier"] = "0";
  family.defaults["model.attention_cap"] = "50";
  family.defaults["model.logit_cap"] = "30";
  family.defaults["model.window"] = "4096";
  family.defaults["model.window_layers"] = "1,0";
  Architecture& theirs = family.architecture;
  theirs.map_config = map_gemma2;
  theirs.find_lack = lack_of_even_heads;
  theirs.modules["attention_post_norm"] = {"post_attention_layernorm"};
  theirs.modules["mlp_norm"] = {"pre_feedforward_layernorm"};
  theirs.modules["mlp_post_norm"] = {"post_feedforward_layernorm"};
  using enum GgufArchitecture::Has;
  family.gguf = {{.name = "gemma2",
                  .norm_placement = NormPlacement::both,
                  .activation = Activation::geglu_tanh,
                  .any_head_size = true,
                  .any_rotary_share = true,
                  .output_matrix = never,
                  .attention_cap = always,
                  .logit_cap = always,
                  .window = always,
                  .window_theta = true,
                  .scales_embedding = true,
                  .layers_scaled_by_width = 46},
                 {.name = "gemma",
                  .activation = Activation::geglu_tanh,
                  .any_head_size = true,
                  .any_rotary_share = true,
                  .output_matrix = never,
                  .scales_embedding = true}};
  return family;
}

}  // namespace lockstep::model::families
