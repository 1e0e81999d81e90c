#pragma once

#include <algorithm>
#include <array>

#include "host/simd/pack_loops.hpp"
#include "host/simd/tile.hpp"

// A Multiplier's loops. `Instruction::multiply_add(a, b, sums)` is their step, on vectors of words.
HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

// Whether the words after the depth scale the sums. Such an instruction reads no transposed a.
template <class Instruction>
constexpr bool kScales = requires {
  &Instruction::scaled;
};

// The words of a are broadcast one by one, so it needs no packing. Returns the first hint that is left.
template <class Instruction, bool Transposed, Index Rows, Index Vectors>
HWY_INLINE const Hint* multiply_in_registers(const Tile& tile, Index panel, const Hint* hint) {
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
  const float* b = tile.b + panel * tile.b_panel_stride;
  const auto step = [&]() HWY_ATTR __attribute__((always_inline)) {
    Floats b_row[Vectors];
    LOCKSTEP_UNROLL
    for (Index v = 0; v < Vectors; ++v) b_row[v] = load(b + v * kLanes);
    LOCKSTEP_UNROLL
    for (Index r = 0; r < Rows; ++r) {
      const Floats a_value = load_splat(kFloats, a[r * row_step]);
      LOCKSTEP_UNROLL
      for (Index v = 0; v < Vectors; ++v)
        sums[r][v] = Instruction::multiply_add(a_value, b_row[v], sums[r][v]);
    }
    if (Transposed && !kPacksTransposedA) prefetch_to_l1(a + kStepsPerHint * depth_step + Rows - 1);
    a += depth_step;
    b += b_stride;
  };
  const Hint* const last_hint = tile.hints.data() + tile.hints.size();
  for (Index round = tile.depth / kStepsPerHint; round > 0; --round) {
    if (hint != last_hint) {
      LOCKSTEP_UNROLL
      for (Index line = 0; line < kTileCols; line += kLineFloats)
        prefetch_to_l2(*hint + line * sizeof(float));
      ++hint;
    }
    // Unrolled in full, g++ shuffles the sums between registers and spills some.
#pragma GCC unroll 2
    for (Index k = 0; k < kStepsPerHint; ++k) step();
  }
#pragma GCC unroll 1
  for (Index k = tile.depth % kStepsPerHint; k > 0; --k) step();

  if constexpr (kScales<Instruction>) {
    LOCKSTEP_UNROLL
    for (Index r = 0; r < Rows; ++r) {
      LOCKSTEP_UNROLL
      for (Index v = 0; v < Vectors; ++v)
        sums[r][v] = Instruction::scaled(sums[r][v], splat(a[r * row_step]), load(b + v * kLanes));
    }
  }
  if (tile.addend != nullptr) {
    LOCKSTEP_UNROLL
    for (Index r = 0; r < Rows; ++r) {
      LOCKSTEP_UNROLL
      for (Index v = 0; v < Vectors; ++v)
        sums[r][v] += load(tile.addend + r * tile.addend_stride + panel * kTileCols + v * kLanes);
    }
  }
  const Matrix<float> c = tile.c;
  LOCKSTEP_UNROLL
  for (Index r = 0; r < Rows; ++r) {
    LOCKSTEP_UNROLL
    for (Index v = 0; v < Vectors; ++v) store(sums[r][v], c.row(r) + panel * kTileCols + v * kLanes);
  }
  return hint;
}

// Only tiles of the full width come several at a time.
template <class Instruction, bool Transposed, Index Rows, Index Vectors>
void multiply_panels(const Tile& tile) {
  const Hint* hint = tile.hints.data();
  const Index panels = Vectors == kTileVectors ? ceil_div(tile.c.cols, kTileCols) : 1;
  for (Index panel = 0; panel < panels; ++panel)
    hint = multiply_in_registers<Instruction, Transposed, Rows, Vectors>(tile, panel, hint);
}

constexpr Index kShapes = kTileRows * kTileVectors;

template <class Instruction, Index... Variant>
constexpr auto all_variants(std::integer_sequence<Index, Variant...> /*variants*/) {
  return std::array{&multiply_panels<Instruction, (Variant >= kShapes && !kScales<Instruction>),
                                     Variant % kShapes / kTileVectors + 1, Variant % kTileVectors + 1>...};
}

template <class Instruction>
HWY_INLINE void multiply_whole_vectors(const Tile& tile) {
  static constexpr auto kVariants =
      all_variants<Instruction>(std::make_integer_sequence<Index, 2 * kShapes>());
  const Index shape =
      (tile.c.rows - 1) * kTileVectors + std::min(ceil_div(tile.c.cols, kLanes), kTileVectors) - 1;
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
void multiply_tile(const Tile& row) {
  const Index panels = row.c.cols / kTileCols;
  const Index whole = panels * kTileCols;
  if (whole == row.c.cols) return multiply_whole_vectors<Instruction>(row);
  Tile tile = row;
  tile.c.cols = whole;
  if (whole > 0) multiply_whole_vectors<Instruction>(tile);

  tile.b += panels * row.b_panel_stride;
  tile.c = row.c.slice_cols({whole, row.c.cols});
  if (row.addend != nullptr) tile.addend += whole;
  tile.hints = hints_after(row, panels);
  if (tile.c.cols % kLanes == 0) {
    multiply_whole_vectors<Instruction>(tile);
  } else {
    multiply_ragged<Instruction>(tile);
  }
}

template <class Instruction>
double exercise() {
  // More chains than any processor has multiply-adds in flight, and few enough for its registers.
  constexpr Index kChains = kRegisters * 3 / 4;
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

// Multiplier::stream. It turns a square of b over in registers, so that a lane holds one row of b and runs
// the very chain that the tile's loop would. That takes about two cycles for each cache line, which memory
// hides: plain dot products are no faster, except in fp16.

// sums[r] += row r of a times the square, one word after the other.
template <class Instruction, Index Rows>
HWY_INLINE void multiply_square(const float* a, Index a_stride, const Floats (&square)[kLanes],
                                Floats* sums) {
  Floats held[Rows];
  LOCKSTEP_UNROLL
  for (Index r = 0; r < Rows; ++r) held[r] = sums[r];
  LOCKSTEP_UNROLL
  for (Index k = 0; k < kLanes; ++k) {
    LOCKSTEP_UNROLL
    for (Index r = 0; r < Rows; ++r) {
      held[r] = Instruction::multiply_add(load_splat(kFloats, a[r * a_stride + k]), square[k], held[r]);
    }
  }
  LOCKSTEP_UNROLL
  for (Index r = 0; r < Rows; ++r) sums[r] = held[r];
}

// Calls use(k, square) for each square of b, where square[i] holds word k + i of all its rows.
//
// The squares' loads stride over the rows, which hardware prefetchers follow badly. So it asks for the next
// kLanes rows in the order of their addresses, as a few streams; one stream, or one a row, measured slower.
template <class Word, class Use>
HWY_INLINE void for_each_square(const Stream& stream, const Use& use) {
  constexpr Index kStreams = 4;
  constexpr Index kStreamWords = kLanes * kLanes / kStreams;  // for each square
  constexpr Index kLineWords = 64 / sizeof(Word);
  const Range depth = stream.depth;
  const Index stride = stream.b_stride_bytes / Index{sizeof(Word)};
  const auto* const b = reinterpret_cast<const Word*>(stream.b);
  const Word* ahead = b + kLanes * stride + depth.begin / kLanes * kStreamWords;
  for (Index k = depth.begin; k < depth.end; k += kLanes, ahead += kStreamWords) {
    Floats square[kLanes];
    const Word* row = b + k;
    LOCKSTEP_UNROLL
    for (Index r = 0; r < kLanes; ++r, row += stride) {
      // Or else the compiler keeps a pointer for each row, in more registers than there are.
      asm("" : "+r"(row));
      square[r] = load(row);
    }
    LOCKSTEP_UNROLL
    for (Index word = 0; word < kStreamWords; word += kLineWords) {
      LOCKSTEP_UNROLL
      for (Index r = 0; r < kLanes; r += kLanes / kStreams) prefetch_to_l1(ahead + r * stride + word);
    }
    transpose_square(square);
    use(k - depth.begin, square);
  }
}

// A `Word` is what b stores for each of the instruction's words.
template <class Instruction, class Word>
void stream_words(const Stream& stream) {
  const float* const a = stream.a;
  const Index a_stride = stream.a_stride;
  const Matrix<float> c = stream.c;
  if (c.rows == 1) {
    // One chain has no time for a sum that goes through memory.
    Floats sum = zeros();
    for_each_square<Word>(
        stream, [&](Index k, const auto& square) HWY_ATTR
        __attribute__((always_inline)) { multiply_square<Instruction, 1>(a + k, a_stride, square, &sum); });
    return store(sum + load(c.data), c.data);
  }
  constexpr Index kAtOnce = 4;
  Floats sums[kMostStreamedRows];
  for (Index r = 0; r < c.rows; ++r) sums[r] = zeros();
  for_each_square<Word>(
      stream, [&](Index k, const auto& square) HWY_ATTR __attribute__((always_inline)) {
        Index r = 0;
        for (; r + kAtOnce <= c.rows; r += kAtOnce) {
          multiply_square<Instruction, kAtOnce>(a + r * a_stride + k, a_stride, square, sums + r);
        }
        for (; r < c.rows; ++r)
          multiply_square<Instruction, 1>(a + r * a_stride + k, a_stride, square, sums + r);
      });
  for (Index r = 0; r < c.rows; ++r) store(sums[r] + load(c.row(r)), c.row(r));
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
