#pragma once

#include <cstddef>
#include <span>

#include "core/view.hpp"

// The inner loop of all matrix products, attention's included, and the ways in which processors run it.
//
// It reads its factors as words of 32 bits, typed as floats. A word holds one fp32 number or, for
// instructions that multiply in bf16, two numbers that are neighbours along the depth, or else two integers.
namespace lockstep::host {

// In a burst, prefetches would fill the miss queues and stall the multiply-adds behind them.
constexpr Index kStepsPerHint = 8;

using Hint = const std::byte*;

// c = a b + addend. Each element is one chain of operations in the order of the depth, so it is the same
// however c is cut into tiles.
struct Tile {
  // [rows, depth], or [depth, rows]
  const float* a;
  Index a_stride;
  bool a_transposed;
  // [depth, columns], readable up to a whole vector
  const float* b;
  Index b_stride;
  Index depth;  // in words
  Matrix<float> c;
  // May be null, c itself, or a bias with stride 0.
  const float* addend;
  Index addend_stride;
  // Runs of memory, each as long as a whole tile's row, that will be needed soon. The loop fetches one in
  // each kStepsPerHint steps.
  std::span<const Hint> hints;
  // From the columns of b that one tile reads to those of the next.
  Index b_panel_stride;
};

// From here on, packing b costs less than it saves.
constexpr Index kMostStreamedRows = 64;

// c += a b^T, for few rows of a and one vector's worth of rows of b, which come straight from memory. Each
// element is the same chain as in a Tile.
struct Stream {
  const float* a;  // [rows, the words of `depth`]
  Index a_stride;
  const std::byte* b;  // [columns, all the depth], as it is stored
  Index b_stride_bytes;
  Precision b_precision;
  Range depth;  // in words, and whole vectors of them
  Matrix<float> c;
  bool has_twin = false;  // c has one row, and a second slice as deep follows `depth`
};

// The way in which a product's sum runs through a stored factor.
enum class Depth { across, down };

// Where packed words go: rows `stride` apart, cut into panels of a tile's width that are `panel_stride`
// apart. Rows are filled with zeros up to a whole vector.
struct Panels {
  float* data;
  Index stride;
  Index panel_stride;
};

// One kind of multiply-add instruction.
struct Multiplier {
  Precision precision;  // of the numbers in a word
  Index tile_rows;
  bool reads_transposed_a;
  // Converts a factor of any precision to words, and transposes those if asked.
  void (*pack)(ConstTensor from, Depth depth, bool transpose, Panels to);
  // Returns the hints that it had no time for. Between two calls the processor mispredicts a few branches, so
  // c should be several times what the registers hold.
  std::span<const Hint> (*multiply)(const Tile& tile);
  // Null if vector instructions cannot give this one's bits.
  void (*stream)(const Stream& stream);
  // Runs independent instructions for less than a millisecond, and returns their FLOPs.
  double (*exercise)();
  // For integers, of which `precision` gives only the size: so many numbers along the depth share a scale,
  // which follows them in a word of its own. The last run is filled up to a multiple of kRunGrain.
  Index run = 0;
  static constexpr Index kRunGrain = 32;

  constexpr Index per_word() const { return Index{sizeof(float)} / bytes_per_element(precision); }
  constexpr Index words(Index depth) const {
    return run == 0 ? ceil_div(depth, per_word()) : round_up(depth, kRunGrain) / 2 + ceil_div(depth, run);
  }
};

}  // namespace lockstep::host
