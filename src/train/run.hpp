#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/communicator.hpp"
#include "core/log.hpp"
#include "train/data.hpp"
#include "train/fit.hpp"
#include "train/machine.hpp"
#include "train/read_weights.hpp"
#include "train/settings.hpp"

namespace lockstep::train {

// A job, and what only the parts above this one know.
struct Request {
  Job job;
  std::string input;  // every effective setting, as a parameter file
  // Throws if a checkpoint with this input cannot be continued; returns notes on what has changed.
  std::function<std::vector<std::string>(std::string_view saved_input, Index step, bool data_changed)>
      check_resume;
  ReadWeights first_weights;  // model.from's; empty for random ones
  std::string tokenizer;      // JSON, for the checkpoints to carry; may be empty
  std::string generation;     // likewise
  WhatWouldFit what_would_fit;
};

// One attempt at the run in run.dir: from its newest checkpoint until it finishes or is told to stop.
void run(const comm::Communicator& ranks, const Machine& machine, const DataSurvey& survey,
         const Request& request, const Log& log);

}  // namespace lockstep::train
