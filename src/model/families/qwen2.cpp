// Qwen2 and Qwen2.5 (Yang et al., 2024): a Llama with biases on Q, K and V.
#include "model/transformer.hpp"

namespace lockstep::model::families {

Family qwen2() {
  Family family = llama_variant("qwen2", "Qwen2", "Qwen2");
  family.defaults["model.biases"] = "qkv";
  family.architecture.map_config = [](ConfigMap& config) {
    map_usual_config(config, {.positions = "32768"});
    config.windows(
        {"4096", ConfigMap::Windows::Layers::from_nth, 28, "max_window_layers", /*is_switched=*/true});
  };
  family.gguf = {{.name = "qwen2"}};
  return family;
}

}  // namespace lockstep::model::families
