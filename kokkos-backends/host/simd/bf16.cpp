// Products with AVX-512 BF16 or Arm's BFDOT, whose one instruction does the work of two fused multiply-adds.
//
// The instructions are written in assembly. Their intrinsics would need a wider target than Highway's, and so
// another compilation of everything that they are inlined into.
#include <algorithm>

#include "host/select.hpp"
#include "host/simd/pack_loops.hpp"
#include "host/simd/tile_loop.hpp"

#if HWY_TARGET == HWY_NEON
#include "host/families/neon_extensions.hpp"
#endif

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<std::uint16_t> kNumbers;
using Numbers = hn::Vec<decltype(kNumbers)>;  // two vectors' worth of bf16

#if HWY_TARGET == HWY_NEON

HWY_INLINE Floats add_pairs(Floats a, Floats b, Floats sums) { return add_dot_products<kBfdot>(sums, b, a); }
HWY_INLINE Numbers round_two(Floats low, Floats high) { return Numbers(round_to_bf16(low, high)); }
HWY_INLINE Numbers interleave_halves(Numbers both) {
  return Numbers(vzip1q_u16(both.raw, vextq_u16(both.raw, both.raw, kLanes)));
}

#else

HWY_INLINE Floats add_pairs(Floats a, Floats b, Floats sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
  return sums;
}
HWY_INLINE Numbers round_two(Floats low, Floats high) {
  Numbers both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both.raw) : "v"(low.raw), "v"(high.raw));
  return both;
}
// Word i takes numbers i and kLanes + i.
HWY_INLINE Numbers interleave_halves(Numbers both) {
  const Words lane = hn::Iota(kWords, 0);
  const Words order = lane + hn::ShiftLeft<16>(lane + hn::Set(kWords, kLanes));
  return {_mm512_permutexvar_epi16(order.raw, both.raw)};
}

#endif

struct DotProduct {
  static constexpr Index kProducts = 2;
  HWY_INLINE static Floats multiply_add(Floats a, Floats b, Floats sums) { return add_pairs(a, b, sums); }
};

HWY_INLINE Numbers load_two(const float* first, const float* second, auto first_at, auto second_at) {
  return round_two(first_at.load(first), second_at.load(second));
}

HWY_INLINE Numbers load_two(const Bfloat16* first, const Bfloat16* second, auto first_at, auto second_at) {
  const auto read = [](const Bfloat16* row, auto at) HWY_ATTR {
    return at.lanes.read(reinterpret_cast<const std::uint16_t*>(row) + at.column);
  };
  return hn::Combine(kNumbers, read(second, second_at), read(first, first_at));
}

// A word holds two neighbours in a row.
template <class Real>
struct PairsAcross {
  Matrix<const Real> matrix;

  HWY_INLINE Index rows() const { return matrix.rows; }
  HWY_INLINE Index cols() const { return ceil_div(matrix.cols, 2); }
  HWY_INLINE Floats load(Index row, auto at) const {
    const Real* const from = matrix.row(row) + 2 * at.column;
    const Index count = matrix.cols - 2 * at.column;
    if (count >= 2 * kLanes) {
      if constexpr (std::is_same_v<Real, Bfloat16>)
        return AllLanes::read(reinterpret_cast<const float*>(from));
      return hn::BitCast(kFloats, load_two(from, from, Whole{0}, Whole{kLanes}));
    }
    return hn::BitCast(kFloats, load_two(from, from, Tail{0, FirstLanes(std::min(count, kLanes))},
                                         Tail{kLanes, FirstLanes(std::max<Index>(count - kLanes, 0))}));
  }
  HWY_INLINE void prefetch(Index row, Index column) const { prefetch_to_l2(matrix.row(row) + 2 * column); }
};

// A word holds two neighbours in a column.
template <class Real>
struct PairsDown {
  Matrix<const Real> matrix;

  HWY_INLINE Index rows() const { return ceil_div(matrix.rows, 2); }
  HWY_INLINE Index cols() const { return matrix.cols; }
  HWY_INLINE Floats load(Index row, auto at) const {
    const Real* const upper = matrix.row(2 * row);
    const Numbers both = 2 * row + 1 < matrix.rows ? load_two(upper, upper + matrix.stride, at, at)
                                                   : load_two(upper, upper, at, Tail{0, FirstLanes(0)});
    return hn::BitCast(kFloats, interleave_halves(both));
  }
  HWY_INLINE void prefetch(Index row, Index column) const {
    prefetch_to_l2(matrix.row(2 * row) + column);
    prefetch_to_l2(matrix.row(2 * row + 1) + column);
  }
};

template <class Real>
void pack_pairs_of(Matrix<const Real> from, Depth depth, bool transpose, Panels to) {
  if (depth == Depth::across) return pack_words(PairsAcross<Real>{from}, transpose, to);
  pack_words(PairsDown<Real>{from}, transpose, to);
}

// Factors are bf16, or attention's weights in fp32, which are rounded here.
void pack_pairs(ConstTensor from, Depth depth, bool transpose, Panels to) {
  if (from.precision == Precision::bf16) return pack_pairs_of(from.as<Bfloat16>(), depth, transpose, to);
  pack_pairs_of(from.as<float>(), depth, transpose, to);
}

}  // namespace

const Multiplier kBf16Multiplier{.precision = Precision::bf16,
                                 .tile_rows = kTileRows,
                                 .reads_transposed_a = !kPacksTransposedA,
                                 .pack = pack_pairs,
                                 .multiply = multiply_tile<DotProduct>,
                                 .stream = stream_words<DotProduct, float>,
                                 .exercise = exercise<DotProduct>};

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
