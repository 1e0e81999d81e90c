#include "host/simd/tile.hpp"

#include <algorithm>
#include <array>
#include <utility>

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

template <bool Transposed, Index Rows, Index Vectors>
void multiply(const Tile& tile) {
  Floats sums[Rows][Vectors];
  LOCKSTEP_UNROLL
  for (Index r = 0; r < Rows; ++r) {
    LOCKSTEP_UNROLL
    for (Index v = 0; v < Vectors; ++v) sums[r][v] = zeros();
  }

  const Index row_step = Transposed ? 1 : tile.a_stride;
  const Index depth_step = Transposed ? tile.a_stride : 1;
  const Index b_stride = tile.b_stride;
  const float* a = tile.a;
  const float* b = tile.b;
  const auto step = [&]() HWY_ATTR __attribute__((always_inline)) {
    Floats b_row[Vectors];
    LOCKSTEP_UNROLL
    for (Index v = 0; v < Vectors; ++v) b_row[v] = load(b + v * kLanes);
    LOCKSTEP_UNROLL
    for (Index r = 0; r < Rows; ++r) {
      const Floats a_value = splat(a[r * row_step]);
      LOCKSTEP_UNROLL
      for (Index v = 0; v < Vectors; ++v) sums[r][v] = hn::MulAdd(a_value, b_row[v], sums[r][v]);
    }
    if (Transposed && !kPacksTransposedA) prefetch_to_l1(a + kStepsPerHint * depth_step + Rows - 1);
    a += depth_step;
    b += b_stride;
  };
  const float* const* hint = tile.hints.data();
  const float* const* const last_hint = hint + tile.hints.size();
  for (Index round = tile.depth / kStepsPerHint; round > 0; --round) {
    if (hint != last_hint) {
      LOCKSTEP_UNROLL
      for (Index line = 0; line < kTileCols; line += kLineFloats) prefetch_to_l2(*hint + line);
      ++hint;
    }
    LOCKSTEP_UNROLL
    for (Index k = 0; k < kStepsPerHint; ++k) step();
  }
  for (Index k = tile.depth % kStepsPerHint; k > 0; --k) step();

  if (tile.addend != nullptr) {
    LOCKSTEP_UNROLL
    for (Index r = 0; r < Rows; ++r) {
      LOCKSTEP_UNROLL
      for (Index v = 0; v < Vectors; ++v)
        sums[r][v] += load(tile.addend + r * tile.addend_stride + v * kLanes);
    }
  }
  const Matrix<float> c = tile.c;
  LOCKSTEP_UNROLL
  for (Index r = 0; r < Rows; ++r) {
    LOCKSTEP_UNROLL
    for (Index v = 0; v < Vectors; ++v) store(sums[r][v], c.row(r) + v * kLanes);
  }
}

constexpr Index kShapes = kTileRows * kTileVectors;

template <Index... Variant>
constexpr auto all_variants(std::integer_sequence<Index, Variant...> /*variants*/) {
  return std::array{
      &multiply<(Variant >= kShapes), Variant % kShapes / kTileVectors + 1, Variant % kTileVectors + 1>...};
}

HWY_INLINE void multiply_whole_vectors(const Tile& tile) {
  static constexpr auto kVariants = all_variants(std::make_integer_sequence<Index, 2 * kShapes>());
  const Index shape = (tile.c.rows - 1) * kTileVectors + ceil_div(tile.c.cols, kLanes) - 1;
  kVariants[(tile.a_transposed ? kShapes : 0) + shape](tile);
}

// A tile that ends inside a vector goes through a buffer.
HWY_NOINLINE void multiply_ragged(const Tile& tile) {
  HWY_ALIGN float buffer[kTileRows * kTileCols];
  Tile padded = tile;
  padded.c = {buffer, tile.c.rows, tile.c.cols, kTileCols};
  padded.addend = nullptr;
  multiply_whole_vectors(padded);
  for (Index r = 0; r < tile.c.rows; ++r) {
    for_each_vector(tile.c.cols, [&](auto at) HWY_ATTR {
      Floats sum = at.load(padded.c.row(r));
      if (tile.addend != nullptr) sum += at.load(tile.addend + r * tile.addend_stride);
      at.store(sum, tile.c.row(r));
    });
  }
}

}  // namespace

void multiply_tile(const Tile& tile) {
  if (tile.c.cols % kLanes == 0) {
    multiply_whole_vectors(tile);
  } else {
    multiply_ragged(tile);
  }
}

std::span<const float* const> multiply_tiles(const Tile& whole) {
  Tile tile = whole;
  for (Index col = 0; col < whole.c.cols; col += kTileCols) {
    tile.b = whole.b + col;
    tile.c.cols = std::min(kTileCols, whole.c.cols - col);
    for (Index row = 0; row < whole.c.rows; row += kTileRows) {
      tile.a = whole.a + row * (whole.a_transposed ? 1 : whole.a_stride);
      tile.c.data = whole.c.row(row) + col;
      tile.c.rows = std::min(kTileRows, whole.c.rows - row);
      if (whole.addend != nullptr) tile.addend = whole.addend + row * whole.addend_stride + col;
      multiply_tile(tile);
      tile.hints = tile.hints.subspan(std::min<Index>(std::ssize(tile.hints), tile.depth / kStepsPerHint));
    }
  }
  return tile.hints;
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
