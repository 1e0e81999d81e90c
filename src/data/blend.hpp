#pragma once

#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "data/samples.hpp"

namespace lockstep::data {

// A blend's sample is sample `number` of one of its parts.
struct Pick {
  Index part = 0;
  Index number = 0;
};

// Deals a blend's samples to its parts, in proportion to their weights and for ever: each part's numbers
// count up from 0, and no pick depends on the length of the run.
using Picker = std::function<Pick(Index sample)>;

// The stream order's, which needs no index. After any number of samples, each of P parts is within
// ceil(log2 P) / 2 samples of its share.
Picker stream_picker(std::span<const double> weights);

// Megatron's: each sample goes to the part that is furthest behind its share. A pick depends on all before
// it, so an index notes the parts' counts now and then, up to sample `horizon`. Later picks are right, but
// slower.
Picker megatron_picker(std::span<const double> weights, Index horizon, const IndexMemory& memory);

// How many samples Megatron asks of each part when it needs `requested` of the blend.
std::vector<Index> megatron_requests(std::span<const double> weights, Index requested);

class Blend final : public Samples {
 public:
  Blend(std::vector<std::unique_ptr<Samples>> parts, Picker picker, Index count)
      : parts_(std::move(parts)), picker_(std::move(picker)), count_(count) {}

  Index count() const override { return count_; }

  void read(Index number, const Sample& sample) const override {
    const Pick pick = picker_(number);
    parts_[pick.part]->read(pick.number, sample);
  }

 private:
  std::vector<std::unique_ptr<Samples>> parts_;
  Picker picker_;
  Index count_;
};

}  // namespace lockstep::data
