#pragma once

#include <string>

#include "core/index.hpp"
#include "core/loss_scale_state.hpp"
#include "store/history.hpp"

namespace lockstep::store {

// All that a checkpoint holds beside its tensors.
struct CheckpointHeader {
  Index step = 0;
  Index updates = 0;  // the steps that were not skipped
  Index samples = 0;  // the position in the data
  Index skipped_samples = 0;
  Index validation_samples = 0;  // in an order whose validations each see new ones
  Index tokens = 0;
  LossScaleState loss_scale;
  Index error_ranks = 0;  // the ranks whose compression errors it holds; 0: none

  // What the job that wrote it was given.
  std::string input;       // the parameter file, with every effective setting
  std::string tokenizer;   // JSON
  std::string generation;  // JSON: what model.from had in generation_config.json; else empty
  std::string data_fingerprint;
  // The samples that the megatron order was made for, and depends on; 0 in the stream order.
  Index ordered_samples = 0;
  Index ordered_validation_samples = 0;
  std::string kernels;  // what computed the run so far, such as avx512

  History history;
  // Only in a file of format 1, whose `history` is empty until train/format_1.cpp works it out.
  bool lacks_history = false;

  // The frozen tensors, which are in another file (store/base.hpp); empty if there are none.
  std::string base;

  bool operator==(const CheckpointHeader&) const = default;
};

}  // namespace lockstep::store
