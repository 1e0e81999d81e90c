#pragma once

#include "core/log.hpp"
#include "data/corpus.hpp"
#include "train/batches.hpp"

namespace lockstep::train {

// The samples of a run.
struct Data {
  ReadSample training;
  ReadSample validation;  // empty if the run does not validate
};

Data open_data(const Job& job, const data::Corpus& corpus, const Log& log);

}  // namespace lockstep::train
