#include <algorithm>
#include <array>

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

// In these, `target` counts from the row's beginning, and may lie outside it.
//
// Only the first pass waits for memory, and less so because the second fetches the next row. `weights` gets
// the exponentials. It may be the row, or null.
template <class Real>
ops::LogitSummary summarise_row(const Real* row, Index count, Index target, const Real* next_row,
                                float* weights) {
  const float top = largest_in(row, count);
  const float at_target = target >= 0 && target < count ? static_cast<float>(row[target]) : 0;
  const float sum = sum_along(count, [&](auto at, Floats& sums) HWY_ATTR {
    prefetch_to_l2(next_row + at.column);
    const Floats weight = softmax_weight(at.load(row), top);
    sums += at.valid_or(weight, zeros());
    if (weights != nullptr) at.store(weight, weights);
  });
  return {top, sum, at_target};
}

// Of one token's logits.
class LogitGradient {
 public:
  LogitGradient(const ops::LogitSummary& whole, float scale, float cap, float z_loss)
      : whole_(whole),
        scale_(scale),
        cap_(cap),
        factor_(scale * ops::softmax_factor(whole, z_loss) / whole.sum) {}

  // For a part whose largest logit is `top`. Its `weights`, which save the exponentials, may be null.
  template <class Real>
  void write(Real* row, Index count, Index target, float top, const float* weights) const {
    const Floats factor = splat(factor_at(top));
    const Floats inverse_cap = splat(cap_ > 0 ? 1 / cap_ : 0);
    if (weights != nullptr) {
      for_each_vector(count, [&](auto at) HWY_ATTR { at.store(at.load(weights) * factor, row); });
    } else {
      for_each_vector(count, [&](auto at) HWY_ATTR {
        const Floats logits = at.load(row);
        const Floats share = logits * inverse_cap;
        at.store(softmax_weight(logits, top) * factor * hn::NegMulAdd(share, share, splat(1)), row);
      });
    }
    if (target >= 0 && target < count)
      row[target] = Real((factor_at(whole_.at_target) - scale_) * ops::slope_of_cap(whole_.at_target, cap_));
  }

 private:
  float factor_at(float logit) const { return factor_ * math::exp(logit - whole_.largest); }

  ops::LogitSummary whole_;
  float scale_, cap_, factor_;
};

template <class Real>
float cross_entropy_row(Real* row, Index vocabulary, ops::SumParts parts, Index target, float scale,
                        float* weights, const Real* next_row) {
  if (target < 0) {
    std::fill_n(row, vocabulary, Real(0));
    return 0;
  }
  const auto part = [&](Index number) {
    return ops::part_of_sum(vocabulary, parts.count, number, parts.grain);
  };
  const auto weights_of = [&](Range cols) { return weights == nullptr ? nullptr : weights + cols.begin; };
  std::array<ops::LogitSummary, ops::kMostParts> summaries{};
  for (Index number = 0; number < parts.count; ++number) {
    const Range cols = part(number);
    summaries[number] = summarise_row<Real>(row + cols.begin, cols.size(), target - cols.begin,
                                            next_row + cols.begin, weights_of(cols));
  }
  const ops::LogitSummary whole = ops::join_summaries({summaries.data(), parts.count, 1, 1}, 0);
  const LogitGradient gradient(whole, scale, /*cap=*/0, /*z_loss=*/0);
  for (Index number = 0; number < parts.count; ++number) {
    const Range cols = part(number);
    gradient.write(row + cols.begin, cols.size(), target - cols.begin, summaries[number].largest,
                   weights_of(cols));
  }
  return ops::loss_of(whole);
}

}  // namespace

void Kernels::cross_entropy(Tensor logits, ops::SumParts parts, ops::TokenIds targets, float scale,
                            Vector<float> losses) const {
  workers_.run("host::cross_entropy", logits.rows, [&](Index t, float* scratch) {
    float* weights = logits.cols <= kScratchFloats ? scratch : nullptr;
    if (logits.precision == Precision::fp32) weights = logits.as<float>().row(t);
    losses[t] = with_storage_type(logits.precision, [&]<class Real>(Real /*zero*/) {
      const Matrix<Real> rows = logits.as<Real>();
      return cross_entropy_row(rows.row(t), rows.cols, parts, targets[t], scale, weights,
                               rows.row(std::min(t + 1, rows.rows - 1)));
    });
  });
}

void Kernels::summarise_logits(const ops::LogitPart& part, Vector<ops::LogitSummary> summaries) const {
  workers_.run("host::cross_entropy::summarise", part.logits.rows, [&](Index t, float* /*scratch*/) {
    summaries[t] = with_storage_type(part.logits.precision, [&]<class Real>(Real /*zero*/) {
      const Matrix<Real> rows = part.logits.as<Real>();
      return summarise_row<Real>(rows.row(t), rows.cols, part.targets[t] - part.first_id,
                                 rows.row(std::min(t + 1, rows.rows - 1)), nullptr);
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
      if (!counts) return static_cast<void>(std::fill_n(row, part.logits.cols, Real(0)));
      LogitGradient(whole, scale, part.cap, part.z_loss)
          .write(row, part.logits.cols, part.targets[t] - part.first_id, of_all_parts(part.number, t).largest,
                 nullptr);
    });
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
