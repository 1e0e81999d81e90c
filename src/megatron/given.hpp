#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "core/index.hpp"
#include "megatron/options.hpp"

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

constexpr std::string_view kNoValue = "has no value; give one, or see whether a shell variable is empty";

// One flag or JSON key as the user gave it. Its values have the form that its row asks for.
struct Item {
  std::string name;
  std::vector<std::string> values;
  std::string citation;  // "--lr 3e-4" or "ds.json:7: fp16.loss_scale = 0"
  const Row* row;

  std::string text() const;  // the values, with blanks between them
  std::string path() const;
  Index count() const;
  Index count_within(Index least, Index most) const;
  double real() const;
  bool is_on() const;  // of a switch or a BOOL

  // Throws InputError: the citation, continued by `problem`.
  [[noreturn]] void refuse(std::string_view problem) const;
};

// A job's flags and JSON keys, by their names in the tables. Those that are wrong go to `problems` instead.
class Given {
 public:
  // Reads the command line by the rules of Python's argparse.
  Given(const std::vector<std::string>& words, Problems& problems);

  // Returns what the user should know. A key that is "auto" is left to the flags, as if absent. Throws
  // InputError if the file is not JSON.
  std::vector<std::string> add_json(std::string_view bytes, const std::string& file_name, Problems& problems);

  const std::vector<Item>& items() const { return items_; }
  // The keys among the flags, each as one word: --section.key=value.
  const std::vector<std::string>& overrides() const { return overrides_; }

  // The first of `names`, which are separated by blanks, that is given; or null. A * matches anything.
  const Item* find(std::string_view names) const;
  // Whether one of `names` was written at all, if only with a wrong value.
  bool has_written(std::string_view names) const;
  bool is_on(std::string_view name) const;
  std::string text(std::string_view name, std::string_view absent = "") const;

 private:
  void add(const Option& option, Item item);

  std::vector<Item> items_;
  std::vector<std::string> written_;
  std::vector<std::string> overrides_;
};

}  // namespace lockstep::megatron
