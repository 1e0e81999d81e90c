// A team takes a row. It reads it several times, but only the first time from memory.
#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"
#include "portable/passes.hpp"

namespace lockstep::portable {
namespace {

struct Statistics {
  float mean;
  float inverse_deviation;

  KOKKOS_FORCEINLINE_FUNCTION Pack normalise(const Pack& x) const { return inverse_deviation * (x - mean); }
};

KOKKOS_FORCEINLINE_FUNCTION Statistics statistics(const Reducer& reducer, const ops::LayerNorm& norm,
                                                  const ConstTensor& x, Index t) {
  const float mean =
      norm.centred ? reducer.sum_of_row(x.cols, [&](Index h) { return load(x, t, h); }) / x.cols : 0;
  const float squares = reducer.sum_of_row(x.cols, [&](Index h) {
    const Pack centred = load(x, t, h) - mean;
    return centred * centred;
  });
  return {mean, 1 / std::sqrt(squares / x.cols + norm.epsilon)};
}

}  // namespace

void Kernels::layer_norm_forward(const ops::LayerNorm& norm, ConstTensor x, Tensor y) const {
  for_each_team(
      target(), "ops::layer_norm::forward", {x.rows, Reducer::kFloats}, KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        const Statistics row = statistics(Reducer(team), norm, x, t);
        team_for_packs(team, x.cols, [&](Index h) {
          const Pack scaled = row.normalise(load(x, t, h)) * load(norm.gain, 0, h);
          store(y, t, h, norm.centred ? scaled + load(norm.bias, 0, h) : scaled);
        });
      });
}

void Kernels::layer_norm_backward(const ops::LayerNorm& norm, ConstTensor x, ConstTensor d_y,
                                  ConstTensor d_residual, const ops::LayerNormGradients& d,
                                  Vector<float> scratch) const {
  const Index hidden = x.cols;
  const Index chunks = ceil_div(x.rows, ops::kNormChunkRows);
  const Tensor partial = dense_tensor(row_of(scratch).data, Precision::fp32, 2 * chunks, hidden);
  const Tensor gain_sums = partial.slice_rows({0, chunks});
  const Tensor bias_sums = partial.slice_rows({chunks, 2 * chunks});
  const Matrix<float> kept{scratch.data + 2 * chunks * hidden, x.rows, 2, 2};
  const Tensor d_x = d.x;

  for_each_team(
      target(), "ops::layer_norm::backward_input", {x.rows, Reducer::kFloats},
      KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        const Reducer reducer(team);
        const Statistics row = statistics(reducer, norm, x, t);
        const auto normal = [&](Index h) { return row.normalise(load(x, t, h)); };
        const auto d_normal = [&](Index h) { return load(d_y, t, h) * load(norm.gain, 0, h); };
        const float mean = norm.centred ? reducer.sum_of_row(hidden, d_normal) / hidden : 0;
        const float along =
            reducer.sum_of_row(hidden, [&](Index h) { return d_normal(h) * normal(h); }) / hidden;
        team_for_packs(team, hidden, [&](Index h) {
          const Pack through = row.inverse_deviation * ((d_normal(h) - mean) + -along * normal(h));
          store(d_x, t, h, is_given(d_residual) ? through + load(d_residual, t, h) : through);
        });
        team_once(team, [&] {
          kept(t, 0) = row.mean;
          kept(t, 1) = row.inverse_deviation;
        });
      });

  for_each_pack(
      target(), "ops::layer_norm::backward_chunks", chunks, hidden, KOKKOS_LAMBDA(Index chunk, Index h) {
        const Range rows = piece_of(x.rows, ops::kNormChunkRows, chunk);
        Pack gain_sum{};
        Pack bias_sum{};
        for (Index t = rows.begin; t < rows.end; ++t) {
          const Pack gradient = load(d_y, t, h);
          gain_sum = gain_sum + gradient * Statistics{kept(t, 0), kept(t, 1)}.normalise(load(x, t, h));
          bias_sum = bias_sum + gradient;
        }
        store(gain_sums, chunk, h, gain_sum);
        if (norm.centred) store(bias_sums, chunk, h, bias_sum);
      });
  if (!d.gain.empty()) sum_rows(target(), gain_sums, chunks, d.gain);
  if (!d.bias.empty()) sum_rows(target(), bias_sums, chunks, d.bias);
}

}  // namespace lockstep::portable
