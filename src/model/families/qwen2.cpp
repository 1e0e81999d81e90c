// Qwen2 and Qwen2.5 (Yang et al., 2024): a Llama with biases on Q, K and V.
#include "model/transformer.hpp"

namespace lockstep::model::families {

Family qwen2() {
  Family family = transformer("qwen2", "Qwen2");
  family.parent = "llama";
  family.defaults["model.biases"] = "qkv";
  family.architecture.type = "qwen2";
  family.architecture.classes = {"Qwen2ForCausalLM", "Qwen2Model"};
  family.architecture.map_config = [](ConfigMap& config) {
    map_usual_config(config, /*positions=*/"32768");
    config.constant("use_sliding_window", false, /*is_written=*/true);
  };
  return family;
}

}  // namespace lockstep::model::families
