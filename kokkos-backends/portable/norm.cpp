// A team takes a run of a row. It reads it several times, but only the first time from memory.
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

// Run number `number`, counted through all rows.
struct Run {
  Index row, first_col, width;

  KOKKOS_FUNCTION Run(const ops::LayerNorm& norm, const ConstTensor& x, Index number)
      : row(number / (x.cols / norm.gain.cols)),
        first_col(number % (x.cols / norm.gain.cols) * norm.gain.cols),
        width(norm.gain.cols) {}

  KOKKOS_FORCEINLINE_FUNCTION Pack read(const ConstTensor& from, Index h) const {
    return load(from, row, first_col + h, width_at(width, h));
  }
  KOKKOS_FORCEINLINE_FUNCTION void write(const Tensor& to, Index h, const Pack& pack) const {
    store(to, row, first_col + h, width_at(width, h), pack);
  }
};

KOKKOS_FORCEINLINE_FUNCTION Statistics statistics(const Reducer& reducer, const ops::LayerNorm& norm,
                                                  const ConstTensor& x, const Run& run) {
  const float mean =
      norm.centred ? reducer.sum_of_row(run.width, [&](Index h) { return run.read(x, h); }) / run.width : 0;
  const float squares = reducer.sum_of_row(run.width, [&](Index h) {
    const Pack centred = run.read(x, h) - mean;
    return centred * centred;
  });
  return {mean, 1 / std::sqrt(squares / run.width + norm.epsilon)};
}

KOKKOS_FORCEINLINE_FUNCTION Pack gain_at(const ops::LayerNorm& norm, Index h) {
  return load(norm.gain, 0, h) - -norm.gain_offset;
}

}  // namespace

void Kernels::layer_norm_forward(const ops::LayerNorm& norm, ConstTensor x, Tensor y) const {
  for_each_team(
      target(), "ops::layer_norm::forward", {x.rows * x.cols / norm.gain.cols, Reducer::kFloats},
      KOKKOS_LAMBDA(const Team& team) {
        const Run run(norm, x, team.league_rank());
        const Statistics own = statistics(Reducer(team), norm, x, run);
        team_for_packs(team, run.width, [&](Index h) {
          const Pack scaled = own.normalise(run.read(x, h)) * gain_at(norm, h);
          run.write(y, h, norm.centred ? scaled + load(norm.bias, 0, h) : scaled);
        });
      });
}

void Kernels::layer_norm_backward(const ops::LayerNorm& norm, ConstTensor x, ConstTensor d_y,
                                  ConstTensor d_residual, const ops::LayerNormGradients& d,
                                  Vector<float> scratch) const {
  const Index width = norm.gain.cols;
  const Index runs = x.cols / width;  // in a row
  const Index chunks = ceil_div(x.rows, ops::kNormChunkRows);
  const Tensor partial = dense_tensor(row_of(scratch).data, Precision::fp32, 2 * chunks, width);
  const Tensor gain_sums = partial.slice_rows({0, chunks});
  const Tensor bias_sums = partial.slice_rows({chunks, 2 * chunks});
  const Matrix<float> kept{scratch.data + 2 * chunks * width, x.rows * runs, 2, 2};
  const Tensor d_x = d.x;

  for_each_team(
      target(), "ops::layer_norm::backward_input", {kept.rows, Reducer::kFloats},
      KOKKOS_LAMBDA(const Team& team) {
        const Run run(norm, x, team.league_rank());
        const Reducer reducer(team);
        const Statistics own = statistics(reducer, norm, x, run);
        const auto normal = [&](Index h) { return own.normalise(run.read(x, h)); };
        const auto d_normal = [&](Index h) { return run.read(d_y, h) * gain_at(norm, h); };
        const float mean = norm.centred ? reducer.sum_of_row(width, d_normal) / width : 0;
        const float along =
            reducer.sum_of_row(width, [&](Index h) { return d_normal(h) * normal(h); }) / width;
        team_for_packs(team, width, [&](Index h) {
          const Pack through = own.inverse_deviation * ((d_normal(h) - mean) + -along * normal(h));
          run.write(d_x, h, is_given(d_residual) ? through + run.read(d_residual, h) : through);
        });
        team_once(team, [&] {
          kept(team.league_rank(), 0) = own.mean;
          kept(team.league_rank(), 1) = own.inverse_deviation;
        });
      });
  if (d.gain.empty() && d.bias.empty()) return;

  for_each_pack(
      target(), "ops::layer_norm::backward_chunks", chunks, width, KOKKOS_LAMBDA(Index chunk, Index h) {
        const Range rows = piece_of(x.rows, ops::kNormChunkRows, chunk);
        Pack gain_sum{};
        Pack bias_sum{};
        for (Index number = rows.begin * runs; number < rows.end * runs; ++number) {
          const Run run(norm, x, number);
          const Pack gradient = run.read(d_y, h);
          gain_sum =
              gain_sum + gradient * Statistics{kept(number, 0), kept(number, 1)}.normalise(run.read(x, h));
          bias_sum = bias_sum + gradient;
        }
        store(gain_sums, chunk, h, gain_sum);
        if (norm.centred) store(bias_sums, chunk, h, bias_sum);
      });
  if (!d.gain.empty()) sum_rows(target(), gain_sums, chunks, d.gain);
  if (!d.bias.empty()) sum_rows(target(), bias_sums, chunks, d.bias);
}

}  // namespace lockstep::portable
