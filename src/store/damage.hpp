#pragma once

#include <stdexcept>

namespace lockstep::store {

// A file's bytes were read, and are not those of a whole checkpoint. Unlike a failure to read them, this will
// not pass. The message continues "FILE is damaged: ".
class Damage : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace lockstep::store
