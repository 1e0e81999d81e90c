#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <span>

#include "core/index.hpp"

// The Open Compute Project's MXFP4: blocks of 32 numbers of 4 bits, each with a power of two in one byte.
namespace lockstep::store::mxfp4 {

constexpr Index kBlock = 32;

// Element `index` of whole blocks. Each byte has its first number in the low bits.
inline float value(std::span<const std::byte> codes, std::span<const std::byte> scales, Index index) {
  constexpr std::array kMagnitudes = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  const unsigned code = std::to_integer<unsigned>(codes[index / 2]) >> (4 * (index % 2));
  const float magnitude =
      std::ldexp(kMagnitudes[code & 7], std::to_integer<int>(scales[index / kBlock]) - 127);
  return (code & 8) == 0 ? magnitude : -magnitude;
}

}  // namespace lockstep::store::mxfp4
