#pragma once

#include <cstdint>

#include "core/random.hpp"
#include "core/view.hpp"

namespace lockstep::ops {

// Adds a hash of each element's bits, its place and `key` to `*sum`, which is in the device's memory. All
// NaNs count as one, and so do both zeros. It neither allocates nor waits.
void add_checksum(ConstTensor x, RandomKey key, std::uint64_t* sum);

}  // namespace lockstep::ops
