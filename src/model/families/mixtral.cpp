// Mixtral (Jiang et al., 2024): a Mistral whose feed-forward layers are eight experts, two for each token.
#include "model/transformer.hpp"

namespace lockstep::model::families {

Family llama();

Family mixtral() {
  Family family = sparse_variant("mixtral", "Mixtral", "Mixtral");
  family.defaults["model.rotary_theta"] = "1000000";
  family.architecture.modules["mlp.router"] = {"block_sparse_moe.gate"};
  family.architecture.modules["mlp.experts.*.gate"] = {"block_sparse_moe.experts.*.w1"};
  family.architecture.modules["mlp.experts.*.up"] = {"block_sparse_moe.experts.*.w3"};
  family.architecture.modules["mlp.experts.*.down"] = {"block_sparse_moe.experts.*.w2"};
  family.architecture.map_config = [](ConfigMap& config) {
    map_usual_config(config, {.positions = "131072", .kv_heads = "8", .epsilon = "1e-5"});
    map_experts(config, {"num_local_experts", "num_experts"}, "intermediate_size");
    config.windows({"0"});
    config.exactly("router_jitter_noise", 0);
  };
  family.gguf = {llama().gguf.front()};
  return family;
}

}  // namespace lockstep::model::families
