#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <numeric>
#include <random>
#include <span>
#include <utility>

// The two NumPy functions whose exact results the `megatron` order depends on.
namespace lockstep::data::numpy {

// RandomState(seed).shuffle, where `random` is std::mt19937(seed), for at most 2^32 items: from the back,
// each item swaps with one at or before it, drawn by rejection from the fewest bits that will do.
//
// The draws do not depend on the items, so they are made a batch ahead, which hides the swaps' cache misses.
template <class Item>
void shuffle(std::span<Item> items, std::mt19937& random) {
  constexpr std::size_t kBatch = 64;
  std::array<std::uint32_t, kBatch> partners{};
  for (std::size_t left = items.size(); left > 1;) {
    const std::size_t batch = std::min(kBatch, left - 1);
    for (std::size_t drawn = 0; drawn < batch;) {
      const auto last = static_cast<std::uint32_t>(left - 1 - drawn);
      const std::uint32_t draw = random() & (~std::uint32_t{0} >> std::countl_zero(last));
      __builtin_prefetch(&items[std::min(draw, last)], /*for writing*/ 1);
      partners[drawn] = draw;
      drawn += draw <= last ? 1 : 0;
    }
    for (std::size_t at = 0; at < batch; ++at) std::swap(items[--left], items[partners[at]]);
  }
}

// numpy.sum, which adds in eight lanes, and halves what is longer than 128.
inline double sum(std::span<const double> values) {
  constexpr std::size_t kLanes = 8;
  if (values.size() > 128) {
    const std::size_t half = values.size() / 2 / kLanes * kLanes;
    return sum(values.first(half)) + sum(values.subspan(half));
  }
  const std::size_t whole = values.size() / kLanes * kLanes;
  std::array<double, kLanes> lane{};
  for (std::size_t at = 0; at < whole; ++at) lane[at % kLanes] += values[at];
  const double lanes =
      ((lane[0] + lane[1]) + (lane[2] + lane[3])) + ((lane[4] + lane[5]) + (lane[6] + lane[7]));
  return std::accumulate(values.begin() + whole, values.end(), lanes);
}

}  // namespace lockstep::data::numpy
