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
  // Room for up to `count` more runs, which the caller fills.
  HWY_INLINE std::span<Hint> extend(Index count) {
    const std::span<Hint> room(runs_.data() + end_, std::min<std::size_t>(count, runs_.size() - end_));
    end_ += room.size();
    return room;
  }
  // From left to right, as tiles come to them.
  HWY_INLINE void add(ConstTensor tensor) {
    const Matrix<const std::byte> matrix = bytes_of(tensor);
    for (Index col = 0; col < matrix.cols; col += kRunBytes) {
      Index row = 0;
      for (Hint& place : extend(matrix.rows)) place = &matrix(row++, col);
    }
  }
  // As many of these rows as the tensor has.
  HWY_INLINE void add_rows(ConstTensor tensor, Range rows) {
    rows.end = std::min(rows.end, tensor.rows);
    if (!rows.empty()) add(tensor.slice_rows(rows));
  }

  HWY_INLINE std::span<const Hint> waiting() const { return {runs_.data() + first_, end_ - first_}; }
  HWY_INLINE void keep_last(std::size_t count) { first_ = end_ - count; }

 private:
  std::array<Hint, 768> runs_;
  std::size_t first_ = 0;
  std::size_t end_ = 0;
};

// Spreads a matrix over the hints in this many turns.
class Lookahead {
 public:
  Lookahead(ConstTensor tensor, Index turns)
      : matrix_(bytes_of(tensor)),
        runs_left_(matrix_.rows * ceil_div(matrix_.cols, kRunBytes)),
        runs_per_turn_(ceil_div(runs_left_, turns)) {}

  // It works on copies, which stay in registers.
  HWY_INLINE void issue(Hints& hints) {
    const std::span<Hint> room = hints.extend(std::min(runs_per_turn_, runs_left_));
    Matrix<const std::byte> rest = matrix_;
    Index col = col_;
    for (Hint& place : room) {
      place = rest.data + col;
      col += kRunBytes;
      rest.data += col < rest.cols ? 0 : rest.stride;
      col = col < rest.cols ? col : 0;
    }
    matrix_.data = rest.data;
    col_ = col;
    runs_left_ -= std::ssize(room);
  }

 private:
  Matrix<const std::byte> matrix_;  // from the next run's row on
  Index runs_left_;
  Index runs_per_turn_;
  Index col_ = 0;
};

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
