// Llama 1 to 3 (Touvron et al., 2023), and the models that are published in its form, such as SmolLM2.
#include <fmt/core.h>

#include "model/transformer.hpp"

namespace lockstep::model::families {
namespace {

void map_llama(ConfigMap& config) {
  map_usual_config(config, /*positions=*/"2048");
  config.flags("model.biases", {"attention_bias", "mlp_bias"}, {"none", "attention", "mlp", "all"});
}

std::string lack_of_llama(const Settings& settings) {
  if (settings.hidden % settings.heads == 0) return "";
  return fmt::format("other heads, since model.heads = {} does not divide model.hidden = {}", settings.heads,
                     settings.hidden);
}

}  // namespace

Family llama() {
  Family family = transformer("llama", "Llama");
  family.architecture.type = "llama";
  family.architecture.classes = {"LlamaForCausalLM", "LlamaModel"};
  family.architecture.map_config = map_llama;
  family.architecture.find_lack = lack_of_llama;
  return family;
}

}  // namespace lockstep::model::families
