// OLMoE (Muennighoff et al., 2024): many small experts, and norms over all queries and all keys.
#include "model/transformer.hpp"

namespace lockstep::model::families {

Family olmoe() {
  Family family = sparse_variant("olmoe", "OLMoE", "Olmoe");
  family.defaults["model.qk_norm"] = "whole";
  family.defaults["model.experts"] = "64";
  family.defaults["model.experts_per_token"] = "8";
  family.defaults["model.router_normalises"] = "false";
  family.architecture.map_config = [](ConfigMap& config) {
    map_usual_config(config, {.positions = "4096", .epsilon = "1e-5", .padding_id = "1"});
    map_experts(config, {"num_experts", "num_local_experts"}, "intermediate_size");
    config.flags("model.router_normalises", {"norm_topk_prob"}, {"false", "true"});
    config.flags("model.biases", {"attention_bias"}, {"none", "attention"});
    config.exactly("clip_qkv", 0);
  };
  family.architecture.find_lack = [](const Settings& settings) -> std::string {
    return settings.query_width() == settings.hidden ? lack_of_experts(settings)
                                                     : "heads that together are as wide as model.hidden";
  };
  using enum GgufArchitecture::Has;
  family.gguf = {{.name = "olmoe",
                  .qk_norm = QkNorm::whole,
                  .router_normalises = false,
                  .groups_queries = false,
                  .output_matrix = always,
                  .experts = always}};
  return family;
}

}  // namespace lockstep::model::families
