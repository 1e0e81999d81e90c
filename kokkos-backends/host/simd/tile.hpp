#pragma once

#include <algorithm>

#include "host/simd/vectors.hpp"
#include "host/tile.hpp"

// Tiles in vector registers.
namespace lockstep::host::HWY_NAMESPACE {

// The sums fill three quarters of the registers.
constexpr Index kTileRows = 6;
constexpr Index kTileVectors = kRegisters / 8;
constexpr Index kTileCols = kTileVectors * kLanes;

// A transposed a costs a cache line for each step of the tile's loop, which only wide vectors have time for.
constexpr bool kPacksTransposedA = kLanes < 16;

inline std::span<const Hint> hints_after(const Tile& tile, Index tiles) {
  return tile.hints.subspan(std::min<Index>(std::ssize(tile.hints), tile.depth / kStepsPerHint * tiles));
}

// Fused multiply-adds in fp32, for factors of any precision.
extern const Multiplier kFloatMultiplier;

// c of any size and a b that is not in panels, for operands that are in cache. Returns the hints that it had
// no time for.
std::span<const Hint> multiply_tiles(const Multiplier& multiplier, const Tile& whole);

}  // namespace lockstep::host::HWY_NAMESPACE
