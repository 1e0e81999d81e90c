#include "zero/block_norms.hpp"

#include <algorithm>

#include "ops/operands.hpp"

namespace lockstep::zero {
namespace {

Range blocks_of(const Segment& segment) {
  return {segment.in_tensor.begin / ops::kBlock, ceil_div(segment.in_tensor.end, ops::kBlock)};
}

}  // namespace

BlockNorms::BlockNorms(const char* label, const comm::Axes& axes, const Layout& layout, Tier tier)
    : axes_(axes),
      layout_(layout),
      tier_(tier),
      origins_(layout.parameters().count()),
      blocks_per_rank_(axes_.data().max(number_blocks(), "the others to allocate their memory")),
      squares_(label, tier == Tier::device ? blocks_per_rank_ * kFloatBytes : 0),
      my_squares_(blocks_per_rank_),
      all_squares_(blocks_per_rank_ * axes_.data().size()),
      squared_norms_(layout.parameters().count()) {}

Index BlockNorms::number_blocks() {
  Index count = 0;
  for (GroupId group = 0; group < layout_.trained_groups(); ++group) {
    const Index first = count;
    layout_.for_each_tensor(group, layout_.shard(group, axes_.data().rank()), [&](const Segment& segment) {
      origins_[segment.parameter] = count - blocks_of(segment).begin;
      count += blocks_of(segment).size();
    });
    groups_.push_back({first, count});
  }
  return count;
}

Vector<float> BlockNorms::squares_of(const Segment& segment) {
  return squares().slice(shift(blocks_of(segment), origins_[segment.parameter]));
}

// Shards follow each other in the order of the ranks, so each tensor's blocks are added in their own order.
std::span<const double> BlockNorms::all_reduce(std::string_view awaited, bool has_written) {
  if (tier_ == Tier::device) ops::copy_to_host(squares(), my_squares_.data());
  if (!has_written) std::ranges::fill(my_squares_, 0.0F);
  axes_.data().all_gather<float>(my_squares_, all_squares_, awaited);
  std::ranges::fill(squared_norms_, 0.0);
  for (int rank = 0; rank < axes_.data().size(); ++rank) {
    const float* square = &all_squares_[rank * blocks_per_rank_];
    for (GroupId group = 0; group < layout_.trained_groups(); ++group) {
      layout_.for_each_tensor(group, layout_.shard(group, rank), [&](const Segment& segment) {
        for (Index block = 0; block < blocks_of(segment).size(); ++block)
          squared_norms_[segment.parameter] += *square++;
      });
    }
  }
  for (ParameterId id = 0; id < std::ssize(squared_norms_); ++id) {
    if (layout_.parameters()[id].is_copy) squared_norms_[id] = 0;
  }
  axes_.add_across_model(squared_norms_, awaited);
  return squared_norms_;
}

}  // namespace lockstep::zero
