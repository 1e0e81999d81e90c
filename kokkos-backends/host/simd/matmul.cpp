// A thread takes a patch of the output. For each slice of the depth it packs a block of b that fits its L2
// cache, and streams the rows of a past it. Slices are deep and blocks narrow, so that the output is passed
// over rarely and a, unless it is transposed, is read where it lies.
//
// The slices decide the order of the sums, and depend on the depth alone. Patches and blocks do not touch it,
// so they are free to follow the threads and the caches.
#include <unistd.h>

#include <algorithm>
#include <limits>

#include "host/simd/functions.hpp"
#include "host/simd/kernels.hpp"
#include "host/simd/lookahead.hpp"
#include "host/simd/pack.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

constexpr Index kDeepestSlice = 768;
constexpr Index kLargestBlock = kScratchFloats / 4;
constexpr Index kLargestSlab = kScratchFloats - kLargestBlock;

// The rest of the cache is for what streams through it.
Index floats_per_block() {
  static const Index floats = [] {
    const Index l2_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    return std::clamp<Index>(l2_bytes * 3 / 8 / 4, kDeepestSlice * kTileCols, kLargestBlock);
  }();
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

HWY_INLINE void prefetch_tile(Matrix<const float> matrix, Range rows, Range cols) {
  if (matrix.empty()) return;
  for (Index r = rows.begin; r < rows.end; ++r) {
    for (Index c = cols.begin; c < cols.end; c += kLineFloats) prefetch_to_l2(&matrix(r, c));
  }
}

class Finish {
 public:
  explicit Finish(const ops::Product& product)
      : out_(product.out.as<float>()),
        residual_(product.epilogue.residual.as<float>()),
        gelu_(product.epilogue.gelu.as<float>()),
        gelu_backward_(product.epilogue.gelu_backward.as<float>()),
        dropout_(product.epilogue.dropout) {}

  HWY_INLINE void prefetch(Range rows, Range cols) const {
    prefetch_tile(residual_, rows, cols);
    prefetch_tile(gelu_, rows, cols);
    prefetch_tile(gelu_backward_, rows, cols);
  }

  void apply(Range rows, Range cols) const {
    for (Index r = rows.begin; r < rows.end; ++r) {
      float* const out = &out_(r, cols.begin);
      if (!residual_.empty()) add_residual(out, r, cols);
      if (!gelu_.empty()) {
        float* const activation = &gelu_(r, cols.begin);
        for_each_vector(cols.size(),
                        [&](auto at) HWY_ATTR { at.store(Gelu(at.load(out)).value(), activation); });
      }
      if (!gelu_backward_.empty()) {
        float* const z = &gelu_backward_(r, cols.begin);
        for_each_vector(cols.size(), [&](auto at) HWY_ATTR {
          const Gelu gelu(at.load(z));
          at.store(at.load(out) * gelu.slope(), out);
          at.store(gelu.value(), z);
        });
      }
    }
  }

 private:
  HWY_INLINE void add_residual(float* out, Index row, Range cols) const {
    const float* const residual = &residual_(row, cols.begin);
    if (!dropout_.active()) {
      for_each_vector(cols.size(),
                      [&](auto at) HWY_ATTR { at.store(at.load(out) + at.load(residual), out); });
      return;
    }
    const DropoutFactors factors(dropout_);
    const ops::Dropout::RowKey key = dropout_.row_key(row);
    for_each_vector(cols.size(), [&](auto at) HWY_ATTR {
      at.store(hn::MulAdd(at.load(out), factors.along_row(key, cols.begin + at.column), at.load(residual)),
               out);
    });
  }

  Matrix<float> out_;
  Matrix<const float> residual_;
  Matrix<float> gelu_;
  Matrix<float> gelu_backward_;
  ops::Dropout dropout_;
};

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
        slabs_(rows,
               product.a.transposed ? kLargestSlab / packed_a_panel(slices_.longest()) * kTileRows
                                    : round_up(rows.size(), kTileRows),
               kTileRows),
        blocks_(cols, floats_per_block() / slices_.longest(), kTileCols),
        packed_b_(scratch),
        packed_a_(scratch + kLargestBlock) {}

  void multiply() const {
    const Index passes = slabs_.count() * slices_.count() * blocks_.count();
    for (Index number = 0; number < passes; ++number) {
      const Pass pass = pass_at(number);
      if (product_.a.transposed && number % blocks_.count() == 0) pack_a(pass);
      pack_b(b_of(pass), product_.b.transposed, packed_b_);
      multiply_block(pass, number + 1 < passes ? b_of(pass_at(number + 1)) : Matrix<const float>{});
    }
  }

 private:
  struct Pass {
    Range rows;
    Range depth;
    Range cols;
  };

  Pass pass_at(Index number) const {
    const Index slice = number / blocks_.count();
    return {slabs_[slice / slices_.count()], slices_[slice % slices_.count()],
            blocks_[number % blocks_.count()]};
  }
  Matrix<const float> b_of(const Pass& pass) const { return stored_part(product_.b, pass.depth, pass.cols); }

  void pack_a(const Pass& pass) const {
    const Matrix<const float> a = stored_part(product_.a, pass.rows, pass.depth);
    pack_transposed_a(a, packed_a_);
    if (!product_.a_row_sums.empty() && pass.cols.begin == 0) {
      sum_rows(a, pass.depth.begin > 0, product_.a_row_sums.as<float>().data + pass.rows.begin);
    }
  }

  void multiply_block(const Pass& pass, Matrix<const float> next_b) const {
    const Matrix<const float> a = product_.a.matrix.as<float>();
    const Matrix<float> out = product_.out.as<float>();
    const bool last_slice = pass.depth.end == product_.a.cols();
    Matrix<const float> addend = out;
    if (pass.depth.begin == 0 && !product_.accumulate) addend = {product_.bias.as<float>().data};

    const Index depth = pass.depth.size();
    const Index row_panels = ceil_div(pass.rows.size(), kTileRows);
    Lookahead lookahead(next_b, row_panels * ceil_div(pass.cols.size(), kTileCols));
    Tile tile{.a_stride = product_.a.transposed ? kTileRows : a.stride,
              .a_transposed = product_.a.transposed,
              .b_stride = kTileCols,
              .depth = depth,
              .addend_stride = addend.stride};
    for (Index panel = 0; panel < row_panels; ++panel) {
      const Index row = pass.rows.begin + panel * kTileRows;
      const Range rows{row, std::min(row + kTileRows, pass.rows.end)};
      tile.a = product_.a.transposed ? packed_a_ + panel * packed_a_panel(depth) : &a(row, pass.depth.begin);
      for (Index col = pass.cols.begin; col < pass.cols.end; col += kTileCols) {
        const Range cols{col, std::min(col + kTileCols, pass.cols.end)};
        tile.b = packed_b_ + (col - pass.cols.begin) * depth;
        tile.c = out.slice_rows(rows).slice_cols(cols);
        tile.addend = addend.data != nullptr ? &addend(row, col) : nullptr;
        prefetch_tile(out, rows, cols);
        if (last_slice) finish_.prefetch(rows, cols);
        lookahead.advance();
        multiply_tile(tile);
      }
      if (last_slice) finish_.apply(rows, pass.cols);
    }
  }

  const ops::Product& product_;
  Finish finish_;
  Parts slices_;
  Parts slabs_;
  Parts blocks_;
  float* packed_b_;
  float* packed_a_;
};

struct Grid {
  Index down;
  Index across;
};

// The grid of at most one patch a thread whose largest patch is done soonest.
Grid choose_grid(const ops::Product& product, Index threads) {
  // Fetching and packing an element costs about as much as this many multiply-adds.
  constexpr Index kPackingCost = 12;
  const Index row_tiles = ceil_div(product.out.rows, kTileRows);
  const Index col_tiles = ceil_div(product.out.cols, kTileCols);
  Grid best{1, 1};
  Index least = std::numeric_limits<Index>::max();
  for (Index across = 1; across <= std::min(threads, col_tiles); ++across) {
    const Index down = std::min(threads / across, row_tiles);
    const Index rows = ceil_div(row_tiles, down) * kTileRows;
    const Index cols = ceil_div(col_tiles, across) * kTileCols;
    const Index cost = rows * cols + kPackingCost * (cols + (product.a.transposed ? rows : rows / 2));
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
