#pragma once

#include <algorithm>

#include "host/simd/tile.hpp"

// The two ways to pack. A source is a matrix of words: it has rows(), cols(), load(row, at), and
// prefetch(row, column).
HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

HWY_INLINE float* place_of(Panels panels, Index row, std::size_t column) {
  return panels.data + row * panels.stride + column / kTileCols * panels.panel_stride + column % kTileCols;
}

// Separating the even elements from the odd ones rotates the bits of their index by one place.
HWY_INLINE void transpose_square(Floats (&rows)[kLanes]) {
  LOCKSTEP_UNROLL
  for (Index round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
    LOCKSTEP_UNROLL
    for (Index r = 0; r < kLanes / 2; ++r) {
      next[r] = hn::ConcatEven(kFloats, rows[2 * r + 1], rows[2 * r]);
      next[r + kLanes / 2] = hn::ConcatOdd(kFloats, rows[2 * r + 1], rows[2 * r]);
    }
    LOCKSTEP_UNROLL
    for (Index r = 0; r < kLanes; ++r) rows[r] = next[r];
  }
}

template <class Source>
void copy_words(const Source from, const Panels to) {
  constexpr Index kRowsAhead = 4;
  for (Index r = 0; r < from.rows(); ++r) {
    for_each_vector(from.cols(), [&](auto at) HWY_ATTR {
      from.prefetch(r + kRowsAhead, at.column);
      store(from.load(r, at), place_of(to, r, at.column));
    });
  }
}

template <class Source>
void transpose_words(const Source from, const Panels to) {
  for (Index first = 0; first < from.rows(); first += kLanes) {
    const Index rows = from.rows() - first;
    for_each_vector(from.cols(), [&](auto at) HWY_ATTR {
      Floats square[kLanes];
      LOCKSTEP_UNROLL
      for (Index r = 0; r < kLanes; ++r) square[r] = r < rows ? from.load(first + r, at) : zeros();
      transpose_square(square);
      float* const corner = place_of(to, at.column, first);
      LOCKSTEP_UNROLL
      for (Index c = 0; c < kLanes; ++c) {
        if (c < at.lanes.count()) store(square[c], corner + c * to.stride);
      }
    });
  }
}

template <class Source>
HWY_INLINE void pack_words(const Source& from, bool transpose, Panels to) {
  transpose ? transpose_words(from, to) : copy_words(from, to);
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
