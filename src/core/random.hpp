#pragma once

#include <cstdint>
#include <string_view>

#include "core/index.hpp"

namespace lockstep {

// A bijection in which every input bit reaches every output bit: SplitMix64's finaliser.
LOCKSTEP_KERNEL_FUNCTION constexpr std::uint64_t mix64(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Counter-based random numbers. A key is 64 random bits that depend only on the path that led to it, such as
// RandomKey(seed).at("dropout").at(sample).at(row), so no draw depends on who makes it or in which order.
class RandomKey {
 public:
  constexpr RandomKey() = default;
  LOCKSTEP_KERNEL_FUNCTION constexpr explicit RandomKey(std::uint64_t seed) : bits_(mix64(seed)) {}

  LOCKSTEP_KERNEL_FUNCTION constexpr RandomKey at(Index counter) const {
    return RandomKey(bits_ + (static_cast<std::uint64_t>(counter) + 1) * 0x9e3779b97f4a7c15);
  }

  constexpr RandomKey at(std::string_view name) const {
    RandomKey key = *this;
    for (const char letter : name) key = key.at(static_cast<unsigned char>(letter));
    return key.at(-2);
  }

  LOCKSTEP_KERNEL_FUNCTION constexpr std::uint64_t bits() const { return bits_; }

 private:
  std::uint64_t bits_ = 0;
};

}  // namespace lockstep
