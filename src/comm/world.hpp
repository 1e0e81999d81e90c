#pragma once

#include <optional>
#include <string>

#include "comm/communicator.hpp"

namespace lockstep::comm {

// MPI's lifetime. Only the thread that made it may communicate.
class World {
 public:
  World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  const Communicator& ranks() const { return *ranks_; }

  // Prints why the job cannot go on. If all ranks call this at about the same time, one prints and all
  // return. Otherwise the others are waiting for this rank somewhere, so it aborts the job with `status`.
  void report_failure(const std::string& message, int status) const;

 private:
  std::optional<Communicator> ranks_;
  // Apart from ranks_, so that meeting here cannot be mistaken for a collective that the others are in.
  std::optional<Communicator> failed_;
};

// The first line of the library's version text.
std::string library_version();

}  // namespace lockstep::comm
