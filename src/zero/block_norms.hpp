#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "comm/communicator.hpp"
#include "core/exact_sum.hpp"
#include "ops/device.hpp"
#include "ops/integer_sum.hpp"
#include "zero/sharding.hpp"

namespace lockstep::zero {

// Each trained tensor's squared norm, with the same bits on any number of data ranks: a rank's kernels write
// the sum of squares of each of its blocks, and those are added exactly. So is a checksum, of those and of
// any that the kernels write beside them.
class BlockNorms {
 public:
  // `ranks`, which are all of the job's, and `sharding` must outlive it. `tier` is where the sums are formed.
  BlockNorms(const char* label, const comm::Communicator& ranks, const Sharding& sharding,
             Tier tier = Tier::device, Placement placement = Placement::sharded);

  // Where the sums go, for whole blocks of a tensor in this rank's `placement`.
  Vector<float> squares_of(const Segment& segment) { return squares().slice(numbers_of(segment)); }
  Vector<ops::Word> checksums_of(const Segment& segment) {
    const Vector<float> room = squares().slice(shift(numbers_of(segment), numbers_.count));
    return {reinterpret_cast<ops::Word*>(room.data), room.size};
  }

  // Collective. By ParameterId. The same collective adds up `totals` and `surveys`, in place, and a tensor
  // that a survey finds not finite has such a norm. A rank that has written no sums counts as zeros.
  std::span<const double> all_reduce(std::string_view awaited, std::span<ExactSum> totals = {},
                                     std::span<ops::Survey> surveys = {}, bool has_written = true);
  double of(ParameterId id) const { return squared_norms_[id]; }
  std::span<const std::uint64_t> checksums() const { return checksums_; }

 private:
  struct Record {
    ExactSum sum;
    ops::Survey survey;
    std::uint64_t checksum;

    Record& operator+=(const Record& other) {
      sum += other.sum;
      survey += other.survey;
      checksum += other.checksum;
      return *this;
    }
  };

  Range numbers_of(const Segment& segment) const {
    return shift(segment.blocks(), numbers_.tensors[segment.parameter].origin);
  }
  // Of all blocks, and then the bits of their checksums.
  Vector<float> squares() {
    return tier_ == Tier::host ? Vector<float>{my_squares_.data(), std::ssize(my_squares_)}
                               : vector_of<float>(squares_.memory());
  }

  const comm::Communicator& ranks_;
  const model::ParameterList& parameters_;
  Tier tier_;
  BlockNumbers numbers_;
  ops::Allocation squares_;
  std::vector<float> my_squares_;
  std::vector<Record> records_;
  std::vector<double> squared_norms_;
  std::vector<std::uint64_t> checksums_;
};

}  // namespace lockstep::zero
