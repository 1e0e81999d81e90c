#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "core/index.hpp"

namespace lockstep {

// The elements of a row-major matrix that one rank holds, as a dense matrix of its own: some ranges of rows,
// or else one range of columns of all rows. A vector is one column. By default it is all of them.
class Selection {
 public:
  Selection() = default;
  // The ranges of `rows` ascend, and the whole matrix has `width` columns.
  Selection(std::vector<Range> rows, Range cols, Index width)
      : rows_(std::move(rows)), cols_(cols), width_(width) {}
  static Selection none() { return {{}, {0, 1}, 1}; }

  bool is_whole() const { return width_ == 0; }
  // Each row is a run of its own.
  bool is_striped() const { return cols_.size() < width_; }

  // How many of the held rows come before that row of the whole.
  Index rows_before(Index row) const {
    Index count = is_whole() ? row : 0;
    for (const Range range : rows_) count += std::clamp(row, range.begin, range.end) - range.begin;
    return count;
  }

  // These are not for a whole one.
  Index rows() const {
    Index count = 0;
    for (const Range range : rows_) count += range.size();
    return count;
  }
  Index cols() const { return cols_.size(); }
  const std::vector<Range>& row_ranges() const { return rows_; }
  Range col_range() const { return cols_; }
  Index width() const { return width_; }

  // Cuts `held`, a range of the held elements, into runs that are consecutive in the whole matrix too. Calls
  // visit(the run, the number of its first element in the whole) for each.
  template <class Visit>
  void for_each_run(Range held, const Visit& visit) const {
    if (held.empty()) return;
    if (is_whole()) return static_cast<void>(visit(held, held.begin));
    Index start = 0;
    for (const Range range : rows_) {
      const Index size = range.size() * cols();
      const Index length = is_striped() ? cols() : size;
      const Index end = std::min(held.end - start, size);
      for (Index at = std::max<Index>(held.begin - start, 0); at < end;) {
        const Index stop = std::min((at / length + 1) * length, end);
        visit(Range{start + at, start + stop},
              (range.begin + at / cols()) * width_ + cols_.begin + at % cols());
        at = stop;
      }
      start += size;
    }
  }

 private:
  std::vector<Range> rows_;
  Range cols_;
  Index width_ = 0;
};

}  // namespace lockstep
