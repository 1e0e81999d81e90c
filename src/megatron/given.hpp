#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"
#include "megatron/options.hpp"
#include "megatron/problems.hpp"

namespace lockstep::megatron {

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
