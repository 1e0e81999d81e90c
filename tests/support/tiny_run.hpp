#pragma once

#include <string>
#include <vector>

#include "support/process.hpp"
#include "support/scratch.hpp"

namespace lockstep::testing {

// A directory with a small dataset `corpus` and a parameter file `tiny.ini`: 6 steps of a GPT with dropout,
// in 5 micro-batches each. Its tensors have several blocks, and its sequences several strips of attention.
class TinyRun {
 public:
  TinyRun();

  const Scratch& scratch() const { return scratch_; }

  // `lockstep train tiny.ini --run.dir=DIR OVERRIDES...`, started in the directory.
  Process start(const std::string& dir, std::vector<std::string> overrides = {}, Launch launch = {}) const;
  Outcome train(const std::string& dir, std::vector<std::string> overrides = {}, Launch launch = {}) const;

  std::string status(const std::string& dir) const;
  std::vector<std::string> checkpoints(const std::string& dir) const;  // paths, oldest first
  // One column of metrics.csv, as it is written.
  std::vector<std::string> column(const std::string& dir, const std::string& name) const;

  // The first thing that differs between two runs' metrics, times aside, and newest weights and moments.
  // Empty if every bit is the same.
  std::string difference(const std::string& dir, const std::string& other) const;
  // The largest relative difference in a loss or a gradient's norm, or in the newest weights as one vector.
  double distance(const std::string& dir, const std::string& other) const;

 private:
  Scratch scratch_;
};

}  // namespace lockstep::testing
