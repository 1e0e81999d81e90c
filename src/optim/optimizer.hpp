#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "ops/kernels.hpp"
#include "ops/one_bit.hpp"
#include "ops/update.hpp"
#include "optim/schedule.hpp"

// All that the step knows of the optimizers. The rules themselves are in ops/update_rules.hpp.
namespace lockstep::optim {

// The fp32 values that the rule keeps beside each weight, by their names in a checkpoint. It may keep none.
std::span<const std::string_view> moment_names(const Settings& settings);

Footprint footprint(const Settings& settings);

// Whether it takes Settings::correction.
constexpr bool has_correction(Rule rule) {
  return rule == Rule::adamw || rule == Rule::adam || rule == Rule::lamb;
}

// Whether in the next update the ranks keep their gradients, and exchange signs.
bool compresses(const Settings& settings, Progress done);

// Of a whole tensor, on all the ranks that hold a part of it.
struct SquaredNorms {
  double weights = 0;
  double direction = 0;
};

// Consecutive elements of one tensor, from the beginning of one of its blocks.
struct Slice {
  Vector<const float> gradient_sum;  // in a compressed update, this rank's own; empty if it has none
  Vector<float> weights;
  Matrix<float> moments;  // a row for each name
  Tensor rounded;         // [1, n]: the 16-bit copy of `weights` to bring up to date, if there is one
  bool decays;
  SquaredNorms norms;             // after the pass that measures them
  Vector<ops::SignPacket> signs;  // in a compressed update
  bool is_on_host = false;        // in the memory of a GPU's host; never in a compressed update

  Vector<float> moment(Index row) const { return {moments.row(row), moments.cols}; }
};

// One step's update: a pass that applies it to every element, which may need another pass before it. A pass
// can cut the tensors into slices as it likes, take them in any order and use any kernels, for the same bits.
class Update {
 public:
  // The gradient is sum_to_mean * (the sum over all `ranks`), with the norm `gradient_norm` before clipping.
  Update(const Settings& settings, Progress done, double sum_to_mean, double gradient_norm, int ranks);

  // If so, a pass that changes nothing first finds each block's squares, and `apply` takes their sums.
  bool measures() const { return trust_.has_value(); }
  void measure(const ops::Kernels& kernels, const Slice& slice, const ops::UpdateSquares& squares) const;

  // If so, each rank first proposes a slice's signs, and `apply` takes the average of those.
  bool is_compressed() const { return compressed_.has_value(); }
  void propose(const Slice& slice, Vector<float> error) const;

  void apply(const ops::Kernels& kernels, const Slice& slice) const;

 private:
  ops::Update operands(const Slice& slice) const;

  ops::UpdateRule rule_;
  ops::UpdateRates rates_;
  std::optional<TrustBounds> trust_;
  std::optional<ops::OneBitAdam> compressed_;
};

}  // namespace lockstep::optim
