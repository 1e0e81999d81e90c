#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "core/view.hpp"
#include "host/simd/tile.hpp"

// Brings matrices into cache while the multiply-add units are busy with others.
HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

constexpr Index kRunBytes = kTileCols * sizeof(float);

HWY_INLINE Matrix<const std::byte> bytes_of(ConstTensor tensor) {
  const Index element = bytes_per_element(tensor.precision);
  return {tensor.data, tensor.rows, tensor.cols * element, tensor.stride * element};
}

// Runs of kRunBytes to fetch, the most urgent first. What there is no room or time for is dropped.
class Hints {
 public:
  HWY_INLINE void clear() { first_ = end_ = 0; }
  HWY_INLINE void add(Hint run) {
    if (end_ < runs_.size()) runs_[end_++] = run;
  }
  // The run with this number in each row, if the rows are that long.
  HWY_INLINE void add_run(Matrix<const std::byte> matrix, Index number) {
    if (number * kRunBytes >= matrix.cols) return;
    for (Index r = 0; r < matrix.rows; ++r) add(&matrix(r, number * kRunBytes));
  }
  // As many of these rows as the tensor has.
  HWY_INLINE void add_rows(ConstTensor tensor, Range rows) {
    const Matrix<const std::byte> matrix = bytes_of(tensor);
    for (Index col = 0; col < matrix.cols; col += kRunBytes) {
      for (Index r = rows.begin; r < std::min(rows.end, matrix.rows); ++r) add(&matrix(r, col));
    }
  }

  HWY_INLINE std::span<const Hint> waiting() const { return {runs_.data() + first_, end_ - first_}; }
  HWY_INLINE void keep_last(std::size_t count) { first_ = end_ - count; }

 private:
  std::array<Hint, 768> runs_;
  std::size_t first_ = 0;
  std::size_t end_ = 0;
};

// Deals a matrix out to the hints of the next `tiles` tiles.
class Lookahead {
 public:
  Lookahead(ConstTensor tensor, Index tiles)
      : matrix_(bytes_of(tensor)),
        runs_per_tile_(ceil_div(matrix_.rows * ceil_div(matrix_.cols, kRunBytes), tiles)) {}

  HWY_INLINE void deal(Hints& hints) {
    for (Index run = 0; run < runs_per_tile_ && row_ < matrix_.rows; ++run) {
      hints.add(&matrix_(row_, col_));
      col_ += kRunBytes;
      if (col_ >= matrix_.cols) {
        col_ = 0;
        ++row_;
      }
    }
  }

 private:
  Matrix<const std::byte> matrix_;
  Index runs_per_tile_;
  Index row_ = 0;
  Index col_ = 0;
};

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
