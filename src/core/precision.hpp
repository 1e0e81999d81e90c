#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "core/index.hpp"

namespace lockstep {

// The two 16-bit storage types. They have no arithmetic: they are read as floats, and made from one by
// rounding to nearest even, with the bits that a processor's own conversions give.

template <class To, class From>
LOCKSTEP_KERNEL_FUNCTION To reinterpret_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

// value / 2^places, rounded to nearest even.
LOCKSTEP_KERNEL_FUNCTION constexpr std::uint32_t shift_and_round(std::uint32_t value, int places) {
  return (value + (1U << (places - 1)) - 1 + ((value >> places) & 1)) >> places;
}

// The upper half of a float.
struct Bfloat16 {
  std::uint16_t bits;

  Bfloat16() = default;
  LOCKSTEP_KERNEL_FUNCTION explicit Bfloat16(float value) {
    const auto wide = reinterpret_bits<std::uint32_t>(value);
    const bool is_nan = (wide & 0x7fffffff) > 0x7f800000;
    bits = static_cast<std::uint16_t>(is_nan ? (wide >> 16) | 0x40 : shift_and_round(wide, 16));
  }
  LOCKSTEP_KERNEL_FUNCTION operator float() const {
    return reinterpret_bits<float>(std::uint32_t{bits} << 16);
  }
};

// IEEE 754 binary16. Its denormals are kept even where a float's are flushed: small gradients live there.
struct Float16 {
  std::uint16_t bits;

  Float16() = default;
  LOCKSTEP_KERNEL_FUNCTION explicit Float16(float value) {
    const auto wide = reinterpret_bits<std::uint32_t>(value);
    bits = static_cast<std::uint16_t>(((wide >> 16) & 0x8000) | narrow(wide & 0x7fffffff));
  }
  LOCKSTEP_KERNEL_FUNCTION operator float() const {
    return reinterpret_bits<float>(((bits & 0x8000U) << 16) | widen(bits & 0x7fffU));
  }

 private:
  static constexpr std::uint32_t kBiasDifference = (127U - 15) << 23;

  LOCKSTEP_KERNEL_FUNCTION static std::uint32_t narrow(std::uint32_t magnitude) {
    if (magnitude > 0x7f800000) return 0x7e00 | ((magnitude >> 13) & 0x3ff);  // NaN
    if (magnitude >= 0x47800000) return 0x7c00;                               // from 2^16
    if (magnitude >= 0x38800000) return shift_and_round(magnitude - kBiasDifference, 13);
    // Floats near 1/2 are as far apart as denormals, so this addition does the rounding.
    return reinterpret_bits<std::uint32_t>(reinterpret_bits<float>(magnitude) + 0.5F) - 0x3f000000;
  }

  LOCKSTEP_KERNEL_FUNCTION static std::uint32_t widen(std::uint32_t magnitude) {
    if (magnitude >= 0x7c00) return 0x7f800000 | (magnitude << 13);
    if (magnitude >= 0x400) return (magnitude << 13) + kBiasDifference;
    return reinterpret_bits<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  }
};

// The type in which working weights, activations and gradient messages are stored. Arithmetic, gradient sums
// and the optimizer's state are fp32 whatever it is. The last two are only for matrices of weights that do
// not change: see core/quantisation.hpp.
enum class Precision { fp32, bf16, fp16, q8_0, q4_0 };

constexpr std::array<std::string_view, 3> kPrecisionNames = {"fp32", "bf16", "fp16"};
constexpr std::array<std::string_view, 2> kQuantisedNames = {"q8_0", "q4_0"};

LOCKSTEP_KERNEL_FUNCTION constexpr bool is_quantised(Precision precision) {
  return precision >= Precision::q8_0;
}

constexpr std::string_view name_of(Precision precision) {
  const auto number = static_cast<std::size_t>(precision);
  return is_quantised(precision) ? kQuantisedNames[number - kPrecisionNames.size()] : kPrecisionNames[number];
}

// Calls `function` with a zero of the storage type: the one place where a run-time precision becomes a type.
template <class Function>
constexpr decltype(auto) with_storage_type(Precision precision, Function&& function) {
  if (precision == Precision::bf16) return function(Bfloat16{});
  if (precision == Precision::fp16) return function(Float16{});
  return function(float{});
}

// Sharding, offload and messages take a quantised matrix as a row of bytes.
constexpr Index bytes_per_element(Precision precision) {
  if (is_quantised(precision)) return 1;
  return precision == Precision::fp32 ? 4 : 2;
}

}  // namespace lockstep
