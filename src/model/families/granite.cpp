// Granite 3 (IBM, 2024): a Llama with four multipliers.
#include "model/transformer.hpp"

namespace lockstep::model::families {

Family granite() {
  Family family = llama_variant("granite", "Granite", "Granite");
  family.architecture.map_config = [](ConfigMap& config) {
    map_usual_config(config, {});
    config.flags("model.biases", {"attention_bias", "mlp_bias"}, {"none", "attention", "mlp", "all"});
    map_multipliers(config);
  };
  using enum GgufArchitecture::Has;
  const GgufArchitecture plain{.name = "granite",
                               .any_head_size = true,
                               .rotary_divisors = true,
                               .longrope = true,
                               .other_biases = optionally,
                               .multipliers = true,
                               .adjacent_pairs = true};
  // The only one that gives Llama's layers a window.
  GgufArchitecture windowed = plain;
  windowed.name = "granite_swa";
  windowed.window = always;
  windowed.any_rotary_layers = windowed.sinks = true;
  family.gguf = {plain, windowed};
  return family;
}

}  // namespace lockstep::model::families
