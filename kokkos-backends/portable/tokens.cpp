// From token ids to vectors, and from logits to losses.
#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

template <class Real>
void look_up(ops::TokenIds ids, Matrix<const Real> tokens, Matrix<const Real> positions, Matrix<Real> x) {
  Kokkos::parallel_for(
      "ops::embed::forward", teams(x.rows), KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        const Real* token = tokens.row(ids[t]);
        const Real* position = positions.row(t % positions.rows);
        team_for(team, x.cols, [&](Index h) { x(t, h) = Real(float(token[h]) + position[h]); });
      });
}

template <class Real>
void scatter(ops::TokenIds ids, Matrix<const Real> d_x, Matrix<float> d_tokens, Matrix<Real> d_positions) {
  // Each id belongs to one team, which adds its occurrences in their order: no atomics, and one result.
  constexpr int kTeams = 256;
  Kokkos::parallel_for(
      "ops::embed::backward_tokens", teams(kTeams), KOKKOS_LAMBDA(const Team& team) {
        for (Index t = 0; t < ids.size; ++t) {
          if (ids[t] % kTeams != team.league_rank()) continue;
          float* d_token = d_tokens.row(ids[t]);
          team_for(team, d_x.cols, [&](Index h) { d_token[h] += d_x(t, h); });
        }
      });
  Kokkos::parallel_for(
      "ops::embed::backward_positions", teams(d_positions.rows), KOKKOS_LAMBDA(const Team& team) {
        const Index position = team.league_rank();
        team_for(team, d_x.cols, [&](Index h) {
          float sum = 0;
          for (Index t = position; t < d_x.rows; t += d_positions.rows) sum += d_x(t, h);
          d_positions(position, h) = Real(sum);
        });
      });
}

template <class Real>
void softmax_loss(Matrix<Real> logits, ops::TokenIds targets, float scale, Vector<float> losses) {
  Kokkos::parallel_for(
      "ops::cross_entropy", teams(logits.rows), KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        Real* row = logits.row(t);
        float largest = 0;
        Kokkos::parallel_reduce(
            Kokkos::TeamThreadRange(team, logits.cols),
            [&](Index v, float& so_far) { so_far = std::fmax(so_far, float(row[v])); },
            Kokkos::Max<float>(largest));
        const float sum = team_sum(team, logits.cols, [&](Index v) { return std::exp(row[v] - largest); });
        team_once(team, [&] { losses[t] = std::log(sum) - (row[targets[t]] - largest); });
        team.team_barrier();
        team_for(team, logits.cols, [&](Index v) {
          row[v] = Real(scale * (std::exp(row[v] - largest) / sum - (v == targets[t] ? 1.0F : 0.0F)));
        });
      });
}

}  // namespace

void Kernels::embed_forward(ops::TokenIds ids, ConstTensor tokens, ConstTensor positions, Tensor x) const {
  with_storage_type(x.precision, [&](auto real) {
    using Real = decltype(real);
    look_up<Real>(ids, tokens.as<Real>(), positions.as<Real>(), x.as<Real>());
  });
}

void Kernels::embed_backward(ops::TokenIds ids, ConstTensor d_x, Tensor d_tokens, Tensor d_positions) const {
  with_storage_type(d_x.precision, [&](auto real) {
    using Real = decltype(real);
    scatter<Real>(ids, d_x.as<Real>(), d_tokens.as<float>(), d_positions.as<Real>());
  });
}

void Kernels::cross_entropy(Tensor logits, ops::TokenIds targets, float scale, Vector<float> losses) const {
  with_storage_type(logits.precision,
                    [&](auto real) { softmax_loss(logits.as<decltype(real)>(), targets, scale, losses); });
}

}  // namespace lockstep::portable
