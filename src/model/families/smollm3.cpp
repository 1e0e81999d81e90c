// SmolLM3 (Bakouch et al., 2025): a Llama in which every fourth layer has no positions.
#include "model/transformer.hpp"

namespace lockstep::model::families {

Family smollm3() {
  Family family = llama_variant("smollm3", "SmolLM3", "SmolLM3");
  family.defaults["model.rotary_layers"] = "1,1,1,0";
  family.defaults["model.rotary_theta"] = "2e6";
  family.defaults["model.tied"] = "true";
  family.defaults["model.norm_epsilon"] = "1e-6";
  family.architecture.map_config = [](ConfigMap& config) {
    map_usual_config(config, {.positions = "32768", .kv_heads = "4", .padding_id = "128004"});
    config.flags("model.biases", {"attention_bias", "mlp_bias"}, {"none", "attention", "mlp", "all"});
    config.rotary_layers();
    config.windows({.size = "0", .layers = ConfigMap::Windows::Layers::unrotated, .is_switched = true});
  };
  family.gguf = {
      {.name = "smollm3", .rotary_layers = {1, 1, 1, 0}, .any_head_size = true, .adjacent_pairs = true}};
  return family;
}

}  // namespace lockstep::model::families
