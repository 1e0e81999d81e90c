#pragma once

#include <algorithm>

#include "host/simd/pack_loops.hpp"

// Multiplier::stream. It turns a square of b over in registers, so that a lane holds one row of b and runs
// the very chain that the tile's loop would. That takes about two cycles for each cache line, which memory
// hides.
HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

// sums[r] += row r of a times the square, one word after the other.
template <class Instruction, Index Rows>
HWY_INLINE void multiply_square(const float* a, Index a_stride, const Floats (&square)[kLanes],
                                Floats* sums) {
  Floats held[Rows];
  LOCKSTEP_UNROLL
  for (Index r = 0; r < Rows; ++r) held[r] = sums[r];
  LOCKSTEP_UNROLL
  for (Index k = 0; k < kLanes; ++k) {
    LOCKSTEP_UNROLL
    for (Index r = 0; r < Rows; ++r) {
      held[r] = Instruction::multiply_add(splat(a[r * a_stride + k]), square[k], held[r]);
    }
  }
  LOCKSTEP_UNROLL
  for (Index r = 0; r < Rows; ++r) sums[r] = held[r];
}

// Calls use(k, square) for each square of b, where square[i] holds word k + i of all its rows.
//
// The squares' loads stride over the rows, which hardware prefetchers follow badly. So it asks for the next
// kLanes rows in the order of their addresses, as a few streams; one stream, or one a row, measured slower.
template <class Word, class Use>
HWY_INLINE void for_each_square(const Stream& stream, const Use& use) {
  constexpr Index kStreams = 4;
  constexpr Index kStreamWords = kLanes * kLanes / kStreams;  // for each square
  constexpr Index kLineWords = 64 / sizeof(Word);
  const Range depth = stream.depth;
  const Index stride = stream.b_stride_bytes / Index{sizeof(Word)};
  const auto* const b = reinterpret_cast<const Word*>(stream.b);
  const Word* ahead = b + kLanes * stride + depth.begin / kLanes * kStreamWords;
  for (Index k = depth.begin; k < depth.end; k += kLanes, ahead += kStreamWords) {
    Floats square[kLanes];
    const Word* row = b + k;
    LOCKSTEP_UNROLL
    for (Index r = 0; r < kLanes; ++r, row += stride) {
      // Or else the compiler keeps a pointer for each row, in more registers than there are.
      asm("" : "+r"(row));
      square[r] = load(row);
    }
    LOCKSTEP_UNROLL
    for (Index word = 0; word < kStreamWords; word += kLineWords) {
      LOCKSTEP_UNROLL
      for (Index r = 0; r < kLanes; r += kLanes / kStreams) prefetch_to_l1(ahead + r * stride + word);
    }
    transpose_square(square);
    use(k - depth.begin, square);
  }
}

// A `Word` is what b stores for each of the instruction's words.
template <class Instruction, class Word>
void stream_words(const Stream& stream) {
  const float* const a = stream.a;
  const Index a_stride = stream.a_stride;
  const Matrix<float> c = stream.c;
  if (c.rows == 1) {
    // One chain has no time for a sum that goes through memory.
    Floats sum = zeros();
    for_each_square<Word>(
        stream, [&](Index k, const auto& square) HWY_ATTR
        __attribute__((always_inline)) { multiply_square<Instruction, 1>(a + k, a_stride, square, &sum); });
    return store(sum + load(c.data), c.data);
  }
  constexpr Index kAtOnce = 4;
  Floats sums[kMostStreamedRows];
  for (Index r = 0; r < c.rows; ++r) sums[r] = zeros();
  for_each_square<Word>(
      stream, [&](Index k, const auto& square) HWY_ATTR __attribute__((always_inline)) {
        Index r = 0;
        for (; r + kAtOnce <= c.rows; r += kAtOnce) {
          multiply_square<Instruction, kAtOnce>(a + r * a_stride + k, a_stride, square, sums + r);
        }
        for (; r < c.rows; ++r)
          multiply_square<Instruction, 1>(a + r * a_stride + k, a_stride, square, sums + r);
      });
  for (Index r = 0; r < c.rows; ++r) store(sums[r] + load(c.row(r)), c.row(r));
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
