#pragma once

#include "host/simd/kernels.hpp"
#include "host/simd/tile.hpp"
#include "host/workers.hpp"
#include "ops/operands.hpp"

namespace lockstep::host::HWY_NAMESPACE {

// `range` in as few nearly equal parts, beginning on multiples of `grain`, as keep each within `longest`.
class Partition {
 public:
  Partition(Range range, Index longest, Index grain)
      : range_(range), grain_(grain), count_(ceil_div(ceil_div(range.size(), grain), longest / grain)) {}

  Index count() const { return count_; }
  Index longest() const { return ceil_div(ceil_div(range_.size(), grain_), count_) * grain_; }
  Range operator[](Index part) const {
    const Range share = share_of(range_.size(), count_, part, grain_);
    return {range_.begin + share.begin, range_.begin + share.end};
  }

 private:
  Range range_;
  Index grain_;
  Index count_;
};

constexpr Index kDeepestSlice = 512;  // in words, without those of scales

// Each is one chain of multiply-adds; see segments.hpp.
inline Partition slices_of(Range depth, const Multiplier& multiplier) {
  const Index grain = std::max(multiplier.run, kLineFloats * multiplier.per_word());
  return {depth, kDeepestSlice * multiplier.per_word(), grain};
}

// One thread's work on these rows and columns of a product.
void multiply_block(const ops::Product& product, const Multiplier& multiplier, Range rows, Range cols,
                    const Workers& workers, Worker& worker);

// A product of a few tokens with a weight matrix, which takes as long as reading the weights does. Its bits
// are those of multiply_block, so no result depends on how many tokens are multiplied together.
bool has_few_rows(const ops::Product& product, const Multiplier& multiplier);
void multiply_few_rows(const ops::Product& product, const Multiplier& multiplier, const Workers& workers);
void multiply_few_rows(const ops::Product& product, const Multiplier& multiplier, Part part,
                       const Workers& workers, Worker& worker);

// A product whose b is quantised and transposed, in integers. Its other terms are uncut.
bool can_multiply_quantised(const ops::Product& product);
void multiply_quantised(const ops::Product& product, const Workers& workers);
void multiply_quantised(const ops::Product& product, Part part, float* scratch);
// One that is not transposed is widened as it is packed: these rows and columns of it.
void pack_quantised(const Multiplier& multiplier, ConstTensor b, Range depth, Range cols, Panels to);

}  // namespace lockstep::host::HWY_NAMESPACE
