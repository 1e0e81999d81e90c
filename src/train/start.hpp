#pragma once

#include <optional>
#include <string>
#include <vector>

#include "store/checkpoints.hpp"
#include "train/run.hpp"

namespace lockstep::train {

// Where a job begins: today's settings, joined to the past that a checkpoint holds.
struct Start {
  Job job;                         // with the length that follows from that past
  store::CheckpointHeader header;  // where the run stands, as this job's checkpoints will describe it
  Data data;
  std::vector<std::string> notes;
};

// Collective. Throws InputError unless the run can go on from `resumed`, or begin without one. It changes no
// file. `spare_bytes` is what the node has left for the data's index.
Start settle_start(const comm::Communicator& ranks, const plan::Machine& machine, const DataSource& source,
                   const Request& request, const std::optional<store::Resumed>& resumed, Index spare_bytes,
                   const Log& log);

}  // namespace lockstep::train
