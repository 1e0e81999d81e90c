#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

#include "core/index.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {

// Throws if `happened` is still false after `patience` seconds.
void await(const std::string& what, const std::function<bool()>& happened, double patience = 120);

// A run in the directory `run`, with steps of a millisecond and no end in sight: whenever a test interrupts
// it, it is still going.
class EndlessRun : public TinyRun {
 public:
  static constexpr Index kEvalEvery = 7;

  EndlessRun();

  // A command for a launcher, to be run in scratch(). Each rank notes its process id, and then runs the shell
  // commands `prelude`, which may use $rank.
  std::vector<std::string> command(const std::vector<std::string>& overrides = {},
                                   const std::string& prelude = "") const;
  Process launch(int ranks, const std::vector<std::string>& overrides = {},
                 const std::string& prelude = "") const;
  pid_t process_of(int rank) const;

  // Rows in metrics.csv.
  Index steps() const;
  // Returns once metrics.csv has more rows than `steps`.
  void await_step_after(Index steps) const;

  // Trains as many steps in one go, and returns the difference().
  std::string difference_from_unbroken() const;
};

}  // namespace lockstep::testing
