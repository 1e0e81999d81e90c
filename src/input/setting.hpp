#pragma once

#include <string>
#include <string_view>

namespace lockstep::input {

// What a resumed run makes of a value that differs from its checkpoint's.
enum class OnResume {
  free,     // accepts it
  noted,    // accepts it, and says that the rounding will differ
  guarded,  // refuses it, unless run.allow_changes names the key
  fixed,    // refuses it: the saved tensors would not fit
};

// The effective value of one key.
struct Setting {
  std::string_view name;  // section.key
  OnResume on_resume{};
  std::string value;         // in its canonical spelling, so equal values are equal text; empty if unset
  std::string_view follows;  // the rule that gave the value, such as "train.steps"; empty if there is none
  std::string citation;      // how a message begins: "gpt2.ini:4: model.heads = 5"
};

}  // namespace lockstep::input
