#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace lockstep {

// Something the user gave us is wrong: exit status 2. The message names the place, the value and the remedy.
// Any other exception gives exit status 1.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An input error that one key of the parameter file is to blame for. The parts that raise it know neither the
// file nor the line; the command adds them:
//   gpt2.ini:4: model.heads = 5 does not divide model.hidden = 768; use one of 1, 2, 3, 4, 6
class SettingError : public InputError {
 public:
  SettingError(std::string key, std::string problem)
      : InputError(key + " " + problem), key_(std::move(key)), problem_(std::move(problem)) {}

  const std::string& key() const { return key_; }
  // Continues the sentence "section.key = value ...", and ends with the remedy.
  const std::string& problem() const { return problem_; }

 private:
  std::string key_;
  std::string problem_;
};

}  // namespace lockstep
