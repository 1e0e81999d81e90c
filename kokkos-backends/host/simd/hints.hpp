#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "core/view.hpp"
#include "host/simd/tile.hpp"

// Brings matrices into cache while the multiply-add units are busy with others.
HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

// Runs of kTileCols floats to fetch, the most urgent first. What there is no room or time for is dropped.
class Hints {
 public:
  HWY_INLINE void clear() { first_ = end_ = 0; }
  HWY_INLINE void add(const float* run) {
    if (end_ < runs_.size()) runs_[end_++] = run;
  }
  // The runs that begin in column `col` of these rows, if there is a matrix.
  HWY_INLINE void add_column(Matrix<const float> matrix, Range rows, Index col) {
    for (Index r = rows.begin; r < std::min(rows.end, matrix.rows); ++r) add(&matrix(r, col));
  }
  // As many of these rows as the matrix has.
  HWY_INLINE void add_rows(Matrix<const float> matrix, Range rows) {
    for (Index col = 0; col < matrix.cols; col += kTileCols) add_column(matrix, rows, col);
  }

  HWY_INLINE std::span<const float* const> waiting() const { return {runs_.data() + first_, end_ - first_}; }
  HWY_INLINE void keep_last(std::size_t count) { first_ = end_ - count; }

 private:
  std::array<const float*, 768> runs_;
  std::size_t first_ = 0;
  std::size_t end_ = 0;
};

// Deals a matrix out to the hints of the next `tiles` tiles.
class Lookahead {
 public:
  Lookahead(Matrix<const float> matrix, Index tiles)
      : matrix_(matrix), runs_per_tile_(ceil_div(matrix.rows * ceil_div(matrix.cols, kTileCols), tiles)) {}

  HWY_INLINE void deal(Hints& hints) {
    for (Index run = 0; run < runs_per_tile_ && row_ < matrix_.rows; ++run) {
      hints.add(&matrix_(row_, col_));
      col_ += kTileCols;
      if (col_ >= matrix_.cols) {
        col_ = 0;
        ++row_;
      }
    }
  }

 private:
  Matrix<const float> matrix_;
  Index runs_per_tile_;
  Index row_ = 0;
  Index col_ = 0;
};

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
