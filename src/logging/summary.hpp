#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/phases.hpp"
#include "plan/machine.hpp"
#include "plan/plan.hpp"
#include "store/history.hpp"

namespace lockstep::logging {

// Over the ranks.
struct MinMeanMax {
  double min;
  double mean;
  double max;
};

// What one rank has measured since the attempt began.
struct RankTotals {
  Index tokens = 0;
  Index steps = 0;
  Index repeated_steps = 0;
  Index audits = 0;
  double step_seconds = 0;  // without validation
  Index peak_rss_bytes = 0;
  engine::PhaseSeconds phases{};
};

// Of one attempt.
struct Summary {
  Index steps;
  Index repeated_steps;
  Index audits;
  double tokens_per_s;
  double flops_per_token;
  std::optional<double> peak_flops_per_s;
  Index peak_rss_bytes;
  Index peak_device_bytes;
  Index planned_peak_bytes;  // as `lockstep plan` predicts it
  plan::MemoryUse memory;    // as planned for the rank that has the most
  std::vector<MinMeanMax> phases;

  // Of the whole run.
  std::optional<double> initial_valid_loss;
  store::DirectoryHistory history;
};

// Collective. `image_bytes` are the data's.
Summary summarise(const comm::Communicator& ranks, const Job& job, const plan::Plan& plan,
                  const plan::Machine& machine, Index image_bytes, const RankTotals& mine);

// summary.json. `step` is the last one done.
std::string to_json(const Summary& summary, const Job& job, const plan::Plan& plan,
                    const plan::Machine& machine, Index step);

}  // namespace lockstep::logging
