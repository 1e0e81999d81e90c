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
HWY_INLINE const Hint* multiply_in_registers(const Tile& tile, Index row, Index panel, const Hint* hint) {
  Floats sums[Rows][Vectors];
  LOCKSTEP_UNROLL
  for (Index r = 0; r < Rows; ++r) {
    LOCKSTEP_UNROLL
    for (Index v = 0; v < Vectors; ++v) sums[r][v] = zeros();
  }

  const Index row_step = Transposed ? 1 : tile.a_stride;
  const Index depth_step = Transposed ? tile.a_stride : 1;
  const Index b_stride = tile.b_stride;
  const float* a = tile.a + row * row_step;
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
        sums[r][v] += load(tile.addend + (row + r) * tile.addend_stride + panel * kTileCols + v * kLanes);
    }
  }
  const Matrix<float> c = tile.c;
  LOCKSTEP_UNROLL
  for (Index r = 0; r < Rows; ++r) {
    LOCKSTEP_UNROLL
    for (Index v = 0; v < Vectors; ++v) store(sums[r][v], c.row(row + r) + panel * kTileCols + v * kLanes);
  }
  return hint;
}

// These rows and panels of c, which are tiles of one shape.
template <class Instruction, bool Transposed, Index Rows, Index Vectors>
const Hint* multiply_panels(const Tile& tile, Range rows, Range panels, const Hint* hint) {
  for (Index row = rows.begin; row < rows.end; row += Rows) {
    for (Index panel = panels.begin; panel < panels.end; ++panel)
      hint = multiply_in_registers<Instruction, Transposed, Rows, Vectors>(tile, row, panel, hint);
  }
  return hint;
}

constexpr Index kShapes = kTileRows * kTileVectors;

template <class Instruction, Index... Variant>
constexpr auto all_variants(std::integer_sequence<Index, Variant...> /*variants*/) {
  return std::array{&multiply_panels<Instruction, (Variant >= kShapes && !kScales<Instruction>),
                                     Variant % kShapes / kTileVectors + 1, Variant % kTileVectors + 1>...};
}

template <class Instruction>
HWY_INLINE auto variant_for(const Tile& tile, Index rows, Index cols) {
  static constexpr auto kVariants =
      all_variants<Instruction>(std::make_integer_sequence<Index, 2 * kShapes>());
  const Index shape = (std::min(rows, kTileRows) - 1) * kTileVectors + ceil_div(cols, kLanes) - 1;
  return kVariants[(tile.a_transposed ? kShapes : 0) + shape];
}

// A last panel that ends inside a vector goes through a buffer.
template <class Instruction>
HWY_NOINLINE const Hint* multiply_ragged(const Tile& tile, Range rows, Index panel, const Hint* hint) {
  HWY_ALIGN float buffer[kTileRows * kTileCols];
  const Index col = panel * kTileCols;
  Tile padded = tile;
  padded.b += panel * tile.b_panel_stride;
  padded.c = {buffer, std::min(rows.size(), kTileRows), tile.c.cols - col, kTileCols};
  padded.addend = nullptr;
  const auto multiply = variant_for<Instruction>(tile, padded.c.rows, padded.c.cols);
  for (Index row = rows.begin; row < rows.end; row += kTileRows) {
    padded.a = tile.a + row * (tile.a_transposed ? 1 : tile.a_stride);
    hint = multiply(padded, {0, padded.c.rows}, {0, 1}, hint);
    for (Index r = 0; r < padded.c.rows; ++r) {
      for_each_vector(padded.c.cols, [&](auto at) HWY_ATTR {
        Floats sum = at.load(padded.c.row(r));
        if (tile.addend != nullptr) sum += at.load(tile.addend + (row + r) * tile.addend_stride + col);
        at.store(sum, &tile.c(row + r, col));
      });
    }
  }
  return hint;
}

// It never copies the Tile: a wide load of fields that were just stored would wait for the pipeline to drain.
template <class Instruction>
std::span<const Hint> multiply_tile(const Tile& tile) {
  const Index panels = tile.c.cols / kTileCols;
  const Index rest = tile.c.cols % kTileCols;
  const Hint* hint = tile.hints.data();
  const auto multiply_rows = [&](Range rows) HWY_ATTR __attribute__((always_inline)) {
    if (rows.empty()) return;
    if (panels > 0)
      hint = variant_for<Instruction>(tile, rows.size(), kTileCols)(tile, rows, {0, panels}, hint);
    if (rest % kLanes != 0) {
      hint = multiply_ragged<Instruction>(tile, rows, panels, hint);
    } else if (rest > 0) {
      hint = variant_for<Instruction>(tile, rows.size(), rest)(tile, rows, {panels, panels + 1}, hint);
    }
  };
  const Index whole_rows = tile.c.rows / kTileRows * kTileRows;
  multiply_rows({0, whole_rows});
  multiply_rows({whole_rows, tile.c.rows});
  return tile.hints.subspan(hint - tile.hints.data());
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
// the very chain that the tile's loop would.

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

// Calls use(slice, k, square) for each square of b, where square[i] holds word k + i of all its rows. The
// slices take turns.
//
// The squares' loads stride over the rows, which hardware prefetchers follow badly. So it asks for the next
// kLanes rows in the order of their addresses, as a few streams; one stream, or one a row, measured slower.
template <class Word, Index Slices, class Use>
HWY_INLINE void for_each_square(const Stream& stream, const Use& use) {
  constexpr Index kStreams = 4;
  constexpr Index kStreamWords = kLanes * kLanes / kStreams;  // for each square
  constexpr Index kLineWords = 64 / sizeof(Word);
  const Range depth = stream.depth;
  const Index stride = stream.b_stride_bytes / Index{sizeof(Word)};
  const auto* const b = reinterpret_cast<const Word*>(stream.b);
  const Word* ahead = b + kLanes * stride + depth.begin / kLanes * kStreamWords;
  for (Index first = 0; first < depth.size(); first += kLanes) {
    LOCKSTEP_UNROLL
    for (Index slice = 0; slice < Slices; ++slice) {
      const Index k = first + slice * depth.size();
      Floats square[kLanes];
      const Word* row = b + depth.begin + k;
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
      ahead += kStreamWords;
      transpose_square(square);
      use(slice, k, square);
    }
  }
}

// One row has no time for a sum that goes through memory. A slice is a chain of dependent multiply-adds, so
// two are faster than one.
template <class Instruction, class Word, Index Slices>
HWY_INLINE void stream_one_row(const Stream& stream) {
  Floats sums[Slices];
  for (Floats& sum : sums) sum = zeros();
  for_each_square<Word, Slices>(
      stream, [&](Index slice, Index k, const auto& square) HWY_ATTR __attribute__((always_inline)) {
        multiply_square<Instruction, 1>(stream.a + k, 0, square, sums + slice);
      });
  for (const Floats& sum : sums) store(sum + load(stream.c.data), stream.c.data);
}

// A `Word` is what b stores for each of the instruction's words.
template <class Instruction, class Word>
void stream_words(const Stream& stream) {
  const float* const a = stream.a;
  const Index a_stride = stream.a_stride;
  const Matrix<float> c = stream.c;
  if (stream.has_twin) return stream_one_row<Instruction, Word, 2>(stream);
  if (c.rows == 1) return stream_one_row<Instruction, Word, 1>(stream);
  constexpr Index kAtOnce = 4;
  Floats sums[kMostStreamedRows];
  for (Index r = 0; r < c.rows; ++r) sums[r] = zeros();
  for_each_square<Word, 1>(
      stream, [&](Index /*slice*/, Index k, const auto& square) HWY_ATTR __attribute__((always_inline)) {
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
