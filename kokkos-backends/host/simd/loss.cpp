#include <algorithm>
#include <cmath>

#include "host/simd/functions.hpp"
#include "host/simd/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

template <class Real>
HWY_INLINE float largest_in(const Real* row, Index count) {
  Floats largest = splat(row[0]);
  for_each_vector(count,
                  [&](auto at) HWY_ATTR { largest = hn::Max(largest, at.valid_or(at.load(row), largest)); });
  return max_of(largest);
}

HWY_INLINE Floats softmax_weight(Floats logits, float largest) {
  return exp2((logits - splat(largest)) * splat(ops::kLog2E));
}

// Only the first pass waits for memory, and less so because the second fetches the next row.
// `weights` keeps the exponentials in fp32, and may be the row.
template <class Real>
float cross_entropy_row(Real* row, Index vocabulary, Index target, float scale, float* weights,
                        const Real* next_row) {
  if (target < 0) {
    std::fill_n(row, vocabulary, Real(0));
    return 0;
  }
  const float top = largest_in(row, vocabulary);
  const float margin = top - row[target];

  Floats sums = zeros();
  for_each_vector(vocabulary, [&](auto at) HWY_ATTR {
    prefetch_to_l2(next_row + at.column);
    const Floats weight = softmax_weight(at.load(row), top);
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

// In these two, `target` counts from the row's beginning, and may lie outside it.
template <class Real>
ops::LogitSummary summarise_row(const Real* row, Index count, Index target, const Real* next_row) {
  const float top = largest_in(row, count);
  Floats sums = zeros();
  for_each_vector(count, [&](auto at) HWY_ATTR {
    prefetch_to_l2(next_row + at.column);
    sums += at.valid_or(softmax_weight(at.load(row), top), zeros());
  });
  return {top, sum_of(sums), target >= 0 && target < count ? static_cast<float>(row[target]) : 0};
}

template <class Real>
void write_gradient(Real* row, Index count, Index target, const ops::LogitSummary& whole, float scale,
                    float cap, float z_loss) {
  const float factor = scale * ops::softmax_factor(whole, z_loss) / whole.sum;
  const Floats inverse_cap = splat(cap > 0 ? 1 / cap : 0);
  for_each_vector(count, [&](auto at) HWY_ATTR {
    const Floats logits = at.load(row);
    const Floats share = logits * inverse_cap;
    at.store(softmax_weight(logits, whole.largest) * splat(factor) * hn::NegMulAdd(share, share, splat(1)),
             row);
  });
  if (target < 0 || target >= count) return;
  row[target] = Real((std::exp(whole.at_target - whole.largest) * factor - scale) *
                     ops::slope_of_cap(whole.at_target, cap));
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

void Kernels::summarise_logits(const ops::LogitPart& part, Vector<ops::LogitSummary> summaries) const {
  workers_.run("host::cross_entropy::summarise", part.logits.rows, [&](Index t, float* /*scratch*/) {
    summaries[t] = with_storage_type(part.logits.precision, [&]<class Real>(Real /*zero*/) {
      const Matrix<Real> rows = part.logits.as<Real>();
      return summarise_row<Real>(rows.row(t), rows.cols, part.targets[t] - part.first_id,
                                 rows.row(std::min(t + 1, rows.rows - 1)));
    });
  });
}

void Kernels::finish_cross_entropy(const ops::LogitPart& part, Matrix<const ops::LogitSummary> of_all_parts,
                                   float scale, Vector<float> losses) const {
  workers_.run("host::cross_entropy::finish", part.logits.rows, [&](Index t, float* /*scratch*/) {
    const bool counts = part.targets[t] >= 0;
    const ops::LogitSummary whole = ops::join_summaries(of_all_parts, t);
    losses[t] = counts ? ops::loss_of(whole) : 0;
    with_storage_type(part.logits.precision, [&]<class Real>(Real /*zero*/) {
      Real* const row = part.logits.as<Real>().row(t);
      if (counts)
        return write_gradient(row, part.logits.cols, part.targets[t] - part.first_id, whole, scale, part.cap,
                              part.z_loss);
      std::fill_n(row, part.logits.cols, Real(0));
    });
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
