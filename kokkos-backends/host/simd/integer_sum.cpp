#include "ops/integer_sum.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "host/simd/kernels.hpp"
#include "host/simd/vectors.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

using Integers = hn::Vec<decltype(kIntegers)>;

// Elements in a task: whole blocks, and long enough for the hardware's prefetcher.
constexpr Index kSumRun = 8 * ops::kBlock;

template <class Lanes>
HWY_INLINE Words load_words(At<Lanes> at, const ops::Word* row) {
  return hn::BitCast(kWords, at.load(reinterpret_cast<const float*>(row)));
}
template <class Lanes>
HWY_INLINE void store_words(At<Lanes> at, Words words, ops::Word* row) {
  at.store(hn::BitCast(kFloats, words), reinterpret_cast<float*>(row));
}
HWY_INLINE Floats floats_of(Words words) { return hn::ConvertTo(kFloats, hn::BitCast(kIntegers, words)); }

// Magnitudes are compared by their bits, which puts NaN on top.
HWY_INLINE Integers magnitude_of(Floats values) {
  return hn::And(hn::BitCast(kIntegers, values), hn::Set(kIntegers, 0x7fffffff));
}
HWY_INLINE float largest_of(Integers magnitudes) {
  return reinterpret_bits<float>(hn::GetLane(hn::MaxOfLanes(kIntegers, magnitudes)));
}

// Two terms of a block at most, so that two ranks read each term once, and write only the result.
struct SumPass {
  std::array<ConstRow, 2> terms;
  Matrix<const ops::Word> from;
  Matrix<ops::Word> to;
  float* floats;  // in its place
  float scale, fine_scale;
};

// Of a block.
struct BlockTotals {
  double bound;
  float squares = 0;
  ops::Word checksum = 0;
};

HWY_INLINE ops::Word sum_of_words(Words words) {
  ops::Word lanes[kLanes];
  hn::StoreU(words, kWords, lanes);
  return std::accumulate(lanes, lanes + kLanes, ops::Word{0});
}

template <bool IsFine>
void run_pass(const SumPass& given, Index size, BlockTotals& totals) {
  const SumPass pass = given;
  const Floats scale = splat(pass.scale);
  const Floats step = splat(1 / pass.scale);
  const Floats fine_scale = splat(pass.fine_scale);
  const Floats fine_step = splat(IsFine ? 1 / pass.fine_scale : 0);
  Integers first_largest = hn::Zero(kIntegers);
  Integers second_largest = hn::Zero(kIntegers);
  Words checksums = hn::Zero(kWords);
  totals.squares = sum_along(
      size, [&](auto at, Floats& squares) HWY_ATTR __attribute__((always_inline)) {
        Words coarse = pass.from.empty() ? hn::Zero(kWords) : load_words(at, pass.from.row(0));
        Words fine = !IsFine || pass.from.empty() ? hn::Zero(kWords) : load_words(at, pass.from.row(1));
        const auto add = [&](ConstRow term, Integers & largest) HWY_ATTR __attribute__((always_inline)) {
          if (term.data == nullptr) return;
          const Floats values = at.load(term);
          largest = hn::Max(largest, magnitude_of(values));
          const Words rounded = hn::BitCast(kWords, hn::NearestInt(values * scale));
          coarse = coarse + rounded;
          if constexpr (IsFine)
            fine = fine +
                   hn::BitCast(kWords, hn::NearestInt((values * scale - floats_of(rounded)) * fine_scale));
        };
        add(pass.terms[0], first_largest);
        add(pass.terms[1], second_largest);
        if (pass.floats == nullptr) {
          store_words(at, coarse, pass.to.row(0));
          if constexpr (IsFine) store_words(at, fine, pass.to.row(1));
          return;
        }
        const Floats total =
            (IsFine ? floats_of(coarse) + floats_of(fine) * fine_step : floats_of(coarse)) * step;
        at.store(total, pass.floats);
        squares = hn::MulAdd(total, total, squares);
        checksums = checksums + hn::BitCast(kWords, total);
      });
  totals.bound += ops::bound_of(largest_of(first_largest), pass.scale) +
                  ops::bound_of(largest_of(second_largest), pass.scale);
  totals.checksum = sum_of_words(checksums);
}

void add_rounded_block(const ops::RoundedSum& sum, Index number) {
  const Range block = piece_of(sum.elements.size(), sum.block, number);
  const auto term = [&](Index t) {
    if (t >= sum.count) return ConstRow{};
    return ConstRow{sum.terms[t] + (sum.elements.begin + block.begin) * bytes_per_element(sum.precision),
                    sum.precision};
  };
  const auto run = sum.fine_scale > 0 ? run_pass<true> : run_pass<false>;
  // The collectives call this between other kernels, whose scratch memory is in use.
  alignas(64) ops::Word running[2 * ops::kBlock];
  SumPass pass{.from = sum.earlier.empty() ? sum.earlier : sum.earlier.slice_cols(block),
               .to = {running, 2, block.size(), ops::kBlock},
               .scale = sum.grids.scale(number),
               .fine_scale = sum.fine_scale};
  BlockTotals totals{sum.adds_to_bounds ? sum.bounds[number] : 0};
  Index done = 0;
  for (; done + 2 < sum.count; done += 2) {
    pass.terms = {term(done), term(done + 1)};
    run(pass, block.size(), totals);
    pass.from = pass.to;
  }
  pass.terms = {term(done), term(done + 1)};
  if (sum.floats.empty()) {
    pass.to = sum.words.slice_cols(block);
  } else {
    pass.floats = &sum.floats[block.begin];
  }
  run(pass, block.size(), totals);
  if (!sum.bounds.empty()) sum.bounds[number] = totals.bound;
  if (!sum.block_squares.empty()) sum.block_squares[number] = totals.squares;
  if (!sum.block_checksums.empty()) sum.block_checksums[number] = totals.checksum;
}

}  // namespace

void Kernels::add_rounded(const ops::RoundedSum& sum) const {
  workers_.run_pieces("host::add_rounded", sum.elements.size(), kSumRun, [&](Range run) {
    for (Index block = run.begin / sum.block; block < ceil_div(run.end, sum.block); ++block)
      add_rounded_block(sum, block);
  });
}

void Kernels::add_exactly(ops::Summand type, Vector<const std::byte> term, Memory sum) const {
  if (type != ops::Summand::word) return portable::Kernels::add_exactly(type, term, sum);
  const Vector<ops::Word> sums = vector_of<ops::Word>(sum);
  workers_.run_pieces("host::add_exactly", sums.size, kSumRun, [&](Range run) HWY_ATTR {
    const ops::Word* const terms = reinterpret_cast<const ops::Word*>(term.data) + run.begin;
    ops::Word* const totals = &sums[run.begin];
    for_each_vector(run.size(), [&](auto at) HWY_ATTR {
      store_words(at, load_words(at, totals) + load_words(at, terms), totals);
    });
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
