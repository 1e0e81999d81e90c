#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "core/quantisation.hpp"

// From floats to the formats of core/quantisation.hpp, on the host.
namespace lockstep {

// Writes whole blocks, as a GGUF file has them. One with a number that is not finite gets a scale of NaN.
void quantise(Precision type, std::span<const float> values, std::byte* blocks);

// Gives some whole rows of a matrix, one after the other.
using ReadRows = std::function<void(Range rows, float* to)>;

// Writes the bytes `part` of a matrix as memory holds it.
void quantise_matrix(Precision type, Index rows, Index cols, const ReadRows& read, Range part, std::byte* to);

}  // namespace lockstep
