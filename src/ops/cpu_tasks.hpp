#pragma once

#include <algorithm>
#include <limits>
#include <numeric>

#include "ops/operands.hpp"

// How a CPU's kernels cut their work among threads. The back end does so, and the forecast prices it.
namespace lockstep::ops {

// Of attention: the queries that one thread takes through their keys.
constexpr Index kQueryStrip = 64;

// Of a product: the rows of a block that one thread takes past the packed b. A transposed a needs longer
// strips, to use its cache lines whole.
constexpr Index kLongestStrip = 96;
inline Index strip_rows(const Product& product) {
  return product.a.transposed ? kLongestStrip : kLongestStrip / 2;
}

// A product's output in blocks, at most one for each thread.
struct Grid {
  Index down = 1, across = 1;
  Index rows = 0, cols = 0;  // of the largest block
  // Of that block, in multiply-adds for each step along the depth.
  Index cost = std::numeric_limits<Index>::max();
};

// The grid whose largest block is done soonest. The costs were fitted to blocks of 96 x 128 to 2016 x 1536 on
// one core, with operands that come from memory.
inline Grid choose_grid(const Product& product, Index tile_rows, Index tile_cols, Index threads) {
  constexpr Index kCostOfB = 13;
  const Index cost_of_a = product.a.transposed ? 8 : 2;
  const Index row_tiles = ceil_div(product.out.rows, tile_rows);
  const Index col_tiles = ceil_div(product.out.cols, tile_cols);
  Grid best;
  for (Index across = 1; across <= std::min(threads, col_tiles); ++across) {
    const Index down = std::min(threads / across, row_tiles);
    const Index rows = ceil_div(row_tiles, down) * tile_rows;
    const Index cols = ceil_div(col_tiles, across) * tile_cols;
    // A plain a has a row for each token, which the kernel before left in one thread's cache.
    const Index moving = across > 1 && !product.a.transposed ? rows * cols / 32 : 0;
    const Index cost = rows * cols + kCostOfB * cols + cost_of_a * rows + moving;
    if (cost < best.cost) best = {down, across, rows, cols, cost};
  }
  return best;
}

// Of a group of products. Few of them are cut so that all threads get as many parts.
inline Index parts_of_each(Index products, Index threads) {
  return products >= 4 * threads ? 1 : threads / std::gcd(products, threads);
}

}  // namespace lockstep::ops
