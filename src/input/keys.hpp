#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "input/fields.hpp"
#include "input/setting.hpp"
#include "plan/job.hpp"

namespace lockstep::input {

// What a key is when the input does not give it.
struct Default {
  enum class Kind {
    required,
    unset,
    constant,
    computed,  // once: a run's input.ini states the result
    follows,   // from other keys, also when input.ini is read with those overridden
  };
  Kind kind;
  std::string_view text;                   // the constant, or else a description for the manual
  std::function<std::string()> value;      // may read the keys that are declared earlier
  std::function<std::string()> of_family;  // comes first, unless it is empty
};

// Other keys, of which one can be given instead of a key, and what that one is then.
struct Alternative {
  Words keys;
  Default absent;
};

// The models that a key is for. Giving it to another is an error.
struct Scope {
  std::string_view models;                // empty: all
  std::function<bool()> holds;            // reads the keys that are declared earlier
  std::string_view key = "model.family";  // which decides it
};

struct Key {
  std::string_view name;  // section.key
  Field field;
  Default absent;
  OnResume on_resume;
  std::string_view help;
  Alternative alternative;
  Scope scope;

  bool applies() const { return !scope.holds || scope.holds(); }
  std::string_view section() const { return name.substr(0, name.find('.')); }
  std::string_view short_name() const { return name.substr(name.find('.') + 1); }
};

constexpr std::size_t kMostLaterPhases = 8;

// The keys of [phase2], or of a later one.
struct GivenPhase {
  std::optional<Index> after;
  data::Source data;
  std::optional<Index> global_batch, micro_batch, sequence;
};

// What the keys fill, and what their defaults read.
struct Targets {
  std::string file_name;
  Job job;
  std::vector<std::string> allow_changes;
  Index steps = 1;  // where train.steps follows another key; 1 until that is settled
  std::array<GivenPhase, kMostLaterPhases> later_phases;
};

// Every key, section by section. The result refers to `targets`.
std::vector<Key> declare_keys(Targets& targets);

// Of a key's name: 1 for those of [phase2] and so on, and 0 for all others.
Index phase_of_key(std::string_view name);

// Throws SettingError where values that are each in range do not go together.
void check_combination(const Job& job);

}  // namespace lockstep::input
