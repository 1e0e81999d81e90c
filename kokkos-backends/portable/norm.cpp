#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

struct Statistics {
  float mean;
  float inverse_deviation;

  KOKKOS_FUNCTION float normalise(float x) const { return (x - mean) * inverse_deviation; }
};

template <class Real>
KOKKOS_INLINE_FUNCTION Statistics statistics(const Team& team, const Real* x, Index hidden, float epsilon,
                                             bool centred) {
  const float mean = centred ? team_sum(team, hidden, [&](Index h) { return float(x[h]); }) / hidden : 0;
  const float squares = team_sum(team, hidden, [&](Index h) { return (x[h] - mean) * (x[h] - mean); });
  return {mean, 1 / std::sqrt(squares / hidden + epsilon)};
}

template <class Real>
void forward(const ops::LayerNorm& norm, Matrix<const Real> x, Matrix<Real> y) {
  const Real* gain = norm.gain.as<Real>().data;
  const Real* bias = norm.bias.as<Real>().data;
  const float epsilon = norm.epsilon;
  const bool centred = norm.centred;
  Kokkos::parallel_for(
      "ops::layer_norm::forward", teams(x.rows), KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        const Statistics row = statistics(team, x.row(t), x.cols, epsilon, centred);
        team_for(team, x.cols, [&](Index h) {
          const float scaled = row.normalise(x(t, h)) * gain[h];
          y(t, h) = Real(centred ? scaled + bias[h] : scaled);
        });
      });
}

template <class Real>
void backward(const ops::LayerNorm& norm, Matrix<const Real> x, Matrix<const Real> d_y,
              Matrix<const Real> d_residual, const ops::LayerNormGradients& d, Vector<float> scratch) {
  const Real* gain = norm.gain.as<Real>().data;
  const float epsilon = norm.epsilon;
  const bool centred = norm.centred;
  const Matrix<Real> d_x = d.x.as<Real>();
  const Index hidden = x.cols;
  const Index chunks = ceil_div(x.rows, ops::kNormChunkRows);
  const Matrix<float> kept{scratch.data, x.rows, 2, 2};
  const Matrix<float> partial{scratch.data + 2 * x.rows, chunks, 2 * hidden, 2 * hidden};

  Kokkos::parallel_for(
      "ops::layer_norm::backward_input", teams(x.rows), KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        const Statistics row = statistics(team, x.row(t), hidden, epsilon, centred);
        const auto d_normal = [&](Index h) { return float(d_y(t, h)) * gain[h]; };
        const float mean = centred ? team_sum(team, hidden, d_normal) / hidden : 0;
        const float along =
            team_sum(team, hidden, [&](Index h) { return d_normal(h) * row.normalise(x(t, h)); }) / hidden;
        team_for(team, hidden, [&](Index h) {
          const float through = row.inverse_deviation * (d_normal(h) - mean - row.normalise(x(t, h)) * along);
          d_x(t, h) = Real(d_residual.empty() ? through : through + d_residual(t, h));
        });
        team_once(team, [&] {
          kept(t, 0) = row.mean;
          kept(t, 1) = row.inverse_deviation;
        });
      });

  Kokkos::parallel_for(
      "ops::layer_norm::backward_chunks", each(chunks * hidden), KOKKOS_LAMBDA(Index i) {
        const Index chunk = i / hidden;
        const Index h = i % hidden;
        const Range rows = piece_of(x.rows, ops::kNormChunkRows, chunk);
        float gain_sum = 0;
        float bias_sum = 0;
        for (Index t = rows.begin; t < rows.end; ++t) {
          gain_sum += d_y(t, h) * Statistics{kept(t, 0), kept(t, 1)}.normalise(x(t, h));
          bias_sum += d_y(t, h);
        }
        partial(chunk, h) = gain_sum;
        partial(chunk, hidden + h) = bias_sum;
      });

  Real* d_gain = d.gain.as<Real>().data;
  Real* d_bias = d.bias.as<Real>().data;
  Kokkos::parallel_for(
      "ops::layer_norm::backward_weights", each(centred ? 2 * hidden : hidden), KOKKOS_LAMBDA(Index i) {
        float sum = 0;
        for (Index chunk = 0; chunk < chunks; ++chunk) sum += partial(chunk, i);
        (i < hidden ? d_gain[i] : d_bias[i - hidden]) = Real(sum);
      });
}

}  // namespace

void Kernels::layer_norm_forward(const ops::LayerNorm& norm, ConstTensor x, Tensor y) const {
  with_storage_type(x.precision, [&](auto real) {
    using Real = decltype(real);
    forward<Real>(norm, x.as<Real>(), y.as<Real>());
  });
}

void Kernels::layer_norm_backward(const ops::LayerNorm& norm, ConstTensor x, ConstTensor d_y,
                                  ConstTensor d_residual, const ops::LayerNormGradients& d,
                                  Vector<float> scratch) const {
  with_storage_type(x.precision, [&](auto real) {
    using Real = decltype(real);
    backward<Real>(norm, x.as<Real>(), d_y.as<Real>(), d_residual.as<Real>(), d, scratch);
  });
}

}  // namespace lockstep::portable
