#include "host/simd/pack.hpp"

#include <algorithm>
#include <cstdint>

#include "host/simd/pack_loops.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// A word for each number.
template <class Real>
struct Widened {
  Matrix<const Real> matrix;

  HWY_INLINE Index rows() const { return matrix.rows; }
  HWY_INLINE Index cols() const { return matrix.cols; }
  HWY_INLINE Floats load(Index row, auto at) const { return at.load(matrix.row(row)); }
  HWY_INLINE void prefetch(Index row, Index column) const { prefetch_to_l2(matrix.row(row) + column); }
};

template <class Real>
void pack_narrow_panels(Matrix<const Real> a, float* panels) {
  // Each row of a panel is moved as whole vectors, and the next row overwrites what is too much.
  constexpr Index kMoved = round_up(kTileRows, kLanes);
  const Index panel_floats = packed_a_panel(a.rows);
  const Index wide_panels = a.cols < kMoved ? 0 : (a.cols - kMoved) / kTileRows + 1;
  // Few enough rows that they are read as streams and stay in L1, and enough to write whole cache lines.
  constexpr Index kRows = 8;
  for (Index first = 0; first < a.rows; first += kRows) {
    const Index last = std::min(first + kRows, a.rows);
    for (Index panel = 0; panel < wide_panels; ++panel) {
      for (Index k = first; k < last; ++k) {
        for (Index m = 0; m < kMoved; m += kLanes)
          store(load(&a(k, panel * kTileRows + m)), panels + panel * panel_floats + k * kTileRows + m);
      }
    }
    for (Index m = wide_panels * kTileRows; m < a.cols; ++m) {
      float* const column = panels + m / kTileRows * panel_floats + m % kTileRows;
      for (Index k = first; k < last; ++k) column[k * kTileRows] = a(k, m);
    }
  }
}

// Whether the stored numbers are already the multiplier's words.
bool holds_words(const Multiplier& multiplier, ConstTensor matrix, Depth depth) {
  if (matrix.precision != multiplier.precision || multiplier.run > 0) return false;
  const Index per_word = multiplier.per_word();
  return per_word == 1 ||
         (depth == Depth::across && matrix.cols % per_word == 0 && matrix.stride % per_word == 0 &&
          reinterpret_cast<std::uintptr_t>(matrix.data) % sizeof(float) == 0);
}

}  // namespace

void pack_floats(ConstTensor from, Depth /*depth*/, bool transpose, Panels to) {
  with_storage_type(from.precision, [&]<class Real>(Real /*zero*/) HWY_ATTR {
    pack_words(Widened<Real>{from.as<Real>()}, transpose, to);
  });
}

void pack_transposed_a(ConstTensor a, float* panels) {
  with_storage_type(a.precision,
                    [&]<class Real>(Real /*zero*/) HWY_ATTR { pack_narrow_panels(a.as<Real>(), panels); });
}

LeftFactor left_factor(const Multiplier& multiplier, const ops::Factor& a, float* buffer) {
  const Depth depth = a.transposed ? Depth::down : Depth::across;
  const bool transposed = a.transposed && multiplier.reads_transposed_a;
  if (transposed == a.transposed && holds_words(multiplier, a.matrix, depth))
    return {a.matrix.as<float>().data, a.matrix.stride / multiplier.per_word(), transposed};
  const Index stride = padded_stride(transposed ? a.rows() : multiplier.words(a.cols()));
  multiplier.pack(a.matrix, depth, transposed != a.transposed, {buffer, stride, kTileCols});
  return {buffer, stride, transposed};
}

void pack_right_factor(const Multiplier& multiplier, const ops::Factor& b, Panels to) {
  multiplier.pack(b.matrix, b.transposed ? Depth::across : Depth::down, b.transposed, to);
}

void add_to(Matrix<float> sums, ConstTensor terms) {
  for (Index r = 0; r < sums.rows; ++r) {
    float* const sum = sums.row(r);
    const ConstRow term = row_in(terms, r);
    for_each_vector(sums.cols, [&](auto at) HWY_ATTR { at.store(at.load(sum) + at.load(term), sum); });
  }
}

void copy_rows(ConstTensor from, Tensor to) {
  for (Index r = 0; r < from.rows; ++r) {
    const ConstRow source = row_in(from, r);
    const Row target = row_in(to, r);
    for_each_vector(from.cols, [&](auto at) HWY_ATTR { at.store(at.load(source), target); });
  }
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
