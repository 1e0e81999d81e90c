#include <algorithm>
#include <cmath>

#include "host/simd/kernels.hpp"
#include "host/simd/pack.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// A row's mean and spread. Finding them again in the backward pass is free: the row must come into L1 anyway.
template <bool Centred>
class Statistics {
 public:
  template <class Real>
  HWY_INLINE Statistics(const Real* x, Index hidden, float epsilon) {
    if constexpr (Centred)
      mean_ = splat(sum_along(hidden, [&](auto at, Floats& sum) HWY_ATTR { sum += at.load(x); }) / hidden);
    const float squares = sum_along(hidden, [&](auto at, Floats& sum) HWY_ATTR {
      const Floats centred = at.valid_or(at.load(x) - mean_, zeros());
      sum = hn::MulAdd(centred, centred, sum);
    });
    inverse_deviation_ = splat(1 / std::sqrt(squares / hidden + epsilon));
  }

  HWY_INLINE Floats normalise(Floats x) const { return (x - mean_) * inverse_deviation_; }
  HWY_INLINE Floats inverse_deviation() const { return inverse_deviation_; }

 private:
  Floats mean_ = zeros();
  Floats inverse_deviation_;
};

// Generation may keep activations in fp32 beside weights of 16 bits.
template <bool Centred, class Real>
void forward_row(const ops::LayerNorm& norm, const Real* x, Row y, Index hidden) {
  const ConstRow gain = row_in(norm.gain, 0);
  const ConstRow bias = row_in(norm.bias, 0);
  const Statistics<Centred> statistics(x, hidden, norm.epsilon);
  for_each_vector(hidden, [&](auto at) HWY_ATTR {
    const Floats normal = statistics.normalise(at.load(x));
    const Floats factor = at.load(gain) + splat(norm.gain_offset);
    at.store(Centred ? hn::MulAdd(normal, factor, at.load(bias)) : normal * factor, y);
  });
}

template <class Real>
struct BackwardRow {
  const Real* x;
  const Real* d_y;
  const Real* d_residual;  // may be null
  Real* d_x;
};

// Also adds the row's terms to d_gain and d_bias.
template <bool Centred, class Real>
HWY_INLINE void backward_row(BackwardRow<Real> row, const ops::LayerNorm& norm, float* d_gain,
                             float* d_bias) {
  const Index hidden = norm.gain.cols;
  const Real* const gain = norm.gain.as<Real>().data;
  const Floats offset = splat(norm.gain_offset);
  const Statistics<Centred> statistics(row.x, hidden, norm.epsilon);
  const std::array<float, 2> totals =
      sums_along<2>(hidden, [&](auto at, [[maybe_unused]] Floats& sum, Floats& dot) HWY_ATTR {
        const Floats normal = statistics.normalise(at.load(row.x));
        const Floats d_y = at.load(row.d_y);
        const Floats d_normal = d_y * (at.load(gain) + offset);
        dot = hn::MulAdd(d_normal, normal, dot);
        at.store(hn::MulAdd(d_y, normal, at.load(d_gain)), d_gain);
        if constexpr (Centred) {
          sum += d_normal;
          at.store(d_y + at.load(d_bias), d_bias);
        }
      });
  const Floats mean = Centred ? splat(totals[0] / hidden) : zeros();
  const Floats along = splat(totals[1] / hidden);
  for_each_vector(hidden, [&](auto at) HWY_ATTR {
    const Floats centred = hn::MulSub(at.load(row.d_y), at.load(gain) + offset, mean);
    const Floats across = hn::NegMulAdd(statistics.normalise(at.load(row.x)), along, centred);
    const Floats residual = row.d_residual != nullptr ? at.load(row.d_residual) : zeros();
    at.store(hn::MulAdd(across, statistics.inverse_deviation(), residual), row.d_x);
  });
}

void add_chunks(Matrix<float> partial, Tensor total) {
  if (total.rows > 1) return copy_rows(tensor_of(partial), total);
  for_each_vector(partial.cols, [&](auto at) HWY_ATTR {
    Floats sum = zeros();
    for (Index chunk = 0; chunk < partial.rows; ++chunk) sum += at.load(partial.row(chunk));
    at.store(sum, row_in(total, 0));
  });
}

}  // namespace

void Kernels::layer_norm_forward(const ops::LayerNorm& norm, ConstTensor x, Tensor y) const {
  workers_.run_pieces("host::layer_norm::forward", x.rows, ops::kNormChunkRows, [&](Range rows) HWY_ATTR {
    with_storage_type(x.precision, [&]<class Real>(Real /*zero*/) HWY_ATTR {
      const auto row_pass = norm.centred ? forward_row<true, Real> : forward_row<false, Real>;
      for (Index t = rows.begin; t < rows.end; ++t) {
        for (Index h = 0; h < x.cols; h += norm.gain.cols)
          row_pass(norm, &x.as<Real>()(t, h), row_in(y, t, h), norm.gain.cols);
      }
    });
  });
}

void Kernels::layer_norm_backward(const ops::LayerNorm& norm, ConstTensor x, ConstTensor d_y,
                                  ConstTensor d_residual, const ops::LayerNormGradients& d,
                                  Vector<float> scratch) const {
  const Index hidden = norm.gain.cols;
  const Matrix<float> partial{scratch.data, ceil_div(x.rows, ops::kNormChunkRows), 2 * hidden, 2 * hidden};
  workers_.run_pieces("host::layer_norm::backward", x.rows, ops::kNormChunkRows, [&](Range rows) HWY_ATTR {
    float* const sums = partial.row(rows.begin / ops::kNormChunkRows);
    std::fill_n(sums, 2 * hidden, 0.0F);
    with_storage_type(x.precision, [&]<class Real>(Real /*zero*/) HWY_ATTR {
      for (Index t = rows.begin; t < rows.end; ++t) {
        for (Index h = 0; h < x.cols; h += hidden) {
          const BackwardRow<Real> row{&x.as<Real>()(t, h), &d_y.as<Real>()(t, h),
                                      d_residual.empty() ? nullptr : &d_residual.as<Real>()(t, h),
                                      &d.x.as<Real>()(t, h)};
          norm.centred ? backward_row<true>(row, norm, sums, sums + hidden)
                       : backward_row<false>(row, norm, sums, nullptr);
        }
      }
    });
  });
  if (d.gain.empty() && d.bias.empty()) return;
  workers_.run_pieces("host::layer_norm::backward_weights", hidden, 2 * kLineFloats, [&](Range cols) {
    if (!d.gain.empty()) add_chunks(partial.slice_cols(cols), d.gain.slice_cols(cols));
    if (!d.bias.empty())
      add_chunks(partial.slice_cols({hidden + cols.begin, hidden + cols.end}), d.bias.slice_cols(cols));
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
