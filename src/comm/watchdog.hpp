#pragma once

#include <sys/types.h>

#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/communicator.hpp"

namespace lockstep::comm {

// Ends a job in which a wait has become hopeless, and names the ranks to blame. It has no thread and sends
// nothing in a healthy job: it works in the time of ranks that are waiting anyway.
//
// The first rank whose wait passes the timeout polls all ranks. All that are waiting answer with what for,
// and those that stay silent are the ones that hang. A rank that has died is slotd at once, by a neighbour on
// its node: srun would leave the others waiting, or only ask them to end.
class Watchdog {
 public:
  // Collective. `ranks` must carry no other messages.
  explicit Watchdog(Communicator ranks);

  void set_timeout(double seconds, std::function<void()> before_abort);

  // Returns only if this rank should go on waiting.
  void check(std::string_view awaited, double waited) const;

 private:
  using Answer = std::array<char, 120>;

  struct Process {
    std::array<char, 64> host;
    std::size_t id_space;  // equal where process ids mean the same; 0 if unknown
    pid_t id;
  };

  void check_neighbour(std::string_view awaited) const;
  std::optional<int> answer_a_poll(const Answer& answer, Pending& sent) const;
  [[noreturn]] void poll_all_ranks(const Answer& answer, double waited) const;
  [[noreturn]] void await_the_end(const Answer& answer, Pending& sent) const;
  std::string describe(const std::vector<Answer>& answers, double waited) const;
  std::string name(const std::vector<int>& ranks) const;
  [[noreturn]] void end_job(const std::string& message) const;

  Communicator ranks_;
  std::vector<Process> processes_;  // by rank, gathered while all can still tell
  std::optional<int> neighbour_;
  double timeout_ = 0;
  std::function<void()> before_abort_;
};

}  // namespace lockstep::comm
