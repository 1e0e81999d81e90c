#pragma once

#include <cstdint>

// Marks a function that GPU kernels call too. Headers that use it stay valid as C++17.
#ifdef __CUDACC__
#define LOCKSTEP_KERNEL_FUNCTION __host__ __device__ inline
#else
#define LOCKSTEP_KERNEL_FUNCTION inline
#endif

namespace lockstep {

// Every count, size and offset: tensors and datasets pass 2^32 elements.
using Index = std::int64_t;

LOCKSTEP_KERNEL_FUNCTION constexpr Index ceil_div(Index value, Index divisor) {
  return (value + divisor - 1) / divisor;
}

LOCKSTEP_KERNEL_FUNCTION constexpr Index round_up(Index value, Index multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The half-open interval [begin, end).
struct Range {
  Index begin = 0;
  Index end = 0;

  LOCKSTEP_KERNEL_FUNCTION constexpr Index size() const { return end - begin; }
  LOCKSTEP_KERNEL_FUNCTION constexpr bool empty() const { return end <= begin; }
};

// Piece `piece` of [0, total) in pieces of `length`; the last may be short.
LOCKSTEP_KERNEL_FUNCTION constexpr Range piece_of(Index total, Index length, Index piece) {
  const Index end = (piece + 1) * length;
  return {piece * length, end < total ? end : total};
}

// Part `part` of [0, total) in `parts` nearly equal parts that begin on multiples of `grain`.
constexpr Range share_of(Index total, Index parts, Index part, Index grain = 1) {
  const Index grains = ceil_div(total, grain);
  const Index begin = grains * part / parts * grain;
  const Index end = grains * (part + 1) / parts * grain;
  return {begin < total ? begin : total, end < total ? end : total};
}

}  // namespace lockstep
