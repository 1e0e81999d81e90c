#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "comm/communicator.hpp"

namespace lockstep::comm {

// MPI's lifetime. Only the thread that made it may communicate.
class World {
 public:
  World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  // Numbered host by host, however the launcher has placed them. Its rank 0 stays rank 0.
  const Communicator& ranks() const { return *ranks_; }

  // Prints why the job cannot go on. If all ranks call this at about the same time, one prints and all
  // return. Otherwise the others are waiting for this rank somewhere, so it aborts the job with `status`.
  void report_failure(const std::string& message, int status) const;

 private:
  std::optional<Communicator> ranks_;
  // Apart from ranks_, so that meeting here cannot be mistaken for a collective that the others are in.
  std::optional<Communicator> failed_;
};

// From now on, a wait longer than `seconds` (0: none) names the ranks that hang and ends the job with status
// 1. The rank that reports, which can be any, calls `before_abort` first; it must not communicate.
void set_hang_timeout(double seconds, std::function<void()> before_abort = {});

// The same for the ranks on one host, and for no others.
int host_number();
// Whether MPI can give those ranks a shared window.
bool mpi_has_windows();

void print_error(std::string_view message);

// Ends all ranks, whatever they are doing.
[[noreturn]] void abort_job(int status);

// The first line of the library's version text.
std::string library_version();

}  // namespace lockstep::comm
