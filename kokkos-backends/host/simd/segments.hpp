#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "host/simd/gemm.hpp"

// The order of a product's sum. It is cut into parts (ops::SumParts), each part into the product's terms, and
// each of those into slices. Such a segment is one chain of multiply-adds, and a part adds its segments in
// their order. The parts' sums wait on a stack until their neighbours' are ready.
namespace lockstep::host::HWY_NAMESPACE {

// Of that stack. Level 0 ends with the result.
constexpr int kMostLevels = std::bit_width(static_cast<unsigned>(ops::kMostParts));

struct Segment {
  Index term;
  Range depth;  // within that
  int level;    // that it is added to
  bool begins_level;
  int height;  // that the stack is then brought down to, by adding each level to the one below
};

// Segments that are packed together.
struct SegmentGroup {
  static constexpr Index kMostSegments = 12;
  // An adapter's term has room beside the deepest slice, and is so added while that one's sums are in cache.
  static constexpr Index kMostWords = kDeepestSlice + 64;

  std::array<Segment, kMostSegments> held;
  Index count = 0;
  Index words = 0;
  int height_before = 0;
  bool is_last = false;

  std::span<const Segment> segments() const { return std::span(held).first(count); }
  bool is_first() const { return height_before == 0; }
  // The levels below this hold sums from an earlier group, or for a later one.
  int waiting_levels() const { return std::max(height_before, is_last ? 0 : held[count - 1].height); }
};

class SegmentGroups {
 public:
  // The arguments must outlive it.
  SegmentGroups(const ops::Product& product, const Multiplier& multiplier)
      : product_(product), multiplier_(multiplier), ahead_(first_from({0, 0})) {}

  // It is empty after the last.
  SegmentGroup next() {
    SegmentGroup group;
    group.height_before = height_;
    while (!is_past_end(ahead_) && group.count < (product_.a.transposed ? 1 : SegmentGroup::kMostSegments)) {
      const Index words = multiplier_.words(slices_at(ahead_)[ahead_.slice].size());
      if (group.words + words > SegmentGroup::kMostWords) break;
      group.words += words;
      group.held[group.count++] = take();
    }
    group.is_last = is_past_end(ahead_);
    return group;
  }

 private:
  struct Position {
    Index part, term, slice = 0;
  };

  bool is_past_end(Position at) const { return at.part == product_.parts.count; }
  Range depth_at(Position at) const {
    return ops::part_of_sum(product_.depth_of(at.term), product_.parts.count, at.part,
                            product_.term(at.term).grain);
  }
  Partition slices_at(Position at) const { return slices_of(depth_at(at), multiplier_); }

  Position first_from(Position at) const {
    for (; !is_past_end(at); at = {at.part + 1, 0}) {
      for (; at.term < product_.terms(); ++at.term) {
        if (!depth_at(at).empty()) return at;
      }
    }
    return at;
  }

  // Each one in a part's number stands for the sum of some earlier parts, which is on the stack.
  static int level_of(Index part) { return std::popcount(static_cast<unsigned>(part)); }

  Segment take() {
    const Position at = ahead_;
    const Partition slices = slices_at(at);
    ahead_ = at.slice + 1 < slices.count() ? Position{at.part, at.term, at.slice + 1}
                                           : first_from({at.part, at.term + 1});
    const int level = level_of(at.part);
    const bool begins = height_ <= level;
    height_ = ahead_.part == at.part ? level + 1 : level_of(ahead_.part);
    // A part of one segment needs no level of its own.
    if (begins && height_ <= level) return {at.term, slices[at.slice], level - 1, false, height_};
    return {at.term, slices[at.slice], level, begins, height_};
  }

  const ops::Product& product_;
  const Multiplier& multiplier_;
  Position ahead_;
  int height_ = 0;
};

}  // namespace lockstep::host::HWY_NAMESPACE
