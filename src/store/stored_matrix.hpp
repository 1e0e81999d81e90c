#pragma once

#include <memory>

#include "core/file.hpp"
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

  StoredMatrix transposed() const { return {file, offset, precision, cols, rows, !by_columns}; }
  // Of one that is stored by rows, or else all of them.
  StoredMatrix slice_rows(Range range) const {
    return {file,      offset + range.begin * cols * bytes_per_element(precision),
            precision, range.size(),
            cols,      by_columns};
  }
};

// Fills `to`, in host memory, with the block that begins at (first_row, first_col). It reads no other bytes,
// and converts through a buffer of at most 1 MiB. Throws InputError if the file has shrunk, and
// std::overflow_error for a finite value that would become infinite.
void read_block(const StoredMatrix& matrix, Index first_row, Index first_col, Tensor to);

// In host memory, with that same check.
void convert(ConstTensor from, Tensor to, bool transpose);

}  // namespace lockstep::store
