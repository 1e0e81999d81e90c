#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "support/scratch.hpp"

namespace lockstep::testing {

// A command line, or a part of one.
using Words = std::vector<std::string>;

inline Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

struct Outcome {
  int status;  // 128 + the signal's number if one ended it
  std::string out;
  std::string err;
  long peak_rss_bytes;  // of the largest process that it started
};

struct Launch {
  int ranks = 0;  // 0: without a launcher
  int threads = 1;
  std::string directory = ".";
  std::vector<std::string> environment;  // NAME=value
};

// A child process. One that is still running is killed on destruction.
class Process {
 public:
  Process(const std::vector<std::string>& command, const Launch& launch);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return id_; }
  // Throws if it has not ended within `patience` seconds.
  Outcome wait(double patience = 120);

 private:
  Scratch output_;
  pid_t id_ = 0;
};

Process start_lockstep(std::vector<std::string> arguments, const Launch& launch = {});
Outcome run_lockstep(std::vector<std::string> arguments, const Launch& launch = {});

}  // namespace lockstep::testing
