#pragma once

#include <cstdint>
#include <vector>

#include "comm/axes.hpp"
#include "ops/device.hpp"
#include "ops/routing.hpp"
#include "plan/plan.hpp"

namespace lockstep::engine {

// What one layer's router has done in a step.
struct LayerLoad {
  Index layer;
  double balance_loss, z_loss;  // without their factors: means over the micro-batches, by their tokens
  std::vector<Index> counts;    // the tokens of each expert
};

// The routers' records of this rank's micro-batches, and their sum over the job. Without experts it is empty.
class ExpertLoads {
 public:
  // `axes` must outlive it.
  ExpertLoads(const comm::Axes& axes, const model::Settings& model, Index rounds);

  // For model::MicroBatch::loads.
  Matrix<float> of_round(Index round) const;
  // Collective, over the first `rounds` of this rank. It has the same bits on any layout.
  const std::vector<LayerLoad>& add_up(Index rounds);

 private:
  const comm::Axes& axes_;
  ops::Load load_;
  Index rows_;  // of a round: all layers
  ops::Allocation records_;
  std::vector<float> on_host_;
  std::vector<std::uint64_t> sums_;  // [layers with experts, counts and the two losses]
  std::vector<LayerLoad> layers_;
};

}  // namespace lockstep::engine
