#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "core/index.hpp"
#include "data/sample.hpp"

namespace lockstep::data {

class Dataset;

// Samples in some order. Each depends on its number alone, so a run has no state to save but a count.
class Samples {
 public:
  virtual ~Samples() = default;

  // How many there are before they repeat.
  virtual Index count() const = 0;

  // Does not allocate. An id outside the vocabulary throws InputError.
  virtual void read(Index number, const Sample& sample) const = 0;
};

// Provides `bytes` for an index, and has `build` write them. A run passes one that does so once on each node.
using IndexMemory = std::function<std::shared_ptr<const std::byte>(
    Index bytes, const std::function<void(std::byte*)>& build)>;

// The IndexMemory of a process that shares with no other.
std::shared_ptr<const std::byte> unshared_index(Index bytes, const std::function<void(std::byte*)>& build);

// All that a dataset holds, once, from 0 to count() - 1: its consecutive whole windows of sequence + 1
// tokens, which overlap by one, or else its packed examples if it has a loss mask.
std::unique_ptr<Samples> in_file_order(std::shared_ptr<const Dataset> dataset, Index sequence,
                                       Index vocabulary);

}  // namespace lockstep::data
