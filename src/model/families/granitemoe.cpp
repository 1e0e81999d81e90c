// Granite 3 with experts (IBM, 2024), of which each layer stores two tensors.
#include "model/transformer.hpp"

namespace lockstep::model::families {

Family granite();

Family granitemoe() {
  Family family = sparse_variant("granitemoe", "Granite MoE", "GraniteMoe");
  family.architecture.modules["mlp.router"] = {"block_sparse_moe.router.layer"};
  family.architecture.modules["mlp.experts.*.gate"] = {"block_sparse_moe.input_linear"};
  family.architecture.modules["mlp.experts.*.up"] = {"block_sparse_moe.input_linear"};
  family.architecture.modules["mlp.experts.*.down"] = {"block_sparse_moe.output_linear"};
  family.architecture.experts = Architecture::Experts::stacked;
  family.architecture.map_config = [](ConfigMap& config) {
    map_usual_config(config, {});
    map_experts(config, {"num_local_experts"}, "intermediate_size");
    map_multipliers(config);
    config.flags("model.biases", {"attention_bias"}, {"none", "attention"});
  };
  GgufArchitecture theirs = granite().gguf.front();
  theirs.name = "granitemoe";
  theirs.experts = GgufArchitecture::Has::always;
  family.gguf = {theirs};
  return family;
}

}  // namespace lockstep::model::families
