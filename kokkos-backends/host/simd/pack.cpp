#include "host/simd/pack.hpp"

#include <algorithm>

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// Four floats from every fourth row, side by side. Loading them so leaves only shuffles within 128 bits.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_quads(Tag tag, const float* from, Index stride) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<Tag> half;
    const Index upper = static_cast<Index>(hn::MaxLanes(half)) * stride;
    return hn::Combine(tag, load_quads(half, from + upper, stride), load_quads(half, from, stride));
  }
}

// [kLanes, 4] to [4, kLanes]
HWY_INLINE void transpose_block(const float* from, Index from_stride, float* to, Index to_stride) {
  const Floats row0 = load_quads(kFloats, from, from_stride);
  const Floats row1 = load_quads(kFloats, from + from_stride, from_stride);
  const Floats row2 = load_quads(kFloats, from + 2 * from_stride, from_stride);
  const Floats row3 = load_quads(kFloats, from + 3 * from_stride, from_stride);
  const Floats low02 = hn::InterleaveLower(kFloats, row0, row2);
  const Floats low13 = hn::InterleaveLower(kFloats, row1, row3);
  const Floats high02 = hn::InterleaveUpper(kFloats, row0, row2);
  const Floats high13 = hn::InterleaveUpper(kFloats, row1, row3);
  store(hn::InterleaveLower(kFloats, low02, low13), to);
  store(hn::InterleaveUpper(kFloats, low02, low13), to + to_stride);
  store(hn::InterleaveLower(kFloats, high02, high13), to + 2 * to_stride);
  store(hn::InterleaveUpper(kFloats, high02, high13), to + 3 * to_stride);
}

}  // namespace

void copy_padded(Matrix<const float> from, float* to, Index to_stride) {
  for (Index r = 0; r < from.rows; ++r, to += to_stride) {
    for_each_vector(from.cols, [&](auto at) HWY_ATTR { store(at.load(from.row(r)), to + at.column); });
  }
}

void transpose(Matrix<const float> from, Matrix<float> to) {
  const Index whole_rows = from.rows / kLanes * kLanes;
  const Index whole_cols = from.cols / 4 * 4;
  for (Index r = 0; r < whole_rows; r += kLanes) {
    for (Index c = 0; c < whole_cols; c += 4) transpose_block(&from(r, c), from.stride, &to(c, r), to.stride);
  }
  for (Index r = whole_cols == from.cols ? whole_rows : 0; r < from.rows; ++r) {
    for (Index c = r < whole_rows ? whole_cols : 0; c < from.cols; ++c) to(c, r) = from(r, c);
  }
}

void transpose_padded(Matrix<const float> from, float* to, Index to_stride) {
  if (from.rows % kLanes != 0) {
    for (Index c = 0; c < from.cols; ++c) store(zeros(), to + c * to_stride + from.rows / kLanes * kLanes);
  }
  transpose(from, {to, from.cols, from.rows, to_stride});
}

void pack_b(Matrix<const float> b, bool transposed, float* panels) {
  if (transposed) {
    for (Index panel = 0; panel < ceil_div(b.rows, kTileCols); ++panel) {
      transpose_padded(b.slice_rows(piece_of(b.rows, kTileCols, panel)), panels + panel * b.cols * kTileCols,
                       kTileCols);
    }
    return;
  }
  constexpr Index kRowsAhead = 4;
  for (Index k = 0; k < b.rows; ++k) {
    for_each_vector(b.cols, [&](auto at) HWY_ATTR {
      prefetch_to_l2(b.row(k + kRowsAhead) + at.column);
      const auto column = static_cast<std::size_t>(at.column);
      store(at.load(b.row(k)), panels + (column / kTileCols * b.rows + k) * kTileCols + column % kTileCols);
    });
  }
}

void pack_transposed_a(Matrix<const float> a, float* panels) {
  // Each row of a panel is moved as 8 floats, and the next row overwrites the 2 too many.
  const hn::CappedTag<float, 8> eight;
  const Index panel_floats = packed_a_panel(a.rows);
  const Index wide_panels = a.cols < 8 ? 0 : (a.cols - 8) / kTileRows + 1;
  // Few enough rows that they are read as streams and stay in L1, and enough to write whole cache lines.
  constexpr Index kRows = 8;
  for (Index first = 0; first < a.rows; first += kRows) {
    const Index last = std::min(first + kRows, a.rows);
    for (Index panel = 0; panel < wide_panels; ++panel) {
      for (Index k = first; k < last; ++k) {
        hn::StoreU(hn::LoadU(eight, &a(k, panel * kTileRows)), eight,
                   panels + panel * panel_floats + k * kTileRows);
      }
    }
    for (Index m = wide_panels * kTileRows; m < a.cols; ++m) {
      float* const column = panels + m / kTileRows * panel_floats + m % kTileRows;
      for (Index k = first; k < last; ++k) column[k * kTileRows] = a(k, m);
    }
  }
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
