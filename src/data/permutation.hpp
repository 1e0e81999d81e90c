#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "core/index.hpp"
#include "core/random.hpp"

namespace lockstep::data {

// Where a random permutation of [0, size), chosen by `key`, sends `position`, in constant memory.
//
// A Feistel network permutes the numbers of an even count of bits, whatever its round function. Following
// that permutation's cycle until it is back in [0, size) permutes [0, size), in a few passes on
// average. Checkpoints hold only a position in this order, so it must never change.
constexpr Index permute(Index position, Index size, RandomKey key) {
  constexpr int kRounds = 8;
  // Narrower halves mix too slowly for the orders of a few items to be equally likely.
  constexpr int kFewestBits = 8;
  const auto end = static_cast<std::uint64_t>(size);
  const int half = (std::max(static_cast<int>(std::bit_width(end - 1)), kFewestBits) + 1) / 2;
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;

  auto value = static_cast<std::uint64_t>(position);
  do {
    std::uint64_t left = value >> half;
    std::uint64_t right = value & mask;
    for (int round = 0; round < kRounds; ++round) {
      left ^= key.at(round).at(static_cast<Index>(right)).bits() & mask;
      std::swap(left, right);
    }
    value = left << half | right;
  } while (value >= end);
  return static_cast<Index>(value);
}

}  // namespace lockstep::data
