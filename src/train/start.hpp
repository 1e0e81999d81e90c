#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "core/log.hpp"
#include "plan/job.hpp"
#include "store/checkpoint_header.hpp"
#include "store/checkpoints.hpp"
#include "train/reference.hpp"
#include "train/run.hpp"

namespace lockstep::train {

// Where a job begins: today's settings, joined to the past that a checkpoint holds.
struct Start {
  Job job;  // of the next step's phase, and with the length that follows from that past
  store::CheckpointHeader header;  // where the run stands, as this job's checkpoints will describe it
  Data data;
  Reference reference;
  std::vector<std::string> notes;
};

inline optim::Progress progress_of(const store::CheckpointHeader& header) {
  return {header.updates, header.samples - header.skipped_samples};
}

// Moves the counters past a step of `samples`.
inline void count_step(store::CheckpointHeader& position, Index samples, Index sequence, bool was_applied) {
  ++position.step;
  position.samples += samples;
  position.tokens += samples * sequence;
  position.updates += was_applied ? 1 : 0;
  position.skipped_samples += was_applied ? 0 : samples;
}

// Collective. Throws InputError unless the run can go on from `resumed`, or begin without one. It changes no
// file. `spare_bytes` is what the node has left for the data's index. With `spiked`, the run is going back
// from there.
Start settle_start(const comm::Communicator& ranks, const plan::Machine& machine, const DataSources& sources,
                   const Request& request, const std::optional<store::Resumed>& resumed,
                   const std::optional<store::CheckpointHeader>& spiked, Index spare_bytes, const Log& log);

// Collective. The history of a checkpoint of format 1, which holds none: it follows from the checkpoint's
// counters, the job that `saved` it, and the data that its fingerprint recognises. That data is looked for
// where that job had it, and where the job has it `now`.
store::History history_of_format_1(const comm::Communicator& ranks, const store::CheckpointHeader& header,
                                   const Job& saved, const Job& now, const Log& log);

}  // namespace lockstep::train
