#pragma once

#include <span>
#include <stdexcept>

#include "core/file.hpp"

namespace lockstep::store {

// A file's bytes were read, and are not those of a whole checkpoint. Unlike a failure to read them, this will
// not pass. The message continues "FILE is damaged: ".
class Damage : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws Damage if the file ends too soon.
void read_at(const File& file, Index offset, std::span<std::byte> bytes);

}  // namespace lockstep::store
