#pragma once

#include <span>

#include "core/view.hpp"
#include "host/simd/vectors.hpp"

// The one inner loop of all matrix products, attention's included.
namespace lockstep::host::HWY_NAMESPACE {

// The sums that stay in registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
constexpr Index kTileRows = 6;
constexpr Index kTileVectors = kLanes == 16 ? 4 : 2;
constexpr Index kTileCols = kTileVectors * kLanes;

// A transposed a costs a cache line for each step of the tile's loop, which only wide vectors have time for.
constexpr bool kPacksTransposedA = kLanes < 16;

// In a burst, prefetches would fill the miss queues and stall the multiply-adds behind them.
constexpr Index kStepsPerHint = 8;

// c = a b + addend. Each element is one chain of fused multiply-adds in the order of k, plus the addend, so
// it is the same however c is cut into tiles.
struct Tile {
  // Its elements are broadcast one by one, so it needs no packing.  [rows, depth], or [depth, rows]
  const float* a;
  Index a_stride;
  bool a_transposed;
  // [depth, columns], readable up to a whole vector
  const float* b;
  Index b_stride;
  Index depth;
  Matrix<float> c;
  // May be null, c itself, or a bias with stride 0.
  const float* addend;
  Index addend_stride;
  // Runs of kTileCols floats that will be needed soon. The loop fetches one in each kStepsPerHint steps.
  std::span<const float* const> hints;
};

// c is at most kTileRows by kTileCols.
void multiply_tile(const Tile& tile);

// c of any size, for operands that are in cache. Returns the hints that it had no time for.
std::span<const float* const> multiply_tiles(const Tile& whole);

}  // namespace lockstep::host::HWY_NAMESPACE
