#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "data/position.hpp"
#include "data/samples.hpp"

namespace lockstep::data {

// A blend's sample is sample `number` of one of its parts.
struct Pick {
  Index part = 0;
  Index number = 0;
};

// Assigns a blend's samples to its parts, in proportion to their weights and for ever: each part's numbers
// count up from 0, and no pick depends on the length of the run.
struct Picker {
  std::function<Pick(Index sample)> pick;
  // What each part has given of the first `samples`.
  std::function<std::vector<Index>(Index samples)> counts;
};

// The stream order's, which needs no index. After any number of samples, each of P parts is within
// ceil(log2 P) / 2 samples of its share.
Picker stream_picker(std::span<const double> weights);

// Megatron's: each sample goes to the part that is furthest behind its share. A pick depends on all before
// it, so an index notes the parts' counts now and then, up to sample `horizon`. Later picks are right, but
// slower.
Picker megatron_picker(std::span<const double> weights, Index horizon, const IndexMemory& memory);

// How many samples Megatron asks of each part when it needs `requested` of the blend.
std::vector<Index> megatron_requests(std::span<const double> weights, Index requested);

// A run's samples from `position` on, each from one part and in that part's own order.
class Blend final : public Samples {
 public:
  // `parts` are those of the position's blend, each from its first sample.
  Blend(Position position, std::vector<std::unique_ptr<Samples>> parts, Picker picker, Index count);

  Index count() const override { return count_; }
  void read(Index number, const Sample& sample) const override;
  Index part_of(Index number) const override { return picker_.pick(number - position_.blend_start).part; }
  // Once the run has had `samples`.
  Position position_after(Index samples) const;

 private:
  Position position_;
  std::vector<std::unique_ptr<Samples>> parts_;
  Picker picker_;
  Index count_;
  std::vector<Index> firsts_;  // what each part had given when this blend began
};

}  // namespace lockstep::data
