#pragma once

#include <functional>
#include <optional>

#include "batch/stop_rules.hpp"
#include "comm/communicator.hpp"
#include "infer/batcher.hpp"
#include "infer/prompts.hpp"
#include "infer/work_queue.hpp"

// A file of prompts on several teams of ranks, each of which has a copy of the model. Between two passes a
// team's leader sends rank 0 what it has finished, and looks for its answer: more tasks, or the end. No team
// waits for another, and rank 0 leads one too.
namespace lockstep::infer {

// Rank 0's.
struct Coordinator {
  WorkQueue& queue;
  // Called between its passes, with the time of the last.
  std::function<std::optional<batch::Stop>(double seconds)> should_stop;
};

// Of all teams together, so that a rate is the sum of theirs.
struct Tally {
  Rates rates;
  Index cut_short = 0;  // replies that reached the end of the context
};

struct Outcome {
  Tally tally;
  std::optional<batch::Stop> stop;  // why rank 0 has ended the work before it was done
};

// Collective over `ranks`. Only rank 0 has a coordinator. A signal that any rank has noted stops all, and
// what they have begun is dropped.
Outcome answer_in_teams(const comm::Communicator& ranks, const comm::Communicator& team, Decoder& decoder,
                        const Prompting& prompting, const std::optional<Coordinator>& coordinator);

}  // namespace lockstep::infer
