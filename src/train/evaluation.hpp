#pragma once

#include "engine/engine.hpp"
#include "plan/machine.hpp"

namespace lockstep::train {

// What `lockstep eval` is asked.
struct Evaluation {
  model::Settings model;
  ObjectiveKind objective{};  // DPO has a beta of 1 and no reference here
  Precision precision{};
  Index micro_batch = 1;
  bool shard_weights = false;  // also where each rank has room for all of them
  zero::ReadWeights read_weights;
};

// An engine that only evaluates. The ranks share the samples and hold only working weights, sharded if they
// do not fit otherwise. Its results have the same bits on any number of ranks.
class Evaluator {
 public:
  // Collective. Throws InputError if memory is short.
  Evaluator(const comm::Communicator& ranks, const plan::Machine& machine, const Evaluation& evaluation);

  engine::Engine& engine() { return engine_; }

 private:
  Job job_;
  plan::Plan plan_;
  engine::PhaseClock clock_;
  engine::Engine engine_;
};

}  // namespace lockstep::train
