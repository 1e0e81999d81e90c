#pragma once

#include <vector>

#include "comm/communicator.hpp"
#include "core/log.hpp"
#include "plan/job.hpp"
#include "store/checkpoint_header.hpp"

namespace lockstep::train {

// Collective. The history of a checkpoint of format 1, which holds none: it follows from the checkpoint's
// counters, the job that `saved` it, and the data that its fingerprint recognises. That data is looked for
// where that job had it, and where the job has it `now`.
store::History history_of_format_1(const comm::Communicator& ranks, const store::CheckpointHeader& header,
                                   const Job& saved, const Job& now, const Log& log);

}  // namespace lockstep::train
