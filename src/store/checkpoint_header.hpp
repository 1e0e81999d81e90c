#pragma once

#include <string>

#include "core/index.hpp"

namespace lockstep::store {

// All that a checkpoint holds beside its tensors.
struct CheckpointHeader {
  Index step = 0;
  Index updates = 0;  // those that were applied
  Index samples = 0;  // the position in the data
  Index tokens = 0;
  double loss_scale = 1;
  std::string input;      // the parameter file, with every effective setting
  std::string tokenizer;  // JSON
  std::string data_fingerprint;
  std::string kernels;  // what computed the run so far, such as avx512

  bool operator==(const CheckpointHeader&) const = default;
};

}  // namespace lockstep::store
