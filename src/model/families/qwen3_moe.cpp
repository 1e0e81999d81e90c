// Qwen3 with experts (Yang et al., 2025), which some layers may do without.
#include "model/transformer.hpp"

namespace lockstep::model::families {

Family qwen3_moe() {
  Family family = sparse_variant("qwen3_moe", "Qwen3 MoE", "Qwen3Moe");
  family.defaults["model.qk_norm"] = "head";
  family.defaults["model.norm_epsilon"] = "1e-6";
  family.defaults["model.experts"] = "128";
  family.defaults["model.experts_per_token"] = "8";
  family.defaults["model.router_normalises"] = "false";
  family.architecture.map_config = [](ConfigMap& config) {
    map_usual_config(config, {.positions = "32768", .kv_heads = "4"});
    map_experts(config, {"num_experts", "num_local_experts"}, "moe_intermediate_size", "768");
    config.expert_layers();
    config.flags("model.router_normalises", {"norm_topk_prob"}, {"false", "true"});
    config.flags("model.biases", {"attention_bias"}, {"none", "attention"});
    config.windows({.size = "4096", .is_switched = true});
  };
  family.gguf = {{.name = "qwen3moe",
                  .qk_norm = QkNorm::head,
                  .any_head_size = true,
                  .experts = GgufArchitecture::Has::always}};
  return family;
}

}  // namespace lockstep::model::families
