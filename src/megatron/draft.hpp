#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "input/keys.hpp"
#include "megatron/given.hpp"

namespace lockstep::megatron {

struct Assignment {
  std::string key;
  std::string value;
  std::string citation;  // what the user wrote for it: "--num-layers 12"
};

// The parameter file that a job's flags and JSON are becoming. Each value is checked as it arrives.
class Draft {
 public:
  // The `overrides`, words such as --run.keep=5, stand whatever is set later.
  Draft(const std::vector<std::string>& overrides, Problems& problems);
  Draft(const Draft&) = delete;

  // Throws InputError if `source` asks for a value out of range, or for another than something before it did.
  template <class Value>
  void set(std::string_view key, const Value& value, const Item& source) {
    assign(key, fmt::format("{}", value), source.citation);
  }
  // With the item's own value, if there is an item.
  void pass_on(const Item* source, std::string_view key) {
    if (source != nullptr) set(key, source->text(), *source);
  }

  // For a key that nothing has set: upstream's default.
  template <class Value>
  void otherwise(std::string_view key, const Value& value) {
    if (!has(key)) assign(key, fmt::format("{}", value), fmt::format("{} = {} (the default)", key, value));
  }

  // Whatever was set before. An empty value leaves the key to its default.
  void replace(std::string_view key, const std::string& value, std::string_view citation);
  // Adds to run.allow_changes, which the user may have given too.
  void allow_changes(const std::string& keys, std::string_view citation);

  bool has(std::string_view key) const { return find(key) != nullptr; }
  const Assignment* find(std::string_view key) const;
  bool is_overridden(std::string_view key) const;
  // Only the members whose keys have been set mean anything.
  const Job& job() const { return targets_.job; }

  template <class... Args>
  void note(fmt::format_string<Args...> format, Args&&... args) {
    notes_.push_back(fmt::format(format, std::forward<Args>(args)...));
  }

  const std::vector<Assignment>& assignments() const { return assignments_; }
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  void assign(std::string_view name, const std::string& value, const std::string& citation);

  input::Targets targets_;
  std::vector<input::Key> keys_;  // refer to targets_
  std::vector<std::string_view> overridden_;
  std::vector<Assignment> assignments_;  // in canonical spellings
  std::vector<std::string> notes_;
};

}  // namespace lockstep::megatron
