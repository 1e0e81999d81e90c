// Shares a product out among the threads, in blocks of its output.
#include <algorithm>
#include <limits>

#include "host/select.hpp"
#include "host/simd/gemm.hpp"
#include "host/simd/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

struct Grid {
  Index down;
  Index across;
};

// The grid of at most one block a thread whose largest block is done soonest.
Grid choose_grid(const ops::Product& product, Index tile_rows, Index threads) {
  // In multiply-adds, for each element. A plain a has a row for each token, and the kernel before this one
  // left those in the threads' caches: a split by columns would have to move them.
  constexpr Index kCostOfB = 12;
  const Index cost_of_a = product.a.transposed ? 6 : 48;
  const Index row_tiles = ceil_div(product.out.rows, tile_rows);
  const Index col_tiles = ceil_div(product.out.cols, kTileCols);
  Grid best{1, 1};
  Index least = std::numeric_limits<Index>::max();
  for (Index across = 1; across <= std::min(threads, col_tiles); ++across) {
    const Index down = std::min(threads / across, row_tiles);
    const Index rows = ceil_div(row_tiles, down) * tile_rows;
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

std::unique_ptr<ops::Kernels> make_kernels(const Multiplier& bf16, const Multiplier* integers) {
  return std::make_unique<Kernels>(bf16, integers);
}

void Kernels::matmul(const ops::Product& product) const {
  if (product.out.empty()) return portable::Kernels::matmul(product);
  if (is_quantised(product.b.matrix.precision) && product.b.transposed)
    return can_multiply_quantised(product) ? multiply_quantised(product, workers_)
                                           : portable::Kernels::matmul(product);
  const Multiplier& multiplier = multiplier_for(product);
  if (multiplier.words(product.thin_a.cols) > kDeepestThinTerm) return portable::Kernels::matmul(product);
  if (has_few_rows(product, multiplier)) return multiply_few_rows(product, multiplier, workers_);
  const Grid grid = choose_grid(product, multiplier.tile_rows, workers_.count());
  workers_.run("host::matmul", grid.down * grid.across, [&](Index block, float* scratch) {
    const Range rows = share_of(product.out.rows, grid.down, block / grid.across, multiplier.tile_rows);
    const Range cols = share_of(product.out.cols, grid.across, block % grid.across, kTileCols);
    multiply_block(product, multiplier, rows, cols, workers_, scratch);
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
