#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "model/layers/tensor_parallel.hpp"

namespace lockstep::model {

// Of some of a micro-batch's targets.
struct Logits {
  Tensor values;  // [targets, this rank's classes]
  Range targets;
  Index first_class;
  const TensorParallel& parallel;
  Memory scratch;
  float cap = 0;  // that they have been through
};

// What a model learns: the fields that a batch needs for it, what it measures, and the gradient of the
// logits.
struct Objective {
  static constexpr Index kMostMetrics = 4;
  using FieldSizes = std::array<Index, kFields>;

  std::string_view noun;                  // what has a target, for the log to count
  std::vector<std::string_view> metrics;  // each a mean over the targets; the first is the loss
  // The 32-bit words of each Field in one sample.
  FieldSizes (*fields)(const Settings& settings);
  Index (*scratch_bytes)(Index targets, int tensor_ranks);
  // Fills in the targets' metrics, and replaces their logits with the gradient.
  void (*apply)(const Pass& pass, const Logits& logits);

  std::optional<Index> find_metric(std::string_view name) const {
    const auto found = std::ranges::find(metrics, name);
    return found == metrics.end() ? std::nullopt : std::optional(found - metrics.begin());
  }
};

namespace objectives {
const Objective& next_token();
const Objective& classification();
}  // namespace objectives

}  // namespace lockstep::model
