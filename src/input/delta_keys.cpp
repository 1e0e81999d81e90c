// The [model] keys of the gated delta rule.
#include "core/error.hpp"
#include "input/sections.hpp"
#include "ops/recurrence.hpp"

namespace lockstep::input {

std::vector<Key> delta_keys(Targets& targets) {
  using enum OnResume;
  model::Settings& model = targets.job.model;
  model::DeltaSettings& delta = model.delta;
  const Scope has_rule{"models with the delta rule", [&] { return delta.is_used(); }, "model.delta_layers"};

  // clang-format off
  return only_for(has_rule, {
    {"model.delta_layers", layer_pattern(delta.layers, model.layers), is("0"), fixed,
     "The layers that have the gated delta rule in attention's place, as in 1,1,1,0.", {}, texts(targets)},
    {"model.delta_key_heads", count(delta.key_heads, 1, kMostHeads),
     follows("model.heads", [&] { return model.heads; }), fixed,
     "Its heads of queries and keys."},
    {"model.delta_value_heads", count(delta.value_heads, 1, kMostHeads),
     follows("model.delta_key_heads", [&] { return delta.key_heads; }), fixed,
     "Its heads of values, each with a state; a multiple of model.delta_key_heads."},
    {"model.delta_key_size", count(delta.key_size, 1, ops::kWidestDeltaHead),
     follows("model.head_size, up to 128", [&] { return std::min<Index>(model.head_size, 128); }), fixed,
     "Elements in a query or a key."},
    {"model.delta_value_size", count(delta.value_size, 1, ops::kWidestDeltaHead),
     follows("model.delta_key_size", [&] { return delta.key_size; }), fixed,
     "Elements in a value."},
    {"model.delta_convolution", count(delta.convolution, 1, ops::kMostTaps), is("4"), fixed,
     "The tokens that the convolution of queries, keys and values reads."},
  });
  // clang-format on
}

void check_delta(const model::DeltaSettings& delta) {
  if (!delta.is_used() || delta.value_heads % delta.key_heads == 0) return;
  throw SettingError("model.delta_key_heads",
                     fmt::format("does not divide model.delta_value_heads = {}; use one of {}",
                                 delta.value_heads, divisors(delta.value_heads, kMostHeads)));
}

}  // namespace lockstep::input
