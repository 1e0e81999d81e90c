#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/view.hpp"

// GGUF's Q8_0 and Q4_0. A row is cut into blocks of 32 numbers, each a Float16 scale and an integer code for
// each number. Q8_0's codes are signed bytes. Q4_0's byte i has codes i and 16 + i, each plus 8, in its lower
// and its upper half.
namespace lockstep {

constexpr Index kQuantisedBlock = 32;

LOCKSTEP_KERNEL_FUNCTION constexpr Index code_bytes(Precision type) {
  return type == Precision::q8_0 ? kQuantisedBlock : kQuantisedBlock / 2;
}

// Of so many numbers in a file. Quantised ones are whole blocks.
constexpr Index bytes_of(Precision precision, Index elements) {
  if (!is_quantised(precision)) return elements * bytes_per_element(precision);
  return elements / kQuantisedBlock * (Index{sizeof(Float16)} + code_bytes(precision));
}

// In memory, a matrix is panels of 32 rows, the last filled with zeros, and a panel is a row of tiles. A tile
// has one block of each row: first the scales, then the first four bytes of codes of each, then the next
// four, and so on. A vector's lanes thus hold different rows, and no sum runs across lanes.
constexpr Index kPanelRows = 32;
constexpr Index kTileWord = 4;
constexpr Index kTileScaleBytes = kPanelRows * sizeof(Float16);

LOCKSTEP_KERNEL_FUNCTION constexpr Index tile_bytes(Precision type) {
  return kTileScaleBytes + kPanelRows * code_bytes(type);
}

// Of a dense Tensor of any precision.
constexpr Index matrix_bytes(Precision precision, Index rows, Index cols) {
  return bytes_of(precision, (is_quantised(precision) ? round_up(rows, kPanelRows) : rows) * cols);
}

// Block `number` of one row of a quantised Tensor.
class QuantisedBlock {
 public:
  LOCKSTEP_KERNEL_FUNCTION QuantisedBlock(const ConstTensor& matrix, Index row, Index number)
      : type_(matrix.precision), row_((matrix.first_row + row) % kPanelRows) {
    const Index panel = (matrix.first_row + row) / kPanelRows;
    tile_ = matrix.data + (panel * (matrix.cols / kQuantisedBlock) + number) * tile_bytes(type_);
  }

  LOCKSTEP_KERNEL_FUNCTION float scale() const { return reinterpret_cast<const Float16*>(tile_)[row_]; }
  // Writes its 32 codes, or the numbers that they stand for.
  LOCKSTEP_KERNEL_FUNCTION void read(std::int8_t* codes) const {
    const auto* const words = reinterpret_cast<const std::uint32_t*>(tile_ + kTileScaleBytes) + row_;
    constexpr int kWords = kQuantisedBlock / kTileWord;
    std::uint32_t all[kWords];
    for (int i = 0; i < kWords; ++i) {
      // Adding 0x78 and flipping the top bit takes 8 from each byte, with no borrow from its neighbour.
      all[i] = type_ == Precision::q8_0
                   ? words[i * kPanelRows]
                   : ((words[i % 4 * kPanelRows] >> (i / 4 * 4) & 0x0f0f0f0f) + 0x78787878) ^ 0x80808080;
    }
    std::memcpy(codes, all, sizeof(all));
  }
  LOCKSTEP_KERNEL_FUNCTION void widen(float* values) const {
    std::int8_t codes[kQuantisedBlock];
    read(codes);
    const float factor = scale();
    for (int i = 0; i < kQuantisedBlock; ++i) values[i] = factor * static_cast<float>(codes[i]);
  }

 private:
  Precision type_;
  Index row_;
  const std::byte* tile_;
};

// A product rounds each block of its other factor to signed bytes: x * inverse, to nearest even.
struct ActivationScale {
  // Adding this rounds a float, and leaves the integer in its lowest bits.
  static constexpr float kRounder = 0x1.8p23F;

  float scale;
  float inverse;

  LOCKSTEP_KERNEL_FUNCTION explicit ActivationScale(float largest)
      : scale(largest * (1.0F / 127)), inverse(127 / (largest > 1e-30F ? largest : 1e-30F)) {}
};

}  // namespace lockstep
