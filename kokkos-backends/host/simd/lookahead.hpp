#pragma once

#include "core/view.hpp"
#include "host/simd/vectors.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

// Brings a matrix into cache a few lines at a time, while the multiply-add units are busy with another.
class Lookahead {
 public:
  Lookahead(Matrix<const float> matrix, Index calls)
      : matrix_(matrix), lines_per_call_(ceil_div(matrix.rows * ceil_div(matrix.cols, kLineFloats), calls)) {}

  HWY_INLINE void advance() {
    for (Index line = 0; line < lines_per_call_ && row_ < matrix_.rows; ++line) {
      prefetch_to_l2(&matrix_(row_, col_));
      col_ += kLineFloats;
      if (col_ >= matrix_.cols) {
        col_ = 0;
        ++row_;
      }
    }
  }

 private:
  Matrix<const float> matrix_;
  Index lines_per_call_;
  Index row_ = 0;
  Index col_ = 0;
};

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
