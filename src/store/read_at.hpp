#pragma once

#include <span>

#include "core/file.hpp"
#include "store/damage.hpp"

namespace lockstep::store {

// Throws Damage if the file ends too soon.
void read_at(const File& file, Index offset, std::span<std::byte> bytes);

}  // namespace lockstep::store
