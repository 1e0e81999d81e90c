// Qwen3 (Yang et al., 2025): a Llama that normalises each head's queries and keys.
#include "model/transformer.hpp"

namespace lockstep::model::families {

Family qwen3() {
  Family family = llama_variant("qwen3", "Qwen3", "Qwen3");
  family.defaults["model.qk_norm"] = "head";
  family.defaults["model.norm_epsilon"] = "1e-6";
  family.architecture.map_config = [](ConfigMap& config) {
    map_usual_config(config, {.positions = "32768", .kv_heads = "32", .head_size = "128"});
    config.flags("model.biases", {"attention_bias"}, {"none", "attention"});
    config.windows(
        {"4096", ConfigMap::Windows::Layers::from_nth, 28, "max_window_layers", /*is_switched=*/true});
  };
  family.gguf = {{.name = "qwen3", .qk_norm = QkNorm::head, .any_head_size = true}};
  return family;
}

}  // namespace lockstep::model::families
