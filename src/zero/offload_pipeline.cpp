#include "zero/offload_pipeline.hpp"

namespace lockstep::zero {

OffloadPipeline::OffloadPipeline(Storage& storage, const Sharding& sharding, Tier tier)
    : storage_(storage), sharding_(sharding), tier_(tier), ring_(sharding.settings().offload.buffers) {
  for (StagingBuffer& staging : ring_)
    staging.extent = storage.allocate("zero::staging", tier, sharding.staging_bytes(tier));
}

void OffloadPipeline::run(Placement placement, Range groups, const Operands& operands, const Work& work) {
  Range loaded;  // the numbers of the pieces that wait for the work
  const auto work_on_oldest = [&] {
    StagingBuffer& staging = ring_[loaded.begin++ % std::ssize(ring_)];
    storage_.wait(staging.last_move);
    work(staging.group, staging.range, staging.pieces);
    move(staging, operands, Operand::written);
  };
  const Index length = sharding_.piece_elements();
  for (GroupId group = groups.begin; group < groups.end; ++group) {
    const Range all = sharding_.range(placement, group);
    for (Index first = all.begin; first < all.end; first += length) {
      load(ring_[loaded.end++ % std::ssize(ring_)], group, clamp({first, first + length}, all), operands);
      if (loaded.size() > std::ssize(ring_) / 2) work_on_oldest();
    }
  }
  while (!loaded.empty()) work_on_oldest();
  storage_.finish();
}

void OffloadPipeline::load(StagingBuffer& staging, GroupId group, Range range, const Operands& operands) {
  storage_.wait(staging.last_move);
  staging = {staging.extent, group, range};
  std::byte* unused = staging.extent.memory().data;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const auto [buffer, access] = operands[i];
    if (access == Operand::none) continue;
    if (buffer->tier(group) == tier_) {
      staging.pieces[i] = buffer->of(group);
    } else {
      const Range held = clamp(range, buffer->range(group));
      staging.pieces[i] = {unused, held, buffer->precision(), held.size()};
      unused += buffer->copies() * staging.pieces[i].all().size;
    }
  }
  move(staging, operands, Operand::read);
}

void OffloadPipeline::move(StagingBuffer& staging, const Operands& operands, Operand::Access direction) {
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const auto [buffer, access] = operands[i];
    if ((access & direction) == 0 || buffer->tier(staging.group) == tier_) continue;
    const Range held = staging.pieces[i].range;
    for (Index copy = 0; copy < buffer->copies() && !held.empty(); ++copy) {
      const Memory memory = staging.pieces[i].copy(copy).all();
      const Extent here{tier_, {0, memory.size}, memory.data};
      const Extent there = buffer->at(staging.group, held, copy);
      staging.last_move =
          direction == Operand::read ? storage_.start(there, here) : storage_.start(here, there);
    }
  }
}

}  // namespace lockstep::zero
