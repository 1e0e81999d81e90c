#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>

namespace lockstep::data {

// A target that does not count towards the loss.
constexpr std::int32_t kNoTarget = -1;

// Where one sample is to be written. Text fills the first four, each [sequence]. An image fills `pixels`, and
// its label is the only target.
struct Sample {
  std::span<std::int32_t> inputs;
  std::span<std::int32_t> targets;
  std::span<std::int32_t> positions;
  std::span<std::int32_t> first_visible;  // token t attends to the tokens from this one to t
  std::span<float> pixels;                // [channels, height, width]

  // One unbroken text in which every target counts.    window: [sequence + 1]
  void fill(std::span<const std::int32_t> window) const {
    std::copy(window.begin(), window.end() - 1, inputs.begin());
    std::copy(window.begin() + 1, window.end(), targets.begin());
    std::iota(positions.begin(), positions.end(), 0);
    std::ranges::fill(first_visible, 0);
  }
};

}  // namespace lockstep::data
