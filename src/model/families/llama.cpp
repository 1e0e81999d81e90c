// Llama 1 to 3 (Touvron et al., 2023), and the models that are published in its form, such as SmolLM2.
#include "model/transformer.hpp"

namespace lockstep::model::families {

Family llama() {
  Family family = transformer("llama", "Llama");
  family.architecture.type = "llama";
  family.architecture.classes = {"LlamaForCausalLM", "LlamaModel"};
  family.architecture.map_config = [](ConfigMap& config) {
    map_usual_config(config, {});
    config.flags("model.biases", {"attention_bias", "mlp_bias"}, {"none", "attention", "mlp", "all"});
  };
  family.architecture.find_lack = lack_of_even_heads;
  using enum GgufArchitecture::Has;
  family.gguf = {{.name = "llama",
                  .any_head_size = true,
                  .rotary_divisors = true,
                  .longrope = true,
                  .other_biases = optionally,
                  .experts = optionally,
                  .adjacent_pairs = true},
                 {.name = "arcee",
                  .activation = Activation::squared_relu,
                  .any_head_size = true,
                  .rotary_divisors = true,
                  .adjacent_pairs = true}};
  return family;
}

}  // namespace lockstep::model::families
