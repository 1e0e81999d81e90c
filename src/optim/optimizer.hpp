#pragma once

#include <span>
#include <string_view>
#include <variant>

#include "ops/kernels.hpp"
#include "ops/one_bit.hpp"
#include "optim/schedule.hpp"

// All that the step knows of the update rules. A rule is a word of optimizer.type, its moments' names, its
// coefficients in Update, and a kernel that applies them to a slice.
namespace lockstep::optim {

// The fp32 values that the rule keeps beside each weight, by their names in a checkpoint.
std::span<const std::string_view> moment_names(const Settings& settings);

Footprint footprint(const Settings& settings);

// Whether in the next update the ranks keep their gradients, and exchange signs.
bool compresses(const Settings& settings, Progress done);

// Consecutive elements of one tensor.
struct Slice {
  Vector<const float> gradient_sum;  // in a compressed update, this rank's own; empty if it has none
  Vector<float> weights;
  Matrix<float> moments;  // a row for each name
  Tensor rounded;         // [1, n]: the 16-bit copy of `weights` to bring up to date, if there is one
  bool decays;
  Vector<ops::SignPacket> signs;  // in a compressed update

  Vector<float> moment(Index row) const { return {moments.row(row), moments.cols}; }
};

// One step's update, to be applied to every element once.
class Update {
 public:
  // The gradient is sum_to_mean * (the sum over all `ranks`), with the norm `gradient_norm` before clipping.
  Update(const Settings& settings, Progress done, double sum_to_mean, double gradient_norm, int ranks);

  // If so, each rank first proposes a slice's signs, and `apply` takes the average of those.
  bool is_compressed() const { return std::holds_alternative<ops::OneBitAdam>(rule_); }
  void propose(const Slice& slice, Vector<float> error) const;

  void apply(const ops::Kernels& kernels, const Slice& slice) const;

 private:
  std::variant<ops::AdamW, ops::OneBitAdam> rule_;
};

}  // namespace lockstep::optim
