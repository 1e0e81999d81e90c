#pragma once

#include <utility>

#include "host/simd/tile.hpp"
#include "ops/operands.hpp"

// Copies into the layouts that the tile's loop reads fastest. This is where 16-bit factors are converted.
namespace lockstep::host::HWY_NAMESPACE {

// Hands out a thread's scratch memory.
class Buffers {
 public:
  explicit Buffers(float* scratch) : next_(scratch) {}
  float* take(Index floats) { return std::exchange(next_, next_ + round_up(floats, kLineFloats)); }

 private:
  float* next_;
};

// An odd number of cache lines, so that a column does not fall into a few cache sets.
constexpr Index padded_stride(Index floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

inline Tensor tensor_of(Matrix<float> matrix) {
  return {reinterpret_cast<std::byte*>(matrix.data), Precision::fp32, matrix.rows, matrix.cols,
          matrix.stride};
}

// Whether the tile's loop can read, and packing write, its rows where they are.
inline bool is_whole_vectors(ConstTensor matrix) {
  return matrix.precision == Precision::fp32 && matrix.cols % kLanes == 0;
}

inline ops::Factor part_of(const ops::Factor& factor, Range rows, Range cols) {
  if (factor.transposed) std::swap(rows, cols);
  return {factor.matrix.slice_rows(rows).slice_cols(cols), factor.transposed};
}

// Tile::a
struct LeftFactor {
  const float* data;
  Index stride;
  bool transposed;

  const float* row(Index r) const { return data + r * (transposed ? 1 : stride); }
};

// The factor where it is, if the multiplier can read it there, or else a copy in `buffer`.
LeftFactor left_factor(const Multiplier& multiplier, const ops::Factor& a, float* buffer);

// Floats enough for that buffer.
constexpr Index left_buffer(Index rows, Index depth) { return padded_stride(rows) * padded_stride(depth); }

// b as words [depth, columns].
void pack_right_factor(const Multiplier& multiplier, const ops::Factor& b, Panels to);

// kFloatMultiplier's pack.
void pack_floats(ConstTensor from, Depth depth, bool transpose, Panels to);

// a^T [depth, m] as panels [depth, kTileRows], each packed_a_panel(depth) floats after the one before.
void pack_transposed_a(ConstTensor a, float* panels);

// The gap takes the overhang of the last store, and keeps the panels from sharing cache sets.
constexpr Index packed_a_panel(Index depth) { return depth * kTileRows + kLineFloats; }

// sums += terms
void add_to(Matrix<float> sums, ConstTensor terms);

// to = from, between any two precisions.
void copy_rows(ConstTensor from, Tensor to);

}  // namespace lockstep::host::HWY_NAMESPACE
