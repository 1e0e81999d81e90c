#pragma once

#include <functional>
#include <memory>

#include "core/file.hpp"
#include "core/selection.hpp"
#include "core/view.hpp"

namespace lockstep::store {

// A matrix whose elements lie in a file in one piece. A vector is one column.
struct StoredMatrix {
  std::shared_ptr<const File> file;
  Index offset = 0;
  Precision precision = Precision::fp32;
  Index rows = 0;
  Index cols = 0;
  bool by_columns = false;  // the file holds one column after another, as GPT-2's do
  // Its rows take turns with those of so many matrices in all, and are that one of each turn.
  Index interleaved = 1, turn = 0;
  // With these its elements are MXFP4 codes, which `precision` holds exactly.
  std::shared_ptr<const File> scales_file;
  Index scales_offset = 0;

  StoredMatrix transposed() const { return {file, offset, precision, cols, rows, !by_columns}; }
  // Of one that is not interleaved. If it is stored by columns, they must be one of the matrices of a stack.
  StoredMatrix slice_rows(Range range) const;
  Index bytes() const;
};

// Fills `to`, in host memory, with the block that begins at (first_row, first_col). It reads no bytes before
// or after the block, and takes a buffer of at most 2 MiB. Throws InputError if the file has shrunk, and
// std::overflow_error for a finite value that would become infinite.
void read_block(const StoredMatrix& matrix, Index first_row, Index first_col, Tensor to);

// Cuts some of the `held` elements of a matrix with `width` columns into few blocks, whose values lie one
// after the other from `to` on.
void for_each_block(const Selection& held, Index width, Range elements, Precision precision, std::byte* to,
                    const std::function<void(Index first_row, Index first_col, Tensor block)>& visit);

// In host memory, with read_block's check for overflow.
void convert(ConstTensor from, Tensor to, bool transpose);

}  // namespace lockstep::store
