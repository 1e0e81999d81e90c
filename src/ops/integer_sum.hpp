#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "ops/operands.hpp"

// Gradients are added as integers, which gives the same bits in any order. Each block of a tensor has
// a grid: its terms are multiplied by a power of two and rounded. A block's bound is the sum over its terms
// of their largest magnitudes, so no element's sum has overflowed if the bound has not.
namespace lockstep::ops {

// A signed integer, whose overflow wraps around.
using Word = std::uint32_t;

// Of consecutive blocks, in one step.
struct Grids {
  Vector<const float> expected;  // the bound for one term without a loss scale; 0 if it is not known
  double weight;                 // the step's terms, times its loss scale
  double headroom;               // a bound may be this many times the expected one

  // The steps of the grid in 1.
  LOCKSTEP_KERNEL_FUNCTION float scale(Index block) const {
    const double reach = (expected[block] > 0 ? expected[block] : 0x1p-20) * weight * headroom;
    const int exponent = 30 - (static_cast<int>(reinterpret_bits<std::uint64_t>(reach) >> 52) - 1023);
    return reinterpret_bits<float>((127 + (exponent < -126 ? -126 : exponent > 126 ? 126 : exponent)) << 23);
  }

  // A block's bound, in the terms of `expected`. Beyond 2^53 its sum was not exact, so that is the most.
  LOCKSTEP_KERNEL_FUNCTION float measured(Index block, double bound) const {
    if (bound == 0 || bound > DBL_MAX) return static_cast<float>(bound);
    const double each = (bound < 0x1p53 ? bound : 0x1p53) / scale(block) / weight;
    return each < FLT_MIN ? FLT_MIN : each > FLT_MAX ? FLT_MAX : static_cast<float>(each);
  }
};

// What a term adds to a bound: a whole number of the grid's steps, so that doubles add bounds exactly.
// Rounding erases NaN and infinity, and this keeps them.
LOCKSTEP_KERNEL_FUNCTION double bound_of(float largest_magnitude, float scale) {
  return largest_magnitude <= FLT_MAX ? std::ceil(static_cast<double>(largest_magnitude) * scale) : INFINITY;
}

// Adds rounded terms to the sums of n elements, which begin where a block does. The results may take the
// place of `earlier`, or of a first term in fp32.
struct RoundedSum {
  Precision precision = Precision::fp32;
  const std::byte* const* terms = nullptr;  // a list on the host; a GPU takes at most two
  Index count = 0;
  Range elements;  // of each term
  Index block = kBlock;

  Grids grids;
  // Unless it is 0, what the rounding leaves over is multiplied by it, and rounded into a second row of
  // words.
  float fine_scale = 0;
  Matrix<const Word> earlier;  // [1 or 2, n]; optional

  // The results are either words, or floats. For each block of those, it can add up their squares and their
  // bits.
  Matrix<Word> words;
  Vector<float> floats;
  Vector<float> block_squares;
  Vector<Word> block_checksums;

  Vector<double> bounds;  // optional
  bool adds_to_bounds = false;
};

// Numbers whose sums are exact: words, or doubles that hold whole numbers.
enum class Summand { word, whole_double };

// What one tensor's bounds have come to. Its parts add up to the same in any order.
struct Survey {
  Index blocks;     // with a gradient
  Index exponents;  // of their measured bounds, in eighths
  Index misfits;    // blocks that have overflowed, or had no expected bound
  float largest;    // infinite if a term was not finite
  float largest_expected;

  LOCKSTEP_KERNEL_FUNCTION static Survey of(const Grids& grids, Index block, double bound) {
    if (bound == 0) return {};
    const float measured = grids.measured(block, bound);
    return {1, reinterpret_bits<std::uint32_t>(measured) >> 20, bound >= 0x1p31 || grids.expected[block] == 0,
            measured, grids.expected[block]};
  }
  LOCKSTEP_KERNEL_FUNCTION Survey& operator+=(const Survey& other) {
    blocks += other.blocks;
    exponents += other.exponents;
    misfits += other.misfits;
    largest = std::fmax(largest, other.largest);
    largest_expected = std::fmax(largest_expected, other.largest_expected);
    return *this;
  }
  // The geometric mean.
  float typical() const {
    return blocks == 0 ? 0 : reinterpret_bits<float>(static_cast<std::uint32_t>(exponents / blocks) << 20);
  }
};

// The blocks of several tensors, at a step's end.
struct Bounds {
  Grids grids;
  Vector<const double> sums;
  Vector<const Range> tensors;  // each one's blocks
};

// Moves expected bounds towards the measured ones. The last three are factors.
struct Revision {
  Vector<float> expected;      // may be those of the grids
  Vector<const float> floors;  // for each tensor, the least that a measured bound counts as
  float most_rise;
  float decay;
  float most_excess;  // over the measured bound

  LOCKSTEP_KERNEL_FUNCTION float after(float before, float measured) const {
    if (before == 0 || measured == 0) return before + measured;
    if (measured > before) return std::fmin(measured, most_rise * before);
    return std::fmax(measured, std::fmin(decay * before, most_excess * measured));
  }
};

}  // namespace lockstep::ops
