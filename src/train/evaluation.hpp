#pragma once

#include <vector>

#include "engine/batches.hpp"
#include "plan/machine.hpp"
#include "zero/state.hpp"

namespace lockstep::train {

// What `lockstep eval` is asked.
struct Evaluation {
  model::Settings model;
  ObjectiveKind objective{};  // DPO has a beta of 1 and no reference here
  Precision precision{};
  Index micro_batch = 1;
  bool shard_weights = false;  // also where each rank has room for all of them
  zero::ReadWeights read_weights;
  engine::ReadSample read_sample;
  std::vector<Range> groups;  // of samples, each with a loss of its own
};

// Collective. The ranks share the samples and hold only working weights, sharded if they do not fit
// otherwise. The result has the same bits on any number of ranks. Throws InputError if memory is short.
std::vector<engine::Loss> evaluate(const comm::Communicator& ranks, const plan::Machine& machine,
                                   const Evaluation& evaluation);

}  // namespace lockstep::train
