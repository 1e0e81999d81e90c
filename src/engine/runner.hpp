#pragma once

#include "engine/batches.hpp"
#include "engine/phases.hpp"
#include "plan/plan.hpp"

namespace lockstep::engine {

// Takes samples through a plan's schedules, with weights and gradients that others own. Calls are collective.
class Runner {
 public:
  // The arguments must outlive it. `workspace` is the transport's, and enough for the schedules it will run.
  Runner(const comm::Axes& axes, comm::Transport& transport, const Job& job, const plan::Plan& plan,
         const ops::Kernels& kernels, PhaseClock& clock, Memory workspace);

  Memory workspace() const { return workspace_; }

  // Forward and backward, for at most train.global_batch samples.
  Loss train(zero::Weights& weights, zero::Reducer& reducer, const ReadSample& read, Range samples,
             double loss_scale);
  // Forward and without dropout, for any number of samples. Their micro-batches' losses are added in order.
  Loss evaluate(zero::Weights& weights, const ReadSample& read, Range samples);

 private:
  // Without `reducer`, it evaluates.
  void run_rounds(zero::Weights& weights, zero::Reducer* reducer, double loss_scale);

  const comm::Axes& axes_;
  comm::Collectives* tensor_group_;  // null unless layers are split
  comm::Pipe pipe_;
  const Job& job_;
  const plan::Plan& plan_;
  const ops::Kernels& kernels_;
  PhaseClock& clock_;
  Memory workspace_;
  Batches batches_;
};

}  // namespace lockstep::engine
