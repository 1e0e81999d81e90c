#include "host/simd/tile.hpp"

#include <algorithm>

#include "host/simd/pack.hpp"
#include "host/simd/tile_loop.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

struct FusedMultiplyAdd {
  static constexpr Index kProducts = 1;
  HWY_INLINE static Floats multiply_add(Floats a, Floats b, Floats sums) { return hn::MulAdd(a, b, sums); }
};

}  // namespace

const Multiplier kFloatMultiplier{.precision = Precision::fp32,
                                  .tile_rows = kTileRows,
                                  .reads_transposed_a = true,
                                  .pack = pack_floats,
                                  .multiply = multiply_tile<FusedMultiplyAdd>,
                                  .exercise = exercise<FusedMultiplyAdd>};

std::span<const Hint> multiply_tiles(const Multiplier& multiplier, const Tile& whole) {
  Tile tile = whole;
  for (Index col = 0; col < whole.c.cols; col += kTileCols) {
    tile.b = whole.b + col;
    tile.c.cols = std::min(kTileCols, whole.c.cols - col);
    for (Index row = 0; row < whole.c.rows; row += multiplier.tile_rows) {
      tile.a = whole.a + row * (whole.a_transposed ? 1 : whole.a_stride);
      tile.c.data = whole.c.row(row) + col;
      tile.c.rows = std::min(multiplier.tile_rows, whole.c.rows - row);
      if (whole.addend != nullptr) tile.addend = whole.addend + row * whole.addend_stride + col;
      multiplier.multiply(tile);
      tile.hints = tile.hints.subspan(std::min<Index>(std::ssize(tile.hints), tile.depth / kStepsPerHint));
    }
  }
  return tile.hints;
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
