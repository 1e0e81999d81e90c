#include "plan/memory_plan.hpp"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>
#include <utility>

namespace lockstep::plan {
namespace {

constexpr Index kAlignment = 256;

// Ranges of addresses, in order, with those that touch joined.
class Addresses {
 public:
  void add(Range range) {
    const auto first = std::ranges::lower_bound(ranges_, range.begin, {}, &Range::end);
    auto last = first;
    for (; last != ranges_.end() && last->begin <= range.end; ++last)
      range = {std::min(range.begin, last->begin), std::max(range.end, last->end)};
    ranges_.insert(ranges_.erase(first, last), range);
  }

  // The first gap of `size` from `offset` on.
  Index gap_from(Index offset, Index size) const {
    auto range = std::ranges::upper_bound(ranges_, offset, {}, &Range::end);
    for (; range != ranges_.end() && range->begin < offset + size; ++range) offset = range->end;
    return offset;
  }

 private:
  std::vector<Range> ranges_;
};

// Which addresses are taken when, as a binary tree over time. A life is made of a few of its periods, so
// placing a buffer does not mean looking at all the others.
class SegmentTree {
 public:
  explicit SegmentTree(Index moments) : moments_(moments), periods_(4 * moments) {}

  // Takes the lowest gap that is free for the whole of `life`.
  Index book(Range life, Index size) {
    inside_.clear();
    around_.clear();
    find_periods(1, {0, moments_}, life);
    Index offset = 0;
    for (Index tried = -1; tried != offset;) {
      tried = offset;
      for (const Period* period : around_) offset = period->throughout.gap_from(offset, size);
      for (const Period* period : inside_) offset = period->at_times.gap_from(offset, size);
    }
    const Range place{offset, round_up(offset + size, kAlignment)};
    for (Period* period : around_) period->at_times.add(place);
    for (Period* period : inside_) {
      period->at_times.add(place);
      period->throughout.add(place);
    }
    return offset;
  }

 private:
  // Neither has what is taken throughout a longer period that contains this one.
  struct Period {
    Addresses throughout, at_times;
  };

  void find_periods(Index node, Range time, Range life) {
    if (life.end <= time.begin || time.end <= life.begin) return;
    if (life.begin <= time.begin && time.end <= life.end) return inside_.push_back(&periods_[node]);
    around_.push_back(&periods_[node]);
    const Index middle = std::midpoint(time.begin, time.end);
    find_periods(2 * node, {time.begin, middle}, life);
    find_periods(2 * node + 1, {middle, time.end}, life);
  }

  Index moments_;
  std::vector<Period> periods_;
  std::vector<Period*> inside_, around_;  // the life that is being booked
};

}  // namespace

MemoryPlan::Slot MemoryPlan::open(Index bytes) {
  if (bytes == 0) return {};
  if (std::exchange(has_closed_, false)) ++now_;
  buffers_.push_back({{now_, std::numeric_limits<Index>::max()}, {0, bytes}});
  return {std::ssize(buffers_) - 1};
}

void MemoryPlan::close(Slot slot) {
  if (slot.number < 0 || slot.copies > 0) return;
  buffers_[slot.number].life.end = now_ + 1;
  has_closed_ = true;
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

  SegmentTree taken(now_ + 1);
  for (Buffer* buffer : by_size) {
    const Index offset = taken.book(buffer->life, buffer->place.size());
    buffer->place = {offset, offset + buffer->place.size()};
    bytes_ = std::max(bytes_, buffer->place.end);
  }
}

Index MemoryPlan::bytes(Slot slot) const {
  if (slot.number < 0) return 0;
  return slot.copies > 0 ? slot.bytes : buffers_[slot.number].place.size();
}

Memory MemoryPlan::at(Slot slot, Memory workspace, Index round) const {
  if (slot.number < 0) return {};
  const Memory all = workspace.slice(buffers_[slot.number].place);
  if (slot.copies == 0) return all;
  const Index begin = round % slot.copies * (all.size / slot.copies);
  return all.slice({begin, begin + slot.bytes});
}

}  // namespace lockstep::plan
