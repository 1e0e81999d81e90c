// Mistral (Jiang et al., 2023): a Llama whose layers may have a window.
#include "model/transformer.hpp"

namespace lockstep::model::families {

Family llama();

Family mistral() {
  Family family = llama_variant("mistral", "Mistral", "Mistral");
  family.defaults["model.window"] = "4096";
  family.architecture.map_config = [](ConfigMap& config) {
    map_usual_config(config, {.positions = "131072", .kv_heads = "8"});
    config.windows({"4096"});
  };
  family.gguf = llama().gguf;
  return family;
}

}  // namespace lockstep::model::families
