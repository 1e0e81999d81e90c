// A thread takes a patch of the output. For each slice of the depth it packs a block of b that fits its L2
// cache, and streams strips of a past it, while the tile's loop fetches the next strip and the next block.
//
// The slices decide the order of the sums, and depend on the depth alone. Patches, blocks and strips do not
// touch it, so they are free to follow the threads and the caches.
#include <unistd.h>

#include <algorithm>
#include <limits>

#include "host/simd/finish.hpp"
#include "host/simd/hints.hpp"
#include "host/simd/kernels.hpp"
#include "host/simd/pack.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

constexpr Index kDeepestSlice = 512;
constexpr Index kStripRows = 96;
constexpr Index kLargestBlock = kScratchFloats / 2;

// The rest of the cache is for what streams through it.
Index floats_per_block() {
  static const Index floats = std::clamp<Index>(sysconf(_SC_LEVEL2_CACHE_SIZE) * 3 / 8 / sizeof(float),
                                                Index{48} << 10, kLargestBlock);
  return floats;
}

// `range` in as few nearly equal parts, beginning on multiples of `grain`, as keep each within `longest`.
class Parts {
 public:
  Parts(Range range, Index longest, Index grain)
      : range_(range), grain_(grain), count_(ceil_div(ceil_div(range.size(), grain), longest / grain)) {}

  Index count() const { return count_; }
  Index longest() const { return ceil_div(ceil_div(range_.size(), grain_), count_) * grain_; }
  Range operator[](Index part) const {
    const Range share = share_of(range_.size(), count_, part, grain_);
    return {range_.begin + share.begin, range_.begin + share.end};
  }

 private:
  Range range_;
  Index grain_;
  Index count_;
};

// The part of a factor's matrix that holds these rows and columns of the factor.
Matrix<const float> stored_part(const ops::Factor& factor, Range rows, Range cols) {
  const Matrix<const float> matrix = factor.matrix.as<float>();
  return factor.transposed ? matrix.slice_rows(cols).slice_cols(rows)
                           : matrix.slice_rows(rows).slice_cols(cols);
}

// sums (+)= the rows of `matrix`, in order.
void sum_rows(Matrix<const float> matrix, bool accumulate, float* sums) {
  if (!accumulate) std::fill_n(sums, matrix.cols, 0.0F);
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

// One thread's work on one patch.
class Patch {
 public:
  Patch(const ops::Product& product, Range rows, Range cols, float* scratch)
      : product_(product),
        finish_(product),
        slices_({0, product.a.cols()}, kDeepestSlice, kLineFloats),
        blocks_(cols, floats_per_block() / slices_.longest(), kTileCols),
        strips_(rows, kStripRows, kTileRows),
        packed_b_(scratch),
        packed_a_(scratch + kLargestBlock) {}

  void multiply() const {
    const Index passes = slices_.count() * blocks_.count();
    for (Index number = 0; number < passes; ++number) {
      const Pass pass = pass_at(number);
      const Pass next = number + 1 < passes ? pass_at(number + 1) : Pass{};
      pack_b(stored_part(product_.b, pass.depth, pass.cols), product_.b.transposed, packed_b_);
      const Index tiles = strips_.longest() / kTileRows * ceil_div(pass.cols.size(), kTileCols);
      Lookahead next_b(stored_part(product_.b, next.depth, next.cols), tiles * strips_.count());
      for (Index strip = 0; strip < strips_.count(); ++strip) {
        const bool last = strip + 1 == strips_.count();
        Lookahead next_a(stored_part(product_.a, strips_[last ? 0 : strip + 1], (last ? next : pass).depth),
                         tiles);
        multiply_strip(pass, strips_[strip], next_a, next_b);
      }
    }
  }

 private:
  struct Pass {
    Range depth;
    Range cols;
  };

  Pass pass_at(Index number) const {
    return {slices_[number / blocks_.count()], blocks_[number % blocks_.count()]};
  }

  void multiply_strip(const Pass& pass, Range strip, Lookahead& next_a, Lookahead& next_b) const {
    const Matrix<const float> a = stored_part(product_.a, strip, pass.depth);
    const Matrix<float> out = product_.out.as<float>();
    const Index depth = pass.depth.size();
    const bool last_slice = pass.depth.end == product_.a.cols();
    const Matrix<const float> other = last_slice ? finish_.other() : Matrix<const float>{};
    Matrix<const float> addend = out;
    if (pass.depth.begin == 0 && !product_.accumulate) addend = {product_.bias.as<float>().data};

    Tile tile{.a = a.data,
              .a_stride = a.stride,
              .a_transposed = product_.a.transposed,
              .b_stride = kTileCols,
              .depth = depth,
              .addend_stride = addend.stride};
    Index next_panel = kTileRows * (product_.a.transposed ? 1 : a.stride);
    if (kPacksTransposedA && product_.a.transposed) {
      pack_transposed_a(a, packed_a_);
      tile.a = packed_a_;
      tile.a_stride = kTileRows;
      next_panel = packed_a_panel(depth);
    }

    Hints hints;
    for (Index row = strip.begin; row < strip.end; row += kTileRows, tile.a += next_panel) {
      const Range rows{row, std::min(row + kTileRows, strip.end)};
      for (Index col = pass.cols.begin; col < pass.cols.end; col += kTileCols) {
        tile.b = packed_b_ + (col - pass.cols.begin) * depth;
        tile.c = out.slice_rows(rows).slice_cols({col, std::min(col + kTileCols, pass.cols.end)});
        tile.addend = addend.data != nullptr ? &addend(row, col) : nullptr;
        hints.clear();
        hints.add_column(out, rows, col);
        hints.add_column(other, rows, col);
        if (last_slice) hints.add_column(finish_.gate(), rows, col);
        next_a.deal(hints);
        next_b.deal(hints);
        tile.hints = hints.waiting();
        multiply_tile(tile);
      }
      if (!other.empty()) finish_.apply(rows, pass.cols);
    }
    if (!product_.a_row_sums.empty() && pass.cols.begin == 0) {
      sum_rows(a, pass.depth.begin > 0, product_.a_row_sums.as<float>().data + strip.begin);
    }
  }

  const ops::Product& product_;
  Finish finish_;
  Parts slices_;
  Parts blocks_;
  Parts strips_;
  float* packed_b_;
  float* packed_a_;
};

struct Grid {
  Index down;
  Index across;
};

// The grid of at most one patch a thread whose largest patch is done soonest.
Grid choose_grid(const ops::Product& product, Index threads) {
  // In multiply-adds, for each element. A plain a has a row for each token, and the kernel before this one
  // left those in the threads' caches: a split by columns would have to move them.
  constexpr Index kCostOfB = 12;
  const Index cost_of_a = product.a.transposed ? 6 : 48;
  const Index row_tiles = ceil_div(product.out.rows, kTileRows);
  const Index col_tiles = ceil_div(product.out.cols, kTileCols);
  Grid best{1, 1};
  Index least = std::numeric_limits<Index>::max();
  for (Index across = 1; across <= std::min(threads, col_tiles); ++across) {
    const Index down = std::min(threads / across, row_tiles);
    const Index rows = ceil_div(row_tiles, down) * kTileRows;
    const Index cols = ceil_div(col_tiles, across) * kTileCols;
    const Index cost = rows * cols + kCostOfB * cols + cost_of_a * rows;
    if (cost < least) {
      least = cost;
      best = {down, across};
    }
  }
  return best;
}

}  // namespace

void Kernels::matmul(const ops::Product& product) const {
  const Grid grid = choose_grid(product, workers_.count());
  workers_.run("host::matmul", grid.down * grid.across, [&](Index patch, float* scratch) {
    const Range rows = share_of(product.out.rows, grid.down, patch / grid.across, kTileRows);
    const Range cols = share_of(product.out.cols, grid.across, patch % grid.across, kTileCols);
    Patch(product, rows, cols, scratch).multiply();
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
