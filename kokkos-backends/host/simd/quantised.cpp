// Forward products with quantised weights. A task rounds a strip of tokens in its own scratch memory, which
// costs less than a barrier would, and takes it past its panels while the next panel is fetched.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "host/simd/epilogue.hpp"
#include "host/simd/gemm.hpp"
#include "host/simd/kernels.hpp"
#include "host/simd/pack.hpp"
#include "host/simd/quantised_tile.hpp"
#include "host/simd/segments.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// A strip stays in the L2 cache, and its epilogue runs for a band of panels at once.
constexpr Index kStripBytes = Index{192} << 10;
constexpr Index kStripTokens = 96;
constexpr Index kBandCols = 4 * kPanelRows;
constexpr Index kStreamAhead = 4096;
constexpr Index kLevelFloats = kStripTokens * padded_stride(kBandCols);
constexpr Index kLeftFloats = left_buffer(kStripTokens, kDeepestSlice);
// The levels of sums, and both factors of a further term.
constexpr Index kSumFloats = kMostLevels * kLevelFloats + kLeftFloats + kDeepestSlice * kBandCols;

Index token_bytes(Index depth) { return depth / kQuantisedBlock * Index{sizeof(ActivationBlock)}; }

HWY_INLINE void round_block(ConstRow row, Index first, int excess, ActivationBlock& to) {
  constexpr Index kVectors = kQuantisedBlock / kLanes;
  constexpr hn::Rebind<std::uint8_t, decltype(kFloats)> kBytes;
  Floats values[kVectors];
  Floats largest = zeros();
  LOCKSTEP_UNROLL
  for (Index v = 0; v < kVectors; ++v) {
    values[v] = Whole{first + v * kLanes}.load(row);
    largest = hn::Max(largest, hn::Abs(values[v]));
  }
  const ActivationScale scaling(max_of(largest));
  const Floats rounder = splat(ActivationScale::kRounder);
  Floats total = zeros();
  LOCKSTEP_UNROLL
  for (Index v = 0; v < kVectors; ++v) {
    const Floats rounded = hn::MulAdd(values[v], splat(scaling.inverse), rounder);
    hn::StoreU(hn::TruncateTo(kBytes, hn::BitCast(kWords, rounded)), kBytes,
               reinterpret_cast<std::uint8_t*>(to.words) + v * kLanes);
    total += rounded - rounder;
  }
  // It is NaN if a value was not finite, and so then is the scale.
  const float sum = sum_of(total);
  to.scale = scaling.scale + 0 * sum;
  to.offset = sum == sum ? -excess * static_cast<std::int32_t>(sum) : 0;
}

class Strip {
 public:
  Strip(const ops::Product& product, Range tokens, float* scratch)
      : product_(product),
        weights_(product.b.matrix),
        multiplier_(weights_.precision == Precision::q8_0 ? quantised_multiplier<Precision::q8_0>()
                                                          : quantised_multiplier<Precision::q4_0>()),
        blocks_(weights_.cols / kQuantisedBlock),
        tokens_(tokens),
        groups_(ceil_div(tokens.size(), kTileTokens)),
        scratch_(scratch),
        rounded_(reinterpret_cast<ActivationBlock*>(scratch + kSumFloats)) {
    for (Index number = 0; number < groups_; ++number) {
      const Range group = groups_of_[number] = share_of(tokens.size(), groups_, number);
      for (Index t = 0; t < group.size(); ++t) {
        const ConstRow row = row_in(product.a.matrix, tokens.begin + group.begin + t);
        ActivationBlock* const to = rounded_ + group.begin * blocks_ + t;
        for (Index block = 0; block < blocks_; ++block)
          round_block(row, block * kQuantisedBlock, multiplier_.excess, to[block * group.size()]);
      }
    }
  }

  // `rows` are of the matrix that the weights are a slice of, and begin where a panel does.
  void multiply(Range rows) const {
    const ops::SumParts parts = product_.parts;
    for (Index band = rows.begin; band < rows.end; band += kBandCols) {
      const Index end = std::min(band + kBandCols, rows.end);
      const Index begin = std::max(band, weights_.first_row);
      const Range cols{begin - weights_.first_row, end - weights_.first_row};
      const auto results = [&](int level) { return sums_at(level).slice_cols({begin - band, end - band}); };
      int height = 0;
      for (Index part = 0; part < parts.count; ++part) {
        const Range depth = ops::part_of_sum(weights_.cols, parts.count, part, parts.grain);
        multiply_band({band, end}, {depth.begin / kQuantisedBlock, depth.end / kQuantisedBlock},
                      sums_at(height));
        if (part == 0) add_other_terms(results(0), cols);
        for (++height; height > std::popcount(static_cast<unsigned>(part + 1)); --height)
          add_to(results(height - 2), tensor_of(results(height - 1)));
      }
      Finish(product_).apply(results(0), tokens_, cols);
    }
  }

 private:
  Matrix<float> sums_at(int level) const {
    return {scratch_ + level * kLevelFloats, tokens_.size(), kBandCols, padded_stride(kBandCols)};
  }

  void multiply_band(Range rows, Range blocks, Matrix<float> sums) const {
    const Index block_bytes = tile_bytes(weights_.precision);
    const Index bytes_ahead = ceil_div(block_bytes, groups_);
    for (Index first = rows.begin; first < rows.end; first += kPanelRows) {
      const std::byte* const panel =
          weights_.data + (first / kPanelRows * blocks_ + blocks.begin) * block_bytes;
      for (Index number = 0; number < groups_; ++number) {
        const Range group = groups_of_[number];
        multiplier_.multiply[group.size() - 1](
            {.a = rounded_ + group.begin * blocks_ + blocks.begin * group.size(),
             .panel = panel,
             .blocks = blocks.size(),
             .sums = sums.slice_rows(group).slice_cols({first - rows.begin, first - rows.begin + kPanelRows}),
             .ahead = panel + (groups_ == 1 ? kStreamAhead
                                            : blocks_ * block_bytes + number * bytes_ahead * blocks.size()),
             .bytes_ahead = bytes_ahead});
      }
    }
  }

  void add_other_terms(Matrix<float> sums, Range cols) const {
    if (product_.accumulate) add_to(sums, product_.out.slice_rows(tokens_).slice_cols(cols));
    if (ConstTensor bias = product_.bias; !bias.empty()) {
      bias.stride = 0;
      add_to(sums, bias.slice_cols(cols));
    }
    float* const packed_a = scratch_ + kMostLevels * kLevelFloats;
    float* const packed_b = packed_a + kLeftFloats;
    for (const ops::ProductTerm& term : product_.more) {
      const Partition slices = slices_of({0, term.a.cols}, kFloatMultiplier);
      for (Index number = 0; number < slices.count(); ++number) {
        const Range depth = slices[number];
        const LeftFactor a =
            left_factor(kFloatMultiplier, part_of(ops::plain(term.a), tokens_, depth), packed_a);
        pack_right_factor(kFloatMultiplier, part_of(term.b, depth, cols), {packed_b, kBandCols, kTileCols});
        kFloatMultiplier.multiply({.a = a.data,
                                   .a_stride = a.stride,
                                   .b = packed_b,
                                   .b_stride = kBandCols,
                                   .depth = depth.size(),
                                   .c = sums,
                                   .addend = sums.data,
                                   .addend_stride = sums.stride,
                                   .b_panel_stride = kTileCols});
      }
    }
  }

  const ops::Product& product_;
  ConstTensor weights_;
  const QuantisedMultiplier& multiplier_;
  Index blocks_;
  Range tokens_;
  Index groups_;
  std::array<Range, kStripTokens / kTileTokens> groups_of_;
  float* scratch_;
  ActivationBlock* rounded_;
};

Index fewest_strips(const ops::Product& product) {
  return ceil_div(product.out.rows,
                  std::clamp(kStripBytes / token_bytes(product.a.cols()), kTileTokens, kStripTokens));
}

// Of the matrix that `b` is a slice of, in whole panels but for the end.
Range panel_rows(ConstTensor b, Part part = {0, 1}) {
  const Index top = b.first_row / kPanelRows * kPanelRows;
  const Range own = share_of(b.first_row + b.rows - top, part.count, part.number, kPanelRows);
  return {top + own.begin, top + own.end};
}

}  // namespace

bool can_multiply_quantised(const ops::Product& product) {
  return kTileTokens * token_bytes(product.a.cols()) <= (kScratchFloats - kSumFloats) * Index{sizeof(float)};
}

void multiply_quantised(const ops::Product& product, const Workers& workers) {
  const ConstTensor b = product.b.matrix;
  const Index tokens = product.out.rows;
  // Threads that divide the tokens round each only once, but all of them read all weights.
  constexpr Index kLeastStrip = 24;
  Index strips = fewest_strips(product);
  if (const Index even = round_up(strips, workers.count()); tokens >= even * kLeastStrip) strips = even;

  // Taking a task stalls the stream of loads and rounds the tokens again, so tasks are long.
  constexpr Index kTaskBytes = Index{512} << 10;
  const Index rows = panel_rows(b).size();
  const Index sharers = workers.count() / std::gcd(workers.count(), strips);
  const Index turns = ceil_div(matrix_bytes(b.precision, rows, b.cols),
                               sharers * kTaskBytes * std::min<Index>(ceil_div(tokens, strips), 16));
  const Index across = std::min(sharers * turns, ceil_div(rows, kPanelRows));
  workers.run("host::matmul::quantised", strips * across, [&](Index task, float* scratch) {
    Strip(product, share_of(tokens, strips, task / across), scratch)
        .multiply(panel_rows(b, {task % across, across}));
  });
}

void multiply_quantised(const ops::Product& product, Part part, float* scratch) {
  const Range rows = panel_rows(product.b.matrix, part);
  const Index strips = fewest_strips(product);
  for (Index strip = 0; strip < strips && !rows.empty(); ++strip)
    Strip(product, share_of(product.out.rows, strips, strip), scratch).multiply(rows);
}

void pack_quantised(const Multiplier& multiplier, ConstTensor b, Range depth, Range cols, Panels to) {
  // Whole blocks, of which the first and the last may reach beyond a tile's columns.
  constexpr Index kWidth = kTileCols + 2 * kQuantisedBlock;
  float values[kPanelRows * kWidth];
  for (Index top = depth.begin; top < depth.end; top += kPanelRows) {
    const Index rows = std::min(kPanelRows, depth.end - top);
    for (Index left = cols.begin; left < cols.end; left += kTileCols) {
      const Index right = std::min(left + kTileCols, cols.end);
      const Index first = left / kQuantisedBlock;
      for (Index r = 0; r < rows; ++r) {
        for (Index block = first; block < ceil_div(right, kQuantisedBlock); ++block)
          QuantisedBlock(b, top + r, block).widen(values + r * kWidth + (block - first) * kQuantisedBlock);
      }
      float* const corner = to.data + multiplier.words(top - depth.begin) * to.stride +
                            (left - cols.begin) / kTileCols * to.panel_stride;
      multiplier.pack(tensor_of({values + left % kQuantisedBlock, rows, right - left, kWidth}), Depth::down,
                      /*transpose=*/false, {corner, to.stride, to.panel_stride});
    }
  }
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
