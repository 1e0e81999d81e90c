#include "core/quantise.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

namespace lockstep {
namespace {

using Block = std::span<const float, kQuantisedBlock>;
using Codes = std::array<std::uint8_t, kQuantisedBlock>;

// Compared as integers, which vectorises and puts a NaN above all else.
float largest_magnitude(Block block) {
  std::int32_t largest = 0;
  for (const float value : block)
    largest = std::max(largest, reinterpret_bits<std::int32_t>(std::abs(value)));
  return reinterpret_bits<float>(largest);
}

float inverse_of(float scale) { return std::isnormal(scale) ? 1 / scale : 0; }

// These two return the scale.
float to_q8_0(Block block, float largest, Codes& codes) {
  const float scale = largest / 127;
  const float inverse = inverse_of(scale);
  for (Index i = 0; i < kQuantisedBlock; ++i) {
    // As std::round, which would be a call for each number.
    const float scaled = block[i] * inverse;
    codes[i] = static_cast<std::uint8_t>(static_cast<int>(scaled + std::copysign(0x1.fffffep-2F, scaled)));
  }
  return scale;
}

float to_q4_0(Block block, float largest, Codes& codes) {
  const float scale = *std::ranges::find(block, largest, [](float value) { return std::abs(value); }) / -8;
  const float inverse = inverse_of(scale);
  for (Index i = 0; i < kQuantisedBlock; ++i)
    codes[i] = static_cast<std::uint8_t>(std::min(15, static_cast<int>(block[i] * inverse + 8.5F)));
  for (Index i = 0; i < kQuantisedBlock / 2; ++i) codes[i] |= codes[kQuantisedBlock / 2 + i] << 4;
  return scale;
}

Float16 quantise_block(Precision type, Block block, Codes& codes) {
  const float largest = largest_magnitude(block);
  if (!std::isfinite(largest)) return Float16(std::numeric_limits<float>::quiet_NaN());
  return Float16((type == Precision::q8_0 ? to_q8_0 : to_q4_0)(block, largest, codes));
}

// rows: [kPanelRows, cols]
void quantise_panel(Precision type, std::span<const float> rows, std::byte* panel) {
  const Index cols = std::ssize(rows) / kPanelRows;
  for (Index first = 0; first < std::ssize(rows); first += kQuantisedBlock) {
    const Index row = first / cols;
    std::byte* const tile = panel + first % cols / kQuantisedBlock * tile_bytes(type);
    Codes codes{};
    const Float16 scale = quantise_block(type, rows.subspan(first).first<kQuantisedBlock>(), codes);
    std::memcpy(tile + row * sizeof(scale), &scale, sizeof(scale));
    for (Index at = 0; at < code_bytes(type); at += kTileWord)
      std::memcpy(tile + kTileScaleBytes + at * kPanelRows + row * kTileWord, &codes[at], kTileWord);
  }
}

}  // namespace

void quantise(Precision type, std::span<const float> values, std::byte* blocks) {
  for (; !values.empty(); values = values.subspan(kQuantisedBlock)) {
    Codes codes{};
    const Float16 scale = quantise_block(type, values.first<kQuantisedBlock>(), codes);
    std::memcpy(blocks, &scale, sizeof(scale));
    std::memcpy(blocks + sizeof(scale), codes.data(), code_bytes(type));
    blocks += bytes_of(type, kQuantisedBlock);
  }
}

void quantise_matrix(Precision type, Index rows, Index cols, const ReadRows& read, Range part,
                     std::byte* to) {
  const Index panel_bytes = matrix_bytes(type, kPanelRows, cols);
  // A file may hold the matrix by columns, and then wants long reads.
  constexpr Index kBandPanels = 8;
  std::vector<float> values;
  std::vector<std::byte> panel(panel_bytes);
  for (Index first = part.begin; first < part.end;) {
    const Index top = first / panel_bytes * kPanelRows;
    const Index panels = std::min(kBandPanels, ceil_div(part.end, panel_bytes) - first / panel_bytes);
    values.assign(panels * kPanelRows * cols, 0.0F);
    read({top, std::min(top + panels * kPanelRows, rows)}, values.data());
    for (Index number = 0; number < panels; ++number) {
      quantise_panel(type, std::span(values).subspan(number * kPanelRows * cols, kPanelRows * cols),
                     panel.data());
      const Index count = std::min(panel_bytes - first % panel_bytes, part.end - first);
      to = std::copy_n(panel.data() + first % panel_bytes, count, to);
      first += count;
    }
  }
}

}  // namespace lockstep
