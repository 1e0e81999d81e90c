#pragma once

#include <span>
#include <string_view>

#include "ops/kernels.hpp"
#include "optim/schedule.hpp"

namespace lockstep::optim {

// The fp32 values that the rule keeps beside each weight, by their names in a checkpoint.
std::span<const std::string_view> moment_names(const Settings& settings);

// Consecutive elements of one tensor.
struct Slice {
  Vector<const float> gradient_sum;
  Vector<float> weights;
  Matrix<float> moments;  // a row for each name
  Tensor rounded;         // [1, n]: the 16-bit copy of `weights` to bring up to date, if there is one
  bool decays;
};

// One step's update, to be applied to every element once.
class Update {
 public:
  // The gradient is sum_to_mean * gradient_sum, and has the norm `gradient_norm` before clipping.
  Update(const Settings& settings, Progress done, double sum_to_mean, double gradient_norm);

  void apply(const ops::Kernels& kernels, const Slice& slice) const;

 private:
  ops::AdamW rule_;
};

}  // namespace lockstep::optim
