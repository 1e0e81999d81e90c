#include <algorithm>
#include <cmath>

#include "host/simd/functions.hpp"
#include "host/simd/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// Only the first pass waits for memory, and less so because the second fetches the next row.
float cross_entropy_row(float* row, Index vocabulary, Index target, float scale, const float* next_row) {
  if (target < 0) {
    std::fill_n(row, vocabulary, 0.0F);
    return 0;
  }
  Floats largest = splat(row[0]);
  for_each_vector(vocabulary,
                  [&](auto at) HWY_ATTR { largest = hn::Max(largest, at.valid_or(at.load(row), largest)); });
  const float top = max_of(largest);
  const float margin = top - row[target];

  Floats sums = zeros();
  for_each_vector(vocabulary, [&](auto at) HWY_ATTR {
    prefetch_to_l2(next_row + at.column);
    const Floats weight = exp2((at.load(row) - splat(top)) * splat(ops::kLog2E));
    sums += at.valid_or(weight, zeros());
    at.store(weight, row);
  });
  const float sum = sum_of(sums);

  const Floats factor = splat(scale / sum);
  for_each_vector(vocabulary, [&](auto at) HWY_ATTR { at.store(at.load(row) * factor, row); });
  row[target] -= scale;
  return std::log(sum) + margin;
}

}  // namespace

void Kernels::cross_entropy(Tensor logits, ops::TokenIds targets, float scale, Vector<float> losses) const {
  const Matrix<float> rows = logits.as<float>();
  workers_.run("host::cross_entropy", rows.rows, [&](Index t, float* /*scratch*/) {
    losses[t] =
        cross_entropy_row(rows.row(t), rows.cols, targets[t], scale, rows.row(t + 1 < rows.rows ? t + 1 : t));
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
