#include "store/stored_matrix.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "store/mxfp4.hpp"
#include "store/read_at.hpp"

namespace lockstep::store {
namespace {

constexpr Index kTileBytes = Index{2} << 20;
// Data sieving: a block that has at least this part of each row is read with the gaps between its rows.
constexpr Index kNarrowestSieved = 16;
// While transposing, this many rows of a tile are read side by side, and stay in the cache.
constexpr Index kTransposedRows = 64;

void read_bytes(const File& file, Index offset, std::span<std::byte> to) try {
  read_at(file, offset, to);
} catch (const Damage&) {
  throw InputError(fmt::format("{} was truncated while it was read; try again once nothing writes to it",
                               file.path().string()));
}

// The matrix is stored by rows, and in the precision of `to`. With `sieves`, that has the file's stride.
void read_unchanged(const StoredMatrix& matrix, Index first_row, Index first_col, Tensor to, bool sieves) {
  const Index bytes = bytes_per_element(matrix.precision);
  const Index rows_at_once = sieves || (to.cols == matrix.cols && to.stride == to.cols) ? to.rows : 1;
  const Index length = (rows_at_once - 1) * to.stride + to.cols;
  for (Index row = 0; row < to.rows; row += rows_at_once) {
    read_bytes(*matrix.file, matrix.offset + ((first_row + row) * matrix.cols + first_col) * bytes,
               {to.data + row * to.stride * bytes, static_cast<std::size_t>(length * bytes)});
  }
}

template <class To, class From>
To converted(From element) {
  if constexpr (std::is_same_v<To, From>) {
    return element;
  } else {
    const float value = element;
    const auto result = static_cast<To>(value);
    if (sizeof(To) < sizeof(float) && std::isinf(static_cast<float>(result)) && std::isfinite(value))
      throw std::overflow_error(fmt::to_string(value));
    return result;
  }
}

template <class From, class To>
void convert(Matrix<const From> from, Matrix<To> to, bool transpose) {
  if (!transpose) {
    for (Index r = 0; r < to.rows; ++r)
      std::transform(from.row(r), from.row(r) + to.cols, to.row(r), converted<To, From>);
    return;
  }
  for (Index first = 0; first < to.cols; first += kTransposedRows) {
    const Index end = std::min(first + kTransposedRows, to.cols);
    for (Index r = 0; r < to.rows; ++r) {
      for (Index c = first; c < end; ++c) to(r, c) = converted<To>(from(c, r));
    }
  }
}

// Calls visit(some of the block's rows), so that those have few enough elements at `each` a row.
void for_each_band(Index rows, Index each, const std::function<void(Range)>& visit) {
  const Index band = std::max<Index>(kTileBytes / Index{sizeof(float)} / each, 1);
  for (Index number = 0; number < ceil_div(rows, band); ++number) visit(piece_of(rows, band, number));
}

void read_interleaved(const StoredMatrix& matrix, Index first_row, Index first_col, Tensor to) {
  StoredMatrix all = matrix;
  all.rows *= std::exchange(all.interleaved, 1);
  std::vector<float> buffer;
  for_each_band(to.rows, matrix.interleaved * to.cols, [&](Range band) {
    buffer.resize(band.size() * matrix.interleaved * to.cols);
    std::byte* const bytes = std::as_writable_bytes(std::span(buffer)).data();
    read_block(all, (first_row + band.begin) * matrix.interleaved, first_col,
               dense_tensor(bytes, Precision::fp32, band.size() * matrix.interleaved, to.cols));
    const Tensor turns = dense_tensor(bytes, Precision::fp32, band.size(), matrix.interleaved * to.cols);
    store::convert(turns.slice_cols(piece_of(turns.cols, to.cols, matrix.turn)), to.slice_rows(band),
                   /*transpose=*/false);
  });
}

void read_mxfp4(const StoredMatrix& matrix, Index first_row, Index first_col, Tensor to) {
  std::vector<std::byte> codes, scales;
  std::vector<float> row(to.cols);
  for_each_band(to.rows, matrix.cols, [&](Range band) {
    const StoredMatrix some = matrix.slice_rows({first_row + band.begin, first_row + band.end});
    codes.resize(some.rows * some.cols / 2);
    scales.resize(some.rows * some.cols / mxfp4::kBlock);
    read_bytes(*some.file, some.offset, codes);
    read_bytes(*some.scales_file, some.scales_offset, scales);
    for (Index r = 0; r < some.rows; ++r) {
      for (Index c = 0; c < to.cols; ++c) row[c] = mxfp4::value(codes, scales, r * some.cols + first_col + c);
      store::convert(row_of(Vector<float>{row.data(), to.cols}),
                     to.slice_rows({band.begin + r, band.begin + r + 1}), /*transpose=*/false);
    }
  });
}

}  // namespace

StoredMatrix StoredMatrix::slice_rows(Range range) const {
  StoredMatrix slice = *this;
  slice.rows = range.size();
  slice.offset += scales_file ? range.begin * cols / 2 : range.begin * cols * bytes_per_element(precision);
  slice.scales_offset += range.begin * cols / mxfp4::kBlock;
  return slice;
}

Index StoredMatrix::bytes() const {
  return scales_file ? rows * cols / 2 + rows * cols / mxfp4::kBlock
                     : rows * cols * bytes_per_element(precision);
}

void convert(ConstTensor from, Tensor to, bool transpose) {
  with_storage_type(from.precision, [&]<class From>(From /*zero*/) {
    with_storage_type(to.precision,
                      [&]<class To>(To /*zero*/) { convert(from.as<From>(), to.as<To>(), transpose); });
  });
}

void read_block(const StoredMatrix& matrix, Index first_row, Index first_col, Tensor to) {
  if (to.rows == 0 || to.cols == 0) return;
  if (matrix.interleaved > 1) return read_interleaved(matrix, first_row, first_col, to);
  if (matrix.scales_file) return read_mxfp4(matrix, first_row, first_col, to);
  const bool transpose = matrix.by_columns;
  // From here on, rows and columns are the file's.
  const StoredMatrix stored = transpose ? matrix.transposed() : matrix;
  if (transpose) std::swap(first_row, first_col);
  const Index rows = transpose ? to.cols : to.rows;
  const Index cols = transpose ? to.rows : to.cols;
  const Index tile_elements = kTileBytes / bytes_per_element(stored.precision);
  const bool sieves =
      rows > 1 && cols < stored.cols && stored.cols <= std::min(kNarrowestSieved * cols, tile_elements);
  if (!transpose && !sieves && stored.precision == to.precision)
    return read_unchanged(stored, first_row, first_col, to, sieves);

  const Index tile_cols = std::min(cols, tile_elements);
  const Index stride = sieves ? stored.cols : tile_cols;
  const Index tile_rows = std::min(rows, tile_elements / stride);
  std::vector<std::byte> buffer(tile_rows * stride * bytes_per_element(stored.precision));
  for (Index i = 0; i < ceil_div(rows, tile_rows); ++i) {
    for (Index j = 0; j < ceil_div(cols, tile_cols); ++j) {
      const Range down = piece_of(rows, tile_rows, i);
      const Range across = piece_of(cols, tile_cols, j);
      const Tensor tile{buffer.data(), stored.precision, down.size(), across.size(), stride};
      read_unchanged(stored, first_row + down.begin, first_col + across.begin, tile, sieves);
      convert(tile,
              transpose ? to.slice_rows(across).slice_cols(down) : to.slice_rows(down).slice_cols(across),
              transpose);
    }
  }
}

void for_each_block(const Selection& held, Index width, Range elements, Precision precision, std::byte* to,
                    const std::function<void(Index, Index, Tensor)>& visit) {
  const Range cols = held.is_striped() ? held.col_range() : Range{0, width};
  // Into the end of a row, whole rows, and the beginning of one. `first` counts only those columns.
  const auto cut = [&](Range run, Index first) {
    for (const Index end = first + run.size(); first < end;) {
      const Index col = first % cols.size();
      const Index length = std::min(end - first, cols.size() - col);
      const Index rows = length == cols.size() ? (end - first) / length : 1;
      visit(first / cols.size(), cols.begin + col, dense_tensor(to, precision, rows, length));
      first += rows * length;
      to += rows * length * bytes_per_element(precision);
    }
  };
  held.is_striped() ? cut(elements, elements.begin) : held.for_each_run(elements, cut);
}

}  // namespace lockstep::store
