#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "model/parameter.hpp"
#include "ops/kernels.hpp"
#include "ops/update.hpp"
#include "optim/settings.hpp"

// All that the step knows of the optimizers. The rules themselves are in ops/update_rules.hpp.
namespace lockstep::optim {

// Gives Muon its matrices, and tensors the rates that patterns name. Throws SettingError if either finds
// none.
void assign_groups(Rule rule, const RatesByPattern& rates, model::ParameterList& parameters);

// The rule and the settings of one optimizer group, in a run with these.
Settings settings_of(Settings settings, model::OptimizerGroup group);

// The fp32 values that the rule keeps beside each weight, by their names in a checkpoint. It may keep none.
std::span<const std::string_view> moment_names(const Settings& settings);

Footprint footprint(const Settings& settings);

// Whether it takes Settings::correction.
constexpr bool has_correction(Rule rule) {
  return rule == Rule::adamw || rule == Rule::adam || rule == Rule::lamb;
}

// The factor on a running mean that has started from zero.
double bias_correction(double beta, Index updates);

// Of a whole tensor, on all the ranks that hold a part of it.
struct SquaredNorms {
  double weights = 0;
  double direction = 0;
};

// Consecutive elements of one tensor, from the beginning of one of its blocks.
struct Slice {
  Vector<const float> gradient_sum;
  Vector<float> weights;
  Matrix<float> moments;  // a row for each name
  Tensor rounded;         // [1, n]: the 16-bit copy of `weights` to bring up to date, if there is one
  model::OptimizerGroup group;
  model::OwnRates rates;
  SquaredNorms norms;       // after the pass that measures them
  bool is_on_host = false;  // in the memory of a GPU's host

  Vector<float> moment(Index row) const { return {moments.row(row), moments.cols}; }
};

// One step's update: a pass that applies it to every element, which may need another pass before it. A pass
// can cut the tensors into slices as it likes, take them in any order and use any kernels, for the same bits.
class Update {
 public:
  // The gradient is sum_to_mean * (the sum over all ranks), with the norm `gradient_norm` before clipping.
  // `settings` must outlive it.
  Update(const Settings& settings, Progress done, double sum_to_mean, double gradient_norm);

  // If Footprint::measures, a pass that changes nothing first finds each block's squares, for `apply`'s
  // norms.
  void measure(const ops::Kernels& kernels, const Slice& slice, const ops::UpdateSquares& squares) const;
  void apply(const ops::Kernels& kernels, const Slice& slice) const;
  // Muon's first pass. What it has `blended` is orthogonalised, and comes to `apply` as the gradient's sum.
  void advance_momentum(const ops::Kernels& kernels, Vector<const float> gradient_sum, Vector<float> momentum,
                        Tensor blended) const;

  const Settings& settings() const { return settings_; }
  ops::UpdateRates rates(const Slice& slice) const;
  // From the mean of that many parts of the sum to the clipped gradient.
  float gradient_scale(int parts) const { return static_cast<float>(parts * sum_to_mean_ * clipping_); }

 private:
  struct Group {
    ops::UpdateRule rule;
    ops::UpdateRates rates;
    std::optional<TrustBounds> trust;
  };

  ops::Update operands(const Slice& slice) const;

  const Settings& settings_;
  double sum_to_mean_;
  double clipping_;
  std::array<Group, model::kOptimizerGroups> groups_;
};

}  // namespace lockstep::optim
