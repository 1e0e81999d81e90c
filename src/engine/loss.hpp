#pragma once

#include <array>
#include <cmath>

#include "model/objective.hpp"

namespace lockstep::engine {

// Over the targets that count, which in DPO are pairs.
struct Loss {
  std::array<double, model::Objective::kMostMetrics> sums{};  // of the objective's metrics, the loss first
  Index targets = 0;

  double mean(Index metric = 0) const {
    return targets > 0 ? sums[metric] / static_cast<double>(targets) : NAN;
  }
  Loss& operator+=(const Loss& other) {
    for (std::size_t metric = 0; metric < sums.size(); ++metric) sums[metric] += other.sums[metric];
    targets += other.targets;
    return *this;
  }
};

}  // namespace lockstep::engine
