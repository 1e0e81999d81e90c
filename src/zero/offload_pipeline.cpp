#include "zero/offload_pipeline.hpp"

namespace lockstep::zero {

OffloadPipeline::OffloadPipeline(Storage& storage, const Sharding& sharding, Tier tier)
    : storage_(storage), sharding_(sharding), tier_(tier), ring_(sharding.settings().offload.buffers) {
  for (StagingBuffer& staging : ring_)
    staging.extent = storage.allocate("zero::staging", tier, sharding.staging_bytes(tier));
}

const OffloadPipeline::StagingBuffer* OffloadPipeline::await_piece(Sweep& sweep) {
  while (sweep.loaded.size() <= std::ssize(ring_) / 2 && load_next(sweep)) continue;
  if (sweep.loaded.empty()) return nullptr;
  const StagingBuffer& staging = staging_of(sweep.loaded.begin);
  storage_.wait(staging.last_move);
  return &staging;
}

void OffloadPipeline::store_piece(Sweep& sweep) {
  move(sweep, staging_of(sweep.loaded.begin++), Operand::written);
}

bool OffloadPipeline::load_next(Sweep& sweep) {
  auto& [group, piece] = sweep.next;
  const Index length = sharding_.piece_elements();
  while (group < sweep.end && piece * length >= sharding_.range(sweep.placement, group).size())
    sweep.next = {group + 1};
  if (group == sweep.end) return false;

  StagingBuffer& staging = staging_of(sweep.loaded.end++);
  storage_.wait(staging.last_move);
  const Range kept = sharding_.range(sweep.placement, group);
  const Range part = piece_of(kept.size(), length, piece++);
  staging.group = group;
  staging.range = {kept.begin + part.begin, kept.begin + part.end};
  std::byte* unused = staging.extent.memory().data;
  for (std::size_t i = 0; i < sweep.operands.size(); ++i) {
    const ShardedBuffer& buffer = sweep.operands[i].buffer;
    if (sweep.operands[i].access == Operand::none) {
      staging.pieces[i] = {};
    } else if (buffer.tier(group) == tier_) {
      staging.pieces[i] = buffer.of(group);
    } else {
      staging.pieces[i] = {unused, staging.range, buffer.precision(), part.size()};
      unused += buffer.copies() * staging.pieces[i].all().size;
    }
  }
  move(sweep, staging, Operand::read);
  return true;
}

void OffloadPipeline::move(const Sweep& sweep, StagingBuffer& staging, Operand::Access direction) {
  for (std::size_t i = 0; i < sweep.operands.size(); ++i) {
    const ShardedBuffer& buffer = sweep.operands[i].buffer;
    if ((sweep.operands[i].access & direction) == 0 || buffer.tier(staging.group) == tier_) continue;
    for (Index copy = 0; copy < buffer.copies(); ++copy) {
      const Memory memory = staging.pieces[i].copy(copy).all();
      const Extent here{tier_, {0, memory.size}, memory.data};
      const Extent there = buffer.at(staging.group, staging.range, copy);
      staging.last_move =
          direction == Operand::read ? storage_.start(there, here) : storage_.start(here, there);
    }
  }
}

}  // namespace lockstep::zero
