#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <string>

#include "core/index.hpp"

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
  std::span<std::int32_t> lengths;        // of each token's sequence; empty unless the model needs them
  // [sequence / 2], only for preference data: the numbers of its pairs, and then -1. Each pair is two
  // examples, the chosen one first, and each example has a target.
  std::span<std::int32_t> pairs;
  // Only a sample that branches writes these two, each [sequence]. It cannot be trained on.
  std::span<std::int32_t> visible_until;    // see ops::Branches
  std::span<std::int32_t> token_of_target;  // whose output predicts it; otherwise the token in its place

  // One unbroken text in which every target counts.    window: [sequence + 1]
  void fill(std::span<const std::int32_t> window) const {
    std::copy(window.begin(), window.end() - 1, inputs.begin());
    std::copy(window.begin() + 1, window.end(), targets.begin());
    std::iota(positions.begin(), positions.end(), 0);
    std::ranges::fill(first_visible, 0);
  }
  // A sequence ends where the positions stop counting up.
  void fill_lengths() const {
    for (Index t = std::ssize(lengths) - 1; t >= 0; --t) {
      const bool goes_on = t + 1 < std::ssize(lengths) && positions[t + 1] == positions[t] + 1;
      lengths[t] = goes_on ? lengths[t + 1] : positions[t] + 1;
    }
  }
};

class Dataset;

// Samples in some order. Each depends on its number alone, so a run has no state to save but a count.
class Samples {
 public:
  virtual ~Samples() = default;

  // How many there are before they repeat.
  virtual Index count() const = 0;

  // Does not allocate. An id outside the vocabulary throws InputError.
  virtual void read(Index number, const Sample& sample) const = 0;
  // In a blend, the part that a sample is from.
  virtual Index part_of(Index /*number*/) const { return 0; }
};

// What one dataset of pairs gives to one split.
struct PairSet {
  std::string key, prefix;  // that name it
  std::uint64_t identity;   // of its tokens, and of how they are packed
  Range pairs;              // their numbers
  std::shared_ptr<const Samples> samples;
};

// Provides `bytes` for an index, and has `build` write them. A run passes one that does so once on each node.
using IndexMemory = std::function<std::shared_ptr<const std::byte>(
    Index bytes, const std::function<void(std::byte*)>& build)>;

// The IndexMemory of a process that shares with no other.
std::shared_ptr<const std::byte> unshared_index(Index bytes, const std::function<void(std::byte*)>& build);

// All that a dataset holds, once, from 0 to count() - 1: its consecutive whole windows of sequence + 1
// tokens, which overlap by one, or else its packed examples if it has a loss mask.
std::unique_ptr<Samples> in_file_order(std::shared_ptr<const Dataset> dataset, Index sequence,
                                       Index vocabulary, bool cuts_long_examples = false);

}  // namespace lockstep::data
