#pragma once

#include <cstdint>

#include "core/index.hpp"
#include "core/random.hpp"

namespace lockstep::ops {

// Which elements of a matrix are dropped. The mask is a function of the key, the row's number in the whole
// run and the column, so it is never stored: the backward pass and a recomputation derive it again.
struct Dropout {
  float rate = 0;
  RandomKey key;
  Index first_row = 0;
  Index first_col = 0;
  float scale = 1;  // a factor on all elements, which also holds at a rate of 0

  // A row's 64 random bits key a 32-bit hash of the column, which costs two multiplications a vector.
  static constexpr std::uint32_t kColumnStep = 0x9e3779b9;
  static constexpr std::uint32_t kFirstFactor = 0x7feb352d;
  static constexpr std::uint32_t kSecondFactor = 0x846ca68b;
  struct RowKey {
    std::uint32_t low;
    std::uint32_t high;
  };

  LOCKSTEP_KERNEL_FUNCTION bool active() const { return rate > 0 || scale != 1; }
  LOCKSTEP_KERNEL_FUNCTION float kept_scale() const { return scale / (1 - rate); }
  // An element is kept if its hash, read as a signed number, is not below this.
  LOCKSTEP_KERNEL_FUNCTION std::int32_t threshold() const {
    return static_cast<std::int32_t>(static_cast<std::int64_t>(rate * 0x1p32F) - 0x80000000LL);
  }

  LOCKSTEP_KERNEL_FUNCTION RowKey row_key(Index row) const {
    const std::uint64_t bits = key.at(first_row + row).bits();
    return {static_cast<std::uint32_t>(bits + first_col * kColumnStep),
            static_cast<std::uint32_t>(bits >> 32)};
  }

  // What the element is multiplied by: 0 or kept_scale().
  LOCKSTEP_KERNEL_FUNCTION float factor(Index row, Index column) const {
    if (rate == 0) return scale;
    const RowKey keys = row_key(row);
    std::uint32_t hash = keys.low + static_cast<std::uint32_t>(column) * kColumnStep;
    hash = (hash ^ (hash >> 16)) * kFirstFactor + keys.high;
    hash = (hash ^ (hash >> 15)) * kSecondFactor;
    return static_cast<std::int32_t>(hash) < threshold() ? 0 : kept_scale();
  }
};

}  // namespace lockstep::ops
