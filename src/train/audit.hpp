#pragma once

#include <optional>
#include <string>
#include <vector>

#include "batch/nodes.hpp"
#include "engine/engine.hpp"
#include "train/verdict.hpp"

namespace lockstep::train {

// What an audit has found.
struct Fault {
  std::string finding;
  std::vector<std::string> nodes;  // that are faulty; none if it cannot tell
};

// Has other ranks compute a step's first round too, and compares. Calls that take a Step are collective.
class Auditor {
 public:
  struct Step {
    const engine::ReadSample& read;
    Range samples;
    double loss_scale;
  };

  // The arguments must outlive it. The attempt begins with `first_step`.
  Auditor(const comm::Communicator& ranks, const batch::Nodes& nodes, const Job& job, const plan::Plan& plan,
          engine::Engine& engine, Index first_step);

  static bool is_on(const Job& job, ops::Target target);
  bool is_due(Index step) const { return every_ > 0 && (step == first_step_ || step % every_ == 0); }

  // Before the step, which is to fill the result.
  engine::PassChecksums& begin(const Step& step);
  // Before its update. After a fault, its gradient is spoilt.
  std::optional<Fault> conclude(const Step& step);

 private:
  void repeat(const Step& step, Index shift);
  void collect(Index shift);
  Fault describe(const Verdict& verdict) const;
  std::string describe_pass(Index pass) const;

  const comm::Communicator& ranks_;
  const batch::Nodes& nodes_;
  const Job& job_;
  const plan::Plan& plan_;
  engine::Engine& engine_;
  Index first_step_;
  Index every_;  // 0: never
  int replica_;
  Index worker_;
  bool has_equal_devices_;
  std::optional<engine::PassChecksums> checksums_;

  // Of the audit that is under way.
  WorkerRing ring_{};
  Index workers_ = 0;  // that have a micro-batch
  std::vector<Index> shifts_;
  std::vector<RoundResults> rounds_;
};

}  // namespace lockstep::train
