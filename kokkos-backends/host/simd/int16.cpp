// Products of 16-bit factors in integers, for processors that cannot multiply those types. Most multiply two
// pairs of 16-bit integers in the time of one multiply-add of floats, and all get the same bits.
//
// Each run of 256 numbers along the depth is scaled to a length of just under 32767 and rounded, which keeps
// about 11 bits of a typical number. By Cauchy and Schwarz no sum over two runs overflows. A run is packed as
// its words, followed by one that holds its scale.
#include <algorithm>
#include <cfloat>

#include "host/select.hpp"
#include "host/simd/pack_loops.hpp"
#include "host/simd/tile_loop.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

constexpr Index kRun = 256;
constexpr Index kRunWords = kRun / 2 + 1;
// A word holds two numbers that are this far apart, so that packing needs no shuffle.
constexpr Index kApart = kLanes;

constexpr Index pairs_in(Index numbers) { return round_up(numbers, Multiplier::kRunGrain) / 2; }

struct IntegerSums {
  static constexpr Index kProducts = 2;
  HWY_INLINE static Floats scaled(Floats sums, Floats a_scale, Floats b_scale) {
    return hn::ConvertTo(kFloats, hn::BitCast(kIntegers, sums)) * b_scale * a_scale;
  }
};

#if HWY_ARCH_X86

// In assembly, so that the product never needs more than the one register that is left.
struct MultiplyThenAdd : IntegerSums {
  HWY_INLINE static Floats multiply_add(Floats a, Floats b, Floats sums) {
    Floats products;
    asm("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0"
        : "+v"(sums.raw), "=&v"(products.raw)
        : "v"(a.raw), "v"(b.raw));
    return sums;
  }
};

struct Vnni : IntegerSums {
  HWY_INLINE static Floats multiply_add(Floats a, Floats b, Floats sums) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
    return sums;
  }
};

// Both give the same bits.
template <class Call>
HWY_INLINE auto with_best_instruction(const Call& call) {
  if constexpr (HWY_TARGET <= HWY_AVX3) {
    if (__builtin_cpu_supports("avx512vnni")) return call(Vnni{});
  }
  return call(MultiplyThenAdd{});
}

#else

struct PairProducts : IntegerSums {
  HWY_INLINE static Floats multiply_add(Floats a, Floats b, Floats sums) {
    const auto left = hn::BitCast(kIntegers, a);
    const auto right = hn::BitCast(kIntegers, b);
    auto total = hn::BitCast(kIntegers, sums);
#if HWY_TARGET == HWY_NEON
    total.raw = vmlal_s16(vmlal_s16(total.raw, vmovn_s32(left.raw), vmovn_s32(right.raw)),
                          vshrn_n_s32(left.raw, 16), vshrn_n_s32(right.raw, 16));
#elif HWY_ARCH_PPC
    using Shorts = __vector signed short;
    total = vec_msum(__builtin_bit_cast(Shorts, left), __builtin_bit_cast(Shorts, right), total);
#else
    // Without a sign, since the words of a run that is not finite may overflow.
    const auto low = [](auto words) HWY_ATTR { return hn::ShiftRight<16>(hn::ShiftLeft<16>(words)); };
    total =
        hn::BitCast(kIntegers, hn::BitCast(kWords, total) + hn::BitCast(kWords, low(left) * low(right)) +
                                   hn::BitCast(kWords, hn::ShiftRight<16>(left) * hn::ShiftRight<16>(right)));
#endif
    return hn::BitCast(kFloats, total);
  }
};

template <class Call>
HWY_INLINE auto with_best_instruction(const Call& call) {
  return call(PairProducts{});
}

#endif

std::span<const Hint> multiply_runs(const Tile& whole) {
  Tile tile = whole;
  for (Index first = 0; first < whole.depth; first += kRunWords) {
    tile.a = whole.a + first;
    tile.b = whole.b + first * whole.b_stride;
    tile.depth = std::min(kRunWords, whole.depth - first) - 1;
    tile.hints = with_best_instruction([&]<class Instruction>(Instruction)
                                           HWY_ATTR { return multiply_tile<Instruction>(tile); });
    tile.addend = tile.c.data;
    tile.addend_stride = tile.c.stride;
  }
  return tile.hints;
}

// What one integer stands for in a run with this sum of squares, some of which may have underflowed. Rounding
// lengthens a run by at most 8. If a number is not finite then neither is this, nor any sum that it scales.
HWY_INLINE Floats scale_of(Floats squares) {
  return hn::Sqrt(squares + splat(kRun * FLT_MIN)) * splat(1.0F / 32750);
}

HWY_INLINE Floats word_of(Floats low, Floats high, Floats inverse) {
  const auto rounded = [&](Floats values) HWY_ATTR {
    return hn::BitCast(kWords, hn::MulAdd(values, inverse, splat(0x1.8p23F)));
  };
  return hn::BitCast(kFloats,
                     hn::OrAnd(hn::ShiftLeft<16>(rounded(high)), rounded(low), hn::Set(kWords, 0xffff)));
}

// A run in each row.
template <class Real>
struct RunsAcross {
  Matrix<const Real> matrix;
  const float* inverses;

  HWY_INLINE Index rows() const { return matrix.rows; }
  HWY_INLINE Index cols() const { return pairs_in(matrix.cols); }
  HWY_INLINE Floats load(Index row, auto at) const {
    const Real* const from = matrix.row(row) + 2 * at.column;
    const Index count = matrix.cols - 2 * at.column;
    const Floats inverse = splat(inverses[row]);
    if (count >= 2 * kApart) return word_of(Whole{0}.load(from), Whole{kApart}.load(from), inverse);
    return word_of(Tail{0, FirstLanes(std::clamp<Index>(count, 0, kApart))}.load(from),
                   Tail{kApart, FirstLanes(std::max<Index>(count - kApart, 0))}.load(from), inverse);
  }
  HWY_INLINE void prefetch(Index /*row*/, Index /*column*/) const {}

  HWY_INLINE void add_squares(float* sums) const {
    for (Index row = 0; row < matrix.rows; ++row) {
      const Real* const from = matrix.row(row);
      sums[row] += sum_along(matrix.cols, [&](auto at, Floats& sum) HWY_ATTR {
        const Floats values = at.load(from);
        sum = hn::MulAdd(values, values, sum);
      });
    }
  }
};

// A run in each column.
template <class Real>
struct RunsDown {
  Matrix<const Real> matrix;
  const float* inverses;

  HWY_INLINE Index rows() const { return pairs_in(matrix.rows); }
  HWY_INLINE Index cols() const { return matrix.cols; }
  HWY_INLINE Floats load(Index row, auto at) const {
    const Index low = row / kApart * kApart + row;
    return word_of(low < matrix.rows ? at.load(matrix.row(low)) : zeros(),
                   low + kApart < matrix.rows ? at.load(matrix.row(low + kApart)) : zeros(),
                   at.load(inverses));
  }
  HWY_INLINE void prefetch(Index /*row*/, Index /*column*/) const {}

  HWY_INLINE void add_squares(float* sums) const {
    constexpr Index kRows = 8;
    for (Index first = 0; first < matrix.rows; first += kRows) {
      const Index last = std::min(first + kRows, matrix.rows);
      for_each_vector(matrix.cols, [&](auto at) HWY_ATTR {
        Floats sum = at.load(sums);
        for (Index row = first; row < last; ++row) {
          const Floats values = at.load(matrix.row(row));
          sum = hn::MulAdd(values, values, sum);
        }
        at.store(sum, sums);
      });
    }
  }
};

// Few enough runs at a time that the second pass over them finds them in cache.
constexpr Index kRunsAcross = kTileCols;
constexpr Index kRunsDown = 256;

template <class Runs>
HWY_INLINE void pack_runs(Runs runs, Index count, Index pairs, bool transpose, bool lie_in_rows, Panels to) {
  float scales[kRunsDown];
  float inverses[kRunsDown];
  std::fill_n(scales, round_up(count, kLanes), 0.0F);
  runs.add_squares(scales);
  for (Index first = 0; first < count; first += kLanes) {
    const Floats scale = scale_of(load(scales + first));
    store(scale, scales + first);
    store(splat(1) / scale, inverses + first);
    if (!lie_in_rows) store(scale, place_of(to, pairs, first));
  }
  runs.inverses = inverses;
  pack_words(runs, transpose, to);
  for (Index run = 0; lie_in_rows && run < count; ++run) *place_of(to, run, pairs) = scales[run];
}

template <class Real>
void pack_integers_of(Matrix<const Real> from, Depth depth, bool transpose, Panels to) {
  const bool across = depth == Depth::across;
  const bool lie_in_rows = across != transpose;  // once they are packed
  const Index length = across ? from.cols : from.rows;
  const Index breadth = across ? from.rows : from.cols;
  const Index most = across ? kRunsAcross : kRunsDown;
  for (Index piece = 0; piece < ceil_div(breadth, most); ++piece) {
    const Range some = piece_of(breadth, most, piece);
    for (Index number = 0; number < ceil_div(length, kRun); ++number) {
      const Range run = piece_of(length, kRun, number);
      const Panels corner{lie_in_rows ? place_of(to, some.begin, number * kRunWords)
                                      : place_of(to, number * kRunWords, some.begin),
                          to.stride, to.panel_stride};
      const auto pack = [&](auto runs) HWY_ATTR {
        pack_runs(runs, some.size(), pairs_in(run.size()), transpose, lie_in_rows, corner);
      };
      across ? pack(RunsAcross<Real>{from.slice_rows(some).slice_cols(run)})
             : pack(RunsDown<Real>{from.slice_rows(run).slice_cols(some)});
    }
  }
}

void pack_integers(ConstTensor from, Depth depth, bool transpose, Panels to) {
  if (from.precision == Precision::bf16) return pack_integers_of(from.as<Bfloat16>(), depth, transpose, to);
  pack_integers_of(from.as<Float16>(), depth, transpose, to);
}

double exercise_best() {
  return with_best_instruction([]<class Instruction>(Instruction)
                                   HWY_ATTR { return exercise<Instruction>(); });
}

}  // namespace

const Multiplier kInt16Multiplier{.precision = Precision::fp16,
                                  .tile_rows = kTileRows,
                                  .reads_transposed_a = false,
                                  .pack = pack_integers,
                                  .multiply = multiply_runs,
                                  .exercise = exercise_best,
                                  .run = kRun};

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
