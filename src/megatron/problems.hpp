#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "core/error.hpp"

namespace lockstep::megatron {

// What is wrong with a job. It is told all at once, as each launch may cost a wait in the queue.
class Problems {
 public:
  void add(std::string problem) {
    if (std::ranges::count(all_, problem) == 0) all_.push_back(std::move(problem));
  }

  // Keeps the InputError that `check` throws, if any. Returns whether it passed.
  template <class Check>
  bool collect(Check&& check) {
    try {
      check();
      return true;
    } catch (const InputError& error) {
      add(error.what());
      return false;
    }
  }

  const std::vector<std::string>& all() const { return all_; }

  void throw_if_any() const {
    constexpr std::size_t kMostShown = 100;
    if (all_.empty()) return;
    if (all_.size() == 1) throw InputError(all_.front());
    std::string message = fmt::format("the job has {} problems:", all_.size());
    for (std::size_t at = 0; at < std::min(all_.size(), kMostShown); ++at) message += "\n  " + all_[at];
    if (all_.size() > kMostShown) message += fmt::format("\n  and {} more", all_.size() - kMostShown);
    throw InputError(message);
  }

 private:
  std::vector<std::string> all_;
};

}  // namespace lockstep::megatron
