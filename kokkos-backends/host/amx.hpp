#pragma once

#include <optional>

#include "host/tile.hpp"

namespace lockstep::host::amx {

// AMX's multiplier, if the processor has it, Linux permits it, and it passes agrees() with `pairs`.
std::optional<Multiplier> acquire(const Multiplier& pairs);

// Whether two multipliers of bf16 pairs give the same tiles, on numbers whose sums need no rounding.
bool agrees(const Multiplier& candidate, const Multiplier& trusted);

}  // namespace lockstep::host::amx
