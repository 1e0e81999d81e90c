
#include <algorithm>

#include "host/simd/epilogue.hpp"
#include "host/simd/gemm.hpp"
#include "host/simd/pack.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// The fewest that keep two threads out of one cache line of a 16-bit output.
constexpr Index kRunCols = 32;

void stream_columns(const ops::Product& product, const Multiplier& multiplier, Range cols, float* scratch) {
  const Index rows = product.out.rows;
  const Matrix<float> sums{scratch, rows, kRunCols, kRunCols};
  float* const packed_a = scratch + rows * kRunCols;
  // Adding minus zero changes no number, not even zero's sign.
  const ConstRow bias = row_in(product.bias, 0, cols.begin);
  for (Index r = 0; r < rows; ++r) {
    for_each_vector(kRunCols, [&](auto at) HWY_ATTR {
      at.store(product.bias.empty() ? splat(-0.0F) : at.load(bias), sums.row(r));
    });
  }

  const ConstTensor b = product.b.matrix;
  const Partition slices = slices_of({0, product.a.cols()}, multiplier);
  for (Index col = 0; col < kRunCols; col += kLanes) {
    for (Index number = 0; number < slices.count(); ++number) {
      const Range slice = slices[number];
      // In fp32 one chain keeps up with the memory.
      const bool has_twin = rows == 1 && b.precision != Precision::fp32 && number + 1 < slices.count() &&
                            slices[number + 1].size() == slice.size();
      number += has_twin ? 1 : 0;
      const ConstTensor of_a = product.a.matrix.slice_cols({slice.begin, slices[number].end});
      const LeftFactor a = left_factor(multiplier, ops::plain(of_a), packed_a);
      multiplier.stream({.a = a.data,
                         .a_stride = a.stride,
                         .b = row_in(b, cols.begin + col).data,
                         .b_stride_bytes = b.stride * bytes_per_element(b.precision),
                         .b_precision = b.precision,
                         .depth = {multiplier.words(slice.begin), multiplier.words(slice.end)},
                         .c = sums.slice_cols({col, col + kLanes}),
                         .has_twin = has_twin});
    }
  }
  Finish(product).apply(sums, {0, rows}, cols);
}

void stream_part(const ops::Product& product, const Multiplier& multiplier, Part part, float* scratch) {
  const Index cols = product.out.cols;
  const Range runs = share_of(cols / kRunCols, part.count, part.number);
  for (Index run = runs.begin; run < runs.end; ++run)
    stream_columns(product, multiplier, piece_of(cols, kRunCols, run), scratch);
}

Range last_columns(const ops::Product& product) {
  return {product.out.cols / kRunCols * kRunCols, product.out.cols};
}

}  // namespace

bool has_few_rows(const ops::Product& product, const Multiplier& multiplier) {
  return product.out.rows <= kMostStreamedRows && multiplier.stream != nullptr && !product.a.transposed &&
         product.b.transposed && !product.accumulate && product.more.empty() && product.parts.count == 1 &&
         product.a.cols() % (kLanes * multiplier.per_word()) == 0 &&
         product.b.matrix.stride % multiplier.per_word() == 0;
}

void multiply_few_rows(const ops::Product& product, const Multiplier& multiplier, const Workers& workers) {
  // Taking a task stalls the stream of loads, so a small matrix has just one for each thread.
  constexpr Index kTaskBytes = Index{512} << 10;
  const ConstTensor b = product.b.matrix;
  const Index turns =
      ceil_div(b.rows * b.cols * bytes_per_element(b.precision), workers.count() * kTaskBytes);
  const Index tasks = std::min(workers.count() * turns, b.rows / kRunCols);
  workers.run("host::matmul::few_rows", tasks, [&](Index task, float* scratch) {
    stream_part(product, multiplier, {task, tasks}, scratch);
  });
  if (last_columns(product).empty()) return;
  workers.run_long("host::matmul::last_columns", 1, [&](Index /*task*/, Worker& worker) {
    multiply_block(product, multiplier, {0, product.out.rows}, last_columns(product), workers, worker);
  });
}

void multiply_few_rows(const ops::Product& product, const Multiplier& multiplier, Part part,
                       const Workers& workers, Worker& worker) {
  stream_part(product, multiplier, part, worker.scratch());
  if (part.number == 0 && !last_columns(product).empty())
    multiply_block(product, multiplier, {0, product.out.rows}, last_columns(product), workers, worker);
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
