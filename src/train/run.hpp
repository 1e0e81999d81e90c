#pragma once

#include <functional>
#include <string>

#include "comm/communicator.hpp"
#include "core/log.hpp"
#include "plan/fit.hpp"
#include "plan/job.hpp"
#include "plan/machine.hpp"
#include "train/data.hpp"
#include "train/past.hpp"
#include "zero/state.hpp"

namespace lockstep::train {

struct Input {
  Job job;
  std::string text;  // every effective setting, as a parameter file
};

// A job, and what only the parts above this one know. In the functions `steps` is where the run
// will end, which only its past can tell if train.steps follows another key.
struct Request {
  Job job;
  std::function<Input(Index steps)> with_steps;
  // Throws if that past cannot be continued.
  std::function<Resumption(Index steps, const Past& past)> check_resume;
  std::function<Job(const std::string& saved_input, Index steps)> job_of;
  std::string origin;                // model.from, as the log describes it
  zero::GivenWeights first_weights;  // model.from's
  std::string tokenizer;             // JSON, for the checkpoints to carry; may be empty
  std::string generation;            // likewise
  std::function<std::string(const Job& phase, Index bytes_per_rank)> what_would_fit;
};

// One attempt at the run in run.dir: from its newest checkpoint until it finishes or is told to stop. Where a
// phase begins, and after a loss spike, it resumes from a checkpoint as another job would.
void run(const comm::Communicator& ranks, const plan::Machine& machine, const DataSources& sources,
         const Request& request, const Log& log);

}  // namespace lockstep::train
