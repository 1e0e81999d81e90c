#pragma once

#include <array>
#include <string_view>

#include "core/float16.hpp"
#include "core/index.hpp"

namespace lockstep {

// The type in which working weights, activations and gradient messages are stored. Arithmetic, gradient sums
// and the optimizer's state are fp32 whatever it is.
enum class Precision { fp32, bf16, fp16 };

constexpr std::array<std::string_view, 3> kPrecisionNames = {"fp32", "bf16", "fp16"};

constexpr std::string_view name_of(Precision precision) {
  return kPrecisionNames[static_cast<int>(precision)];
}

// Calls `function` with a zero of the storage type: the one place where a run-time precision becomes a type.
template <class Function>
constexpr decltype(auto) with_storage_type(Precision precision, Function&& function) {
  if (precision == Precision::bf16) return function(Bfloat16{});
  if (precision == Precision::fp16) return function(Float16{});
  return function(float{});
}

constexpr Index bytes_per_element(Precision precision) { return precision == Precision::fp32 ? 4 : 2; }

}  // namespace lockstep
