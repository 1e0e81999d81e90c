#pragma once

#include <array>
#include <functional>
#include <string_view>
#include <vector>

#include "model/layers/tensor_parallel.hpp"

namespace lockstep::model {

// Of some of a micro-batch's targets.
struct Logits {
  Tensor values;  // [targets, this rank's classes]
  Range targets;
  Vector<float> losses;  // [targets]
  Index first_class;
  const TensorParallel& parallel;
  ops::SumParts parts;  // of this rank's classes
  Memory scratch;
  float cap = 0;  // that they have been through
  float z_loss = 0;
};

// What a model learns: the fields that a batch needs for it, what it measures, and the gradient of the
// logits.
struct Objective {
  static constexpr Index kMostMetrics = 5;
  using FieldSizes = std::array<Index, kFields>;

  std::string_view noun;                  // what has a target, for the log to count
  std::vector<std::string_view> metrics;  // each a mean over the targets or the pairs; the first is the loss
  // The 32-bit words of each Field in one sample.
  FieldSizes (*fields)(const Settings& settings);
  Index (*scratch_bytes)(Index targets, int parts);
  // Fills in the targets' losses and any other metrics of theirs, and replaces their logits with the
  // gradient.
  void (*apply)(const Pass& pass, const Logits& logits);
  // Only for a loss that is not the sum of those: once all are known, it fills in the metrics, and the
  // weight that each target's gradient has.
  std::function<void(const Pass& pass, Vector<const float> losses, Vector<float> weights)> weigh;

  float z_loss = 0;  // see ops::LogitPart
  bool allows_dropout = true;
  bool logs_each_step = false;  // the metrics after the loss, which are otherwise for validation alone
  double harmless_loss = 0;     // a loss that rises no higher is no sign of trouble
};

namespace objectives {
const Objective& next_token();
const Objective& classification();
Objective dpo(float beta);
}  // namespace objectives

}  // namespace lockstep::model
