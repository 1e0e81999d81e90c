// For each slice of the depth a thread packs a block of b, and streams strips of a past it, while the tile's
// loop fetches the next strip and the next block. A strip meets the block in bands that fit the L2 cache.
//
// The slices decide the order of the sums, and depend on the depth alone. Blocks, bands and strips
// do not touch it, so they are free to follow the threads and the caches.
//
// Sums are fp32 until the last slice is done. Those of a 16-bit output wait in the thread's scratch memory.
#include "host/simd/gemm.hpp"

#include <unistd.h>

#include <algorithm>

#include "host/simd/epilogue.hpp"
#include "host/simd/hints.hpp"
#include "host/simd/kernels.hpp"
#include "host/simd/pack.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

constexpr Index kStripRows = 96;
constexpr Index kLargestBlock = Index{3} << 17;
constexpr Index kWidestBlock = 2048;
// The part of a 16-bit output whose sums can wait from slice to slice.
constexpr Index kWaitingRows = 11 * kStripRows;
constexpr Index kWaitingCols = 576;

constexpr Index kStripFloats = left_buffer(kStripRows, kDeepestSlice);
constexpr Index kSumFloats = kWaitingRows * padded_stride(kWaitingCols);
constexpr Index kThinStripFloats = left_buffer(kStripRows, kDeepestThinTerm);
constexpr Index kThinBlockFloats = kDeepestThinTerm * kWidestBlock;
static_assert(kLargestBlock + kStripFloats + kWidestBlock + kWaitingRows + kSumFloats + kThinStripFloats +
                  kThinBlockFloats <=
              kScratchFloats);

// The rest of the cache is for what streams through it.
Index words_per_band() {
  static const Index words = std::clamp<Index>(sysconf(_SC_LEVEL2_CACHE_SIZE) * 3 / 8 / sizeof(float),
                                               Index{48} << 10, kLargestBlock);
  return words;
}

// Wide vectors read a transposed a in place, unless its rows lie as far apart as a large vocabulary's logits
// do: then each step of the tile's loop would miss the TLB.
bool is_packed_in_panels(const ops::Factor& a, const Multiplier& multiplier) {
  constexpr Index kFarApart = Index{1} << 16;
  return a.transposed && multiplier.precision == Precision::fp32 &&
         (kPacksTransposedA || a.matrix.stride >= kFarApart);
}

// A strip in panels, or of integers, is packed again for each block, which costs a tenth of the time if a
// block is one band. Other products gain nothing from a block that outgrows the cache.
Index words_per_block(const ops::Factor& a, const Multiplier& multiplier) {
  return is_packed_in_panels(a, multiplier) || multiplier.run > 0 ? kLargestBlock : words_per_band();
}

ops::Factor part_of(const ops::Factor& factor, Range rows, Range cols) {
  if (factor.transposed) std::swap(rows, cols);
  return {factor.matrix.slice_rows(rows).slice_cols(cols), factor.transposed};
}

// sums += the rows of `matrix`, in order.
template <class Real>
void add_rows(Matrix<const Real> matrix, float* sums) {
  constexpr Index kRows = 8;
  for (Index first = 0; first < matrix.rows; first += kRows) {
    const Index last = std::min(first + kRows, matrix.rows);
    for_each_vector(matrix.cols, [&](auto at) HWY_ATTR {
      Floats sum = at.load(sums);
      for (Index r = first; r < last; ++r) sum += at.load(matrix.row(r));
      at.store(sum, sums);
    });
  }
}

class GemmBlock {
 public:
  GemmBlock(const ops::Product& product, const Multiplier& multiplier, Range rows, Range cols,
            Buffers buffers)
      : product_(product),
        multiplier_(multiplier),
        finish_(product),
        rows_(rows),
        cols_(cols),
        slices_(slices_of(product.a.cols(), multiplier)),
        band_cols_(cols_in(words_per_band())),
        blocks_(cols, cols_in(words_per_block(product.a, multiplier)), kTileCols),
        strips_(rows, kStripRows, multiplier.tile_rows),
        packed_b_(buffers.take(kLargestBlock)),
        packed_a_(buffers.take(kStripFloats)),
        bias_(buffers.take(kWidestBlock)),
        row_sums_(buffers.take(kWaitingRows)),
        sums_(buffers.take(kSumFloats)),
        thin_a_(buffers.take(kThinStripFloats)),
        thin_b_(buffers.take(kThinBlockFloats)) {}

  void multiply(const Workers& workers) const {
    const Index passes = slices_.count() * blocks_.count();
    for (Index number = 0; number < passes; ++number) {
      const Pass pass = pass_at(number);
      const Pass next = number + 1 < passes ? pass_at(number + 1) : Pass{};
      const Panels panels{packed_b_, kTileCols, multiplier_.words(pass.depth.size()) * kTileCols};
      const bool widens = is_quantised(product_.b.matrix.precision);
      widens ? pack_quantised(multiplier_, product_.b.matrix, pass.depth, pass.cols, panels)
             : pack_right_factor(multiplier_, part_of(product_.b, pass.depth, pass.cols), panels);
      if (const Index depth = product_.thin_a.cols; depth > 0 && is_last_slice(pass)) {
        pack_right_factor(multiplier_, part_of(product_.thin_b, {0, depth}, pass.cols),
                          {thin_b_, kTileCols, multiplier_.words(depth) * kTileCols});
      }
      if (!product_.bias.empty() && pass.depth.begin == 0)
        copy_rows(product_.bias.slice_cols(pass.cols), tensor_of({bias_, 1, pass.cols.size()}));
      const Index turns = strips_.longest() / multiplier_.tile_rows;
      Lookahead next_b(widens ? ConstTensor{} : part_of(product_.b, next.depth, next.cols).matrix,
                       turns * strips_.count() * bands_of(pass).count());
      for (Index strip = 0; strip < strips_.count(); ++strip) {
        const bool last = strip + 1 == strips_.count();
        Lookahead next_a(
            part_of(product_.a, strips_[last ? 0 : strip + 1], (last ? next : pass).depth).matrix, turns);
        multiply_strip(pass, strips_[strip], next_a, next_b);
        if (!product_.a_row_sums.empty() && pass.cols.begin == 0) sum_strip(pass, strips_[strip]);
        workers.make_progress();
      }
    }
  }

 private:
  struct Pass {
    Range depth;
    Range cols;
  };

  Index cols_in(Index words) const {
    return std::min(words / multiplier_.words(slices_.longest()), kWidestBlock);
  }
  Partition bands_of(const Pass& pass) const { return {pass.cols, band_cols_, kTileCols}; }
  Pass pass_at(Index number) const {
    return {slices_[number / blocks_.count()], blocks_[number % blocks_.count()]};
  }
  bool is_last_slice(const Pass& pass) const { return pass.depth.end == product_.a.cols(); }

  // With one slice nothing has to wait, and all rows of tiles use the same few cache lines.
  Matrix<float> sums_of(Range rows, Range cols) const {
    if (product_.out.precision == Precision::fp32)
      return product_.out.as<float>().slice_rows(rows).slice_cols(cols);
    if (slices_.count() == 1) return {sums_, rows.size(), cols.size(), padded_stride(cols.size())};
    const Matrix<float> waiting{sums_, rows_.size(), cols_.size(), padded_stride(cols_.size())};
    return {&waiting(rows.begin - rows_.begin, cols.begin - cols_.begin), rows.size(), cols.size(),
            waiting.stride};
  }

  // A transposed a is packed a strip at a time, since a tile's part of it is less than a cache line wide. So
  // are integers, which cost more. Otherwise a plain one is packed, if at all, for each row of tiles, and so
  // stays in L1.
  void multiply_strip(const Pass& pass, Range strip, Lookahead& next_a, Lookahead& next_b) const {
    const ops::Factor a = part_of(product_.a, strip, pass.depth);
    const bool in_panels = is_packed_in_panels(a, multiplier_);
    if (in_panels) pack_transposed_a(a.matrix, packed_a_);
    const bool by_strip = a.transposed || multiplier_.run > 0;
    const LeftFactor whole = by_strip && !in_panels ? left_factor(multiplier_, a, packed_a_) : LeftFactor{};
    const Partition bands = bands_of(pass);
    Lookahead nothing({}, 1);
    for (Index band = 0; band < bands.count(); ++band) {
      const Range cols = bands[band];
      // Any earlier, the next strip would be evicted before its turn.
      Lookahead& ahead = band + 1 == bands.count() ? next_a : nothing;
      for (Index number = 0; number < ceil_div(strip.size(), multiplier_.tile_rows); ++number) {
        const Range part = piece_of(strip.size(), multiplier_.tile_rows, number);
        LeftFactor left{whole.row(part.begin), whole.stride, whole.transposed};
        if (in_panels) left = {packed_a_ + number * packed_a_panel(a.cols()), kTileRows, true};
        if (!by_strip) left = left_factor(multiplier_, ops::plain(a.matrix.slice_rows(part)), packed_a_);
        multiply_tile_row({pass.depth, cols}, cols.begin - pass.cols.begin,
                          {strip.begin + part.begin, strip.begin + part.end}, left, ahead, next_b);
      }
    }
  }

  // `pass` is a band, which begins `offset` columns into its block.
  HWY_INLINE void multiply_tile_row(const Pass& pass, Index offset, Range rows, LeftFactor a,
                                    Lookahead& next_a, Lookahead& next_b) const {
    const Matrix<float> sums = sums_of(rows, pass.cols);
    const Tensor out = product_.out.slice_rows(rows).slice_cols(pass.cols);
    const bool narrow = out.precision != Precision::fp32;
    Matrix<const float> addend = sums;
    if (pass.depth.begin == 0 && !product_.accumulate)
      addend = {product_.bias.empty() ? nullptr : bias_ + offset};
    if (pass.depth.begin == 0 && product_.accumulate && narrow) copy_rows(out, tensor_of(sums));

    Hints hints;
    if (!narrow || slices_.count() > 1) hints.add(tensor_of(sums));
    if (is_last_slice(pass)) {
      for (const ConstTensor& tensor :
           {ConstTensor(narrow ? product_.out : Tensor{}), finish_.other(), finish_.gate()}) {
        if (!tensor.empty()) hints.add(tensor.slice_rows(rows).slice_cols(pass.cols));
      }
    }
    next_a.issue(hints);
    next_b.issue(hints);

    const Index depth = multiplier_.words(pass.depth.size());
    multiplier_.multiply({a.data, a.stride, a.transposed, packed_b_ + offset * depth, kTileCols, depth, sums,
                          addend.data, addend.stride, hints.waiting(), depth * kTileCols});
    if (!is_last_slice(pass)) return;
    if (!product_.thin_a.empty()) add_thin_term(offset, rows, sums);
    finish_.apply(sums, rows, pass.cols);
  }

  void add_thin_term(Index offset, Range rows, Matrix<float> sums) const {
    const LeftFactor a = left_factor(multiplier_, ops::plain(product_.thin_a.slice_rows(rows)), thin_a_);
    const Index depth = multiplier_.words(product_.thin_a.cols);
    multiplier_.multiply({a.data,
                          a.stride,
                          a.transposed,
                          thin_b_ + offset * depth,
                          kTileCols,
                          depth,
                          sums,
                          sums.data,
                          sums.stride,
                          {},
                          depth * kTileCols});
  }

  void sum_strip(const Pass& pass, Range strip) const {
    const Tensor out = product_.a_row_sums.slice_cols(strip);
    const bool narrow = out.precision != Precision::fp32;
    float* const waiting = row_sums_ + (slices_.count() > 1 ? strip.begin - rows_.begin : 0);
    float* const sums = narrow ? waiting : out.as<float>().data;
    if (pass.depth.begin == 0) std::fill_n(sums, strip.size(), 0.0F);
    const ConstTensor a = part_of(product_.a, strip, pass.depth).matrix;
    with_storage_type(a.precision, [&]<class Real>(Real /*zero*/) HWY_ATTR { add_rows(a.as<Real>(), sums); });
    if (narrow && is_last_slice(pass)) copy_rows(tensor_of({sums, 1, strip.size()}), out);
  }

  const ops::Product& product_;
  const Multiplier& multiplier_;
  Finish finish_;
  Range rows_;
  Range cols_;
  Partition slices_;
  Index band_cols_;
  Partition blocks_;
  Partition strips_;
  float* packed_b_;
  float* packed_a_;
  float* bias_;
  float* row_sums_;
  float* sums_;
  float* thin_a_;
  float* thin_b_;
};

}  // namespace

void multiply_block(const ops::Product& product, const Multiplier& multiplier, Range rows, Range cols,
                    const Workers& workers, float* scratch) {
  const bool narrow =
      product.out.precision != Precision::fp32 || product.a_row_sums.precision != Precision::fp32;
  if (!narrow || slices_of(product.a.cols(), multiplier).count() == 1)
    return GemmBlock(product, multiplier, rows, cols, Buffers(scratch)).multiply(workers);
  const Partition down(rows, kWaitingRows, multiplier.tile_rows);
  const Partition across(cols, kWaitingCols, kTileCols);
  for (Index part = 0; part < down.count() * across.count(); ++part) {
    GemmBlock(product, multiplier, down[part / across.count()], across[part % across.count()],
              Buffers(scratch))
        .multiply(workers);
  }
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
