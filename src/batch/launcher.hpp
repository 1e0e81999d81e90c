#pragma once

#include <optional>
#include <string>

#include "comm/communicator.hpp"

namespace lockstep::batch {

// A launcher that does not speak the MPI library's protocol starts N jobs of one rank, which would all write
// the same files.
struct LauncherMismatch {
  bool first_copy;  // the one that should print, as the copies cannot agree on it
  std::string message;
};

std::optional<LauncherMismatch> find_launcher_mismatch(const comm::Communicator& ranks);

}  // namespace lockstep::batch
