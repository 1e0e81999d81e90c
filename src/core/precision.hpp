#pragma once

#include "core/index.hpp"

namespace lockstep {

// The type in which working weights, activations and gradient messages are stored. Arithmetic, gradient sums
// and the optimizer's state are fp32 whatever it is.
enum class Precision { fp32 };

// Calls `function` with a zero of the storage type: the one place where a run-time precision becomes a type.
template <class Function>
constexpr decltype(auto) with_storage_type(Precision /*precision*/, Function&& function) {
  return function(float{});
}

constexpr Index bytes_per_element(Precision precision) {
  return with_storage_type(precision, [](auto zero) { return Index{sizeof(zero)}; });
}

}  // namespace lockstep
