#pragma once

#include "ops/kernels.hpp"

// Kernels that are no ops: what a library's product or attention leaves undone.
namespace lockstep::portable {

// Applies `bias`, which may be empty, and the epilogue to `out`, which holds the bare product.
void finish_product(ops::Target target, Tensor out, ConstTensor bias, const ops::Epilogue& epilogue);

// Row r of `sums` is the sum of the r-th `each` rows of `terms`.
void sum_rows(ops::Target target, ConstTensor terms, Index each, Tensor sums);

// The same for `count` dense terms in the shape of `sum`, which is dense too.
inline void sum_pieces(ops::Target target, Vector<float> terms, Index count, Tensor sum) {
  const Index size = sum.rows * sum.cols;
  sum_rows(target, dense_tensor(row_of(terms).data, Precision::fp32, count, size), count,
           dense_tensor(sum.data, sum.precision, 1, size));
}

void clear(ops::Target target, Tensor x);
void scale(Vector<const float> from, float factor, Vector<float> to);

// Unlike a copy from the host, it cannot wait for the device.
void fill(Vector<std::int64_t> values, std::int64_t value);

}  // namespace lockstep::portable
