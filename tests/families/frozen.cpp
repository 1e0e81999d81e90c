// A GPT of two layers, some of whose parameters are frozen.
#include <algorithm>

#include "model/family.hpp"

namespace lockstep::model::families {

Family gpt();

namespace {

// The beginnings of names, by model.frozen_set.
const std::vector<std::vector<std::string>> kFrozenSets = {
    // The backward pass stops at layer 1, which has frozen weights with trained biases, and the reverse.
    {"embedding.", "layers.0.", "layers.1.attention_norm.weight", "layers.1.attention.qkv.weight",
     "layers.1.mlp_norm.bias", "layers.1.mlp.up.", "layers.1.mlp.down.bias"},
    // It passes through a frozen layer, to a table that is tied.
    {"embedding.positions", "layers.0.", "final_norm."}};

bool is_frozen(const Settings& settings, const std::string& tensor) {
  return std::ranges::any_of(kFrozenSets.at(settings.own("model.frozen_set") == 0 ? 0 : 1),
                             [&](const std::string& start) { return tensor.starts_with(start); });
}

}  // namespace

Family frozen() {
  Family family = gpt();
  family.name = "frozen";
  family.is_frozen = is_frozen;
  family.keys = {{"model.frozen_set", /*is_count=*/true, 0, 1, "0", "Which parameters are frozen."}};
  family.architecture = {};
  return family;
}

}  // namespace lockstep::model::families
