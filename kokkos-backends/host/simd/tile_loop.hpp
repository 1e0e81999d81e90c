#pragma once

#include <array>
#include <utility>

#include "host/simd/tile.hpp"

// The tile's loop. `Instruction::multiply_add(a, b, sums)` is its step, on vectors of words.
HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

// The words of a are broadcast one by one, so it needs no packing.
template <class Instruction, bool Transposed, Index Rows, Index Vectors>
void multiply_in_registers(const Tile& tile) {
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
      for (Index v = 0; v < Vectors; ++v)
        sums[r][v] = Instruction::multiply_add(a_value, b_row[v], sums[r][v]);
    }
    if (Transposed && !kPacksTransposedA) prefetch_to_l1(a + kStepsPerHint * depth_step + Rows - 1);
    a += depth_step;
    b += b_stride;
  };
  const Hint* hint = tile.hints.data();
  const Hint* const last_hint = hint + tile.hints.size();
  for (Index round = tile.depth / kStepsPerHint; round > 0; --round) {
    if (hint != last_hint) {
      LOCKSTEP_UNROLL
      for (Index line = 0; line < kTileCols; line += kLineFloats)
        prefetch_to_l2(*hint + line * sizeof(float));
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

template <class Instruction, Index... Variant>
constexpr auto all_variants(std::integer_sequence<Index, Variant...> /*variants*/) {
  return std::array{
      &multiply_in_registers<Instruction, (Variant >= kShapes), Variant % kShapes / kTileVectors + 1,
                             Variant % kTileVectors + 1>...};
}

template <class Instruction>
HWY_INLINE void multiply_whole_vectors(const Tile& tile) {
  static constexpr auto kVariants =
      all_variants<Instruction>(std::make_integer_sequence<Index, 2 * kShapes>());
  const Index shape = (tile.c.rows - 1) * kTileVectors + ceil_div(tile.c.cols, kLanes) - 1;
  kVariants[(tile.a_transposed ? kShapes : 0) + shape](tile);
}

// A tile that ends inside a vector goes through a buffer.
template <class Instruction>
HWY_NOINLINE void multiply_ragged(const Tile& tile) {
  HWY_ALIGN float buffer[kTileRows * kTileCols];
  Tile padded = tile;
  padded.c = {buffer, tile.c.rows, tile.c.cols, kTileCols};
  padded.addend = nullptr;
  multiply_whole_vectors<Instruction>(padded);
  for (Index r = 0; r < tile.c.rows; ++r) {
    for_each_vector(tile.c.cols, [&](auto at) HWY_ATTR {
      Floats sum = at.load(padded.c.row(r));
      if (tile.addend != nullptr) sum += at.load(tile.addend + r * tile.addend_stride);
      at.store(sum, tile.c.row(r));
    });
  }
}

template <class Instruction>
void multiply_tile(const Tile& tile) {
  if (tile.c.cols % kLanes == 0) {
    multiply_whole_vectors<Instruction>(tile);
  } else {
    multiply_ragged<Instruction>(tile);
  }
}

template <class Instruction>
double exercise() {
  // More chains than any processor has multiply-adds in flight, and few enough for 16 registers.
  constexpr Index kChains = kLanes == 16 ? 24 : 12;
  constexpr Index kRepeats = 50'000;
  volatile float opaque = 0.75F;
  const Floats factor = splat(opaque);
  Floats chains[kChains];
  for (Floats& chain : chains) chain = splat(opaque);
  for (Index repeat = 0; repeat < kRepeats; ++repeat) {
    LOCKSTEP_UNROLL
    for (Floats& chain : chains) chain = Instruction::multiply_add(factor, factor, chain);
  }
  for (const Floats& chain : chains) opaque = sum_of(chain);
  return 2.0 * Instruction::kProducts * kLanes * kChains * kRepeats;
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
