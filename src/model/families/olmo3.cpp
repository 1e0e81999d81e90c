// OLMo 3 (Team OLMo, 2025): OLMo 2 with a window in three layers of four.
#include "model/transformer.hpp"

namespace lockstep::model::families {

Family olmo2();

Family olmo3() {
  Family family = olmo2();
  family.name = family.architecture.type = "olmo3";
  family.title = "OLMo 3";
  family.architecture.classes = {"Olmo3ForCausalLM", "Olmo3Model"};
  family.defaults["model.window"] = "4096";
  family.defaults["model.window_layers"] = "1,1,1,0";
  family.defaults["model.rotary_theta"] = "5e5";
  family.defaults["model.window_rotary_theta"] = "5e5";
  family.architecture.map_config = [](ConfigMap& config) {
    map_usual_config(config, {.epsilon = "1e-5", .padding_id = "1", .rotary = {.by_layer_type = true}});
    config.flags("model.biases", {"attention_bias"}, {"none", "attention"});
    config.windows({"4096", ConfigMap::Windows::Layers::but_every_nth, 4});
  };
  return family;
}

}  // namespace lockstep::model::families
