#include "train/memory_plan.hpp"

#include <algorithm>
#include <functional>
#include <limits>

namespace lockstep::train {
namespace {

constexpr Index kAlignment = 256;

bool overlap(Range a, Range b) { return a.begin < b.end && b.begin < a.end; }

}  // namespace

MemoryPlan::Slot MemoryPlan::open(Index bytes) {
  if (bytes == 0) return {};
  buffers_.push_back({{now_++, std::numeric_limits<Index>::max()}, {0, bytes}});
  return {std::ssize(buffers_) - 1};
}

void MemoryPlan::close(Slot slot) {
  if (slot.number >= 0 && slot.copies == 0) buffers_[slot.number].life.end = now_++;
}

MemoryPlan::Slot MemoryPlan::open_ring(Index bytes, Index copies) {
  const Slot slot = open(copies * round_up(bytes, kAlignment));
  if (slot.number < 0) return slot;
  buffers_.back().life.begin = 0;
  rings_.push_back(slot.number);
  return {slot.number, copies, bytes};
}

void MemoryPlan::close_rings() {
  for (const Index number : rings_) close({number});
}

// The largest first, each in the lowest gap that it fits.
void MemoryPlan::place() {
  std::vector<Buffer*> by_size;
  by_size.reserve(buffers_.size());
  for (Buffer& buffer : buffers_) by_size.push_back(&buffer);
  std::ranges::stable_sort(by_size, std::greater(),
                           [](const Buffer* buffer) { return buffer->place.size(); });

  std::vector<Buffer> by_address;
  for (Buffer* buffer : by_size) {
    const Index size = buffer->place.size();
    Index offset = 0;
    for (const Buffer& other : by_address) {
      if (other.place.begin >= offset + size) break;
      if (overlap(other.life, buffer->life)) offset = std::max(offset, round_up(other.place.end, kAlignment));
    }
    buffer->place = {offset, offset + size};
    bytes_ = std::max(bytes_, buffer->place.end);
    by_address.insert(std::ranges::upper_bound(by_address, offset, {},
                                               [](const Buffer& other) { return other.place.begin; }),
                      *buffer);
  }
}

Memory MemoryPlan::at(Slot slot, Memory workspace, Index round) const {
  if (slot.number < 0) return {};
  const Memory all = workspace.slice(buffers_[slot.number].place);
  if (slot.copies == 0) return all;
  const Index begin = round % slot.copies * (all.size / slot.copies);
  return all.slice({begin, begin + slot.bytes});
}

}  // namespace lockstep::train
