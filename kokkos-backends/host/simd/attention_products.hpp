#pragma once

#include <algorithm>

#include "host/simd/hints.hpp"
#include "host/simd/pack.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

// Queries in a strip. Also the stride of every buffer that has a column for each query.
constexpr Index kStrip = 64;

// The products of one strip of queries. Sums and scores are fp32; a multiplier of bf16 pairs rounds the
// scores when they become a factor.
class StripProducts {
 public:
  StripProducts(const Multiplier& multiplier, Index most_keys, Index head_size, Buffers& buffers)
      : multiplier_(multiplier),
        left_(buffers.take(left_buffer(most_keys, std::max(head_size, kStrip)))),
        right_(buffers.take(most_keys * kStrip)) {}

  Hints& hints() { return hints_; }
  Index words(Index depth) const { return multiplier_.words(depth); }

  // A right factor that lasts for the strip, as words [depth, columns].
  Matrix<float> packed(const ops::Factor& b, Buffers& buffers) const {
    const Index stride = b.transposed ? kStrip : round_up(b.cols(), kLanes);
    const Matrix<float> to{buffers.take(words(b.rows()) * stride), words(b.rows()), b.cols(), stride};
    pack_right_factor(multiplier_, b, {to.data, stride, kTileCols});
    return to;
  }

  // Scores [keys, queries] as a right factor, until the next call.
  Matrix<const float> as_right(Matrix<float> scores) const {
    if (multiplier_.precision == Precision::fp32) return scores;
    pack_right_factor(multiplier_, ops::plain(tensor_of(scores)), {right_, kStrip, kTileCols});
    return {right_, words(scores.rows), scores.cols, kStrip};
  }

  // Converts a left factor that serves twice only once.
  ConstTensor converted(ConstTensor a, float* buffer) const {
    if (a.precision == multiplier_.precision) return a;
    const Matrix<float> to{buffer, a.rows, a.cols, padded_stride(a.cols)};
    pack_floats(a, Depth::across, false, {to.data, to.stride, kTileCols});
    return tensor_of(to);
  }

  // c = a b, or c += a b.
  HWY_INLINE void multiply(const ops::Factor& a, Matrix<const float> b, Matrix<float> c, bool accumulate) {
    const LeftFactor left = left_factor(multiplier_, a, left_);
    const Tile whole{left.data,
                     left.stride,
                     left.transposed,
                     b.data,
                     b.stride,
                     b.rows,
                     c,
                     accumulate ? c.data : nullptr,
                     c.stride,
                     hints_.waiting()};
    hints_.keep_last(multiply_tiles(multiplier_, whole).size());
  }

  // to = from^T, rounded.    from: [head size, queries]
  void store_transposed(Matrix<float> from, Tensor to) const {
    const Matrix<float> turned{left_, to.rows, to.cols, padded_stride(to.cols)};
    pack_floats(tensor_of(from), Depth::across, true, {turned.data, turned.stride, kTileCols});
    copy_rows(tensor_of(turned), to);
  }

 private:
  const Multiplier& multiplier_;
  float* left_;
  float* right_;
  Hints hints_;
};

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
