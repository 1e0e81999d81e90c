// OLMo 2 (Team OLMo, 2024): norms after the branches, and over all queries and all keys.
#include "model/transformer.hpp"

namespace lockstep::model::families {

Family olmo2() {
  Family family = llama_variant("olmo2", "OLMo 2", "Olmo2");
  family.defaults["model.norm_placement"] = "post";
  family.defaults["model.qk_norm"] = "whole";
  family.architecture.modules["attention_post_norm"] = {"post_attention_layernorm"};
  family.architecture.modules["mlp_post_norm"] = {"post_feedforward_layernorm"};
  family.architecture.map_config = [](ConfigMap& config) {
    map_usual_config(config, {.epsilon = "1e-5", .padding_id = "1"});
    config.flags("model.biases", {"attention_bias"}, {"none", "attention"});
  };
  using enum GgufArchitecture::Has;
  family.gguf = {{.name = "olmo2",
                  .norm_placement = NormPlacement::post,
                  .qk_norm = QkNorm::whole,
                  .output_matrix = always,
                  .window = optionally,
                  .scales_windows = false},
                 {.name = "exaone4",
                  .norm_placement = NormPlacement::post,
                  .qk_norm = QkNorm::head,
                  .most_layers = 63,
                  .rotary_divisors = true}};
  return family;
}

}  // namespace lockstep::model::families
