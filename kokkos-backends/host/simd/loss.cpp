#include <algorithm>
#include <cmath>

#include "host/simd/functions.hpp"
#include "host/simd/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// Only the first pass waits for memory, and less so because the second fetches the next row.
// `weights` keeps the exponentials in fp32, and may be the row.
template <class Real>
float cross_entropy_row(Real* row, Index vocabulary, Index target, float scale, float* weights,
                        const Real* next_row) {
  if (target < 0) {
    std::fill_n(row, vocabulary, Real(0));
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
    at.store(weight, weights);
  });
  const float sum = sum_of(sums);

  const float factor = scale / sum;
  const float at_target = weights[target] * factor - scale;
  for_each_vector(vocabulary, [&](auto at) HWY_ATTR { at.store(at.load(weights) * splat(factor), row); });
  row[target] = Real(at_target);
  return std::log(sum) + margin;
}

}  // namespace

void Kernels::cross_entropy(Tensor logits, ops::TokenIds targets, float scale, Vector<float> losses) const {
  const bool in_place = logits.precision == Precision::fp32;
  if (!in_place && logits.cols > kScratchFloats)
    return portable::Kernels::cross_entropy(logits, targets, scale, losses);
  workers_.run("host::cross_entropy", logits.rows, [&](Index t, float* scratch) {
    float* const weights = in_place ? logits.as<float>().row(t) : scratch;
    losses[t] = with_storage_type(logits.precision, [&]<class Real>(Real /*zero*/) {
      const Matrix<Real> rows = logits.as<Real>();
      return cross_entropy_row(rows.row(t), rows.cols, targets[t], scale, weights,
                               rows.row(std::min(t + 1, rows.rows - 1)));
    });
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
