// Granite 3 (IBM, 2024): a Llama with four multipliers.
#include "model/transformer.hpp"

namespace lockstep::model::families {

Family granite() {
  Family family = llama_variant("granite", "Granite", "Granite");
  family.architecture.map_config = [](ConfigMap& config) {
    map_usual_config(config, {});
    config.flags("model.biases", {"attention_bias", "mlp_bias"}, {"none", "attention", "mlp", "all"});
    config.real("model.embedding_multiplier", "embedding_multiplier");
    config.real("model.attention_multiplier", "attention_multiplier", "1");
    config.real("model.residual_multiplier", "residual_multiplier");
    config.real("model.logit_divisor", "logits_scaling");
  };
  return family;
}

}  // namespace lockstep::model::families
