// From token ids to vectors, and from logits to losses.
#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

template <class Real>
void look_up(ops::TokenIds ids, Matrix<const Real> tokens, ops::TokenIds places, Matrix<const Real> positions,
             Matrix<Real> x) {
  Kokkos::parallel_for(
      "ops::embed::forward", teams(x.rows), KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        const Real* token = tokens.row(ids[t]);
        if (positions.empty()) return team_for(team, x.cols, [&](Index h) { x(t, h) = token[h]; });
        const Real* position = positions.row(places[t]);
        team_for(team, x.cols, [&](Index h) { x(t, h) = Real(float(token[h]) + position[h]); });
      });
}

void clear(Matrix<float> table) {
  Kokkos::parallel_for(
      "ops::embed::clear", teams(table.rows), KOKKOS_LAMBDA(const Team& team) {
        float* row = table.row(team.league_rank());
        team_for(team, table.cols, [&](Index h) { row[h] = 0; });
      });
}

// Each id belongs to one team, which adds its occurrences in their order: no atomics, and one result.
template <class Real>
void scatter(ops::TokenIds ids, Matrix<const Real> d_x, Matrix<float> d_table) {
  constexpr int kTeams = kOnHost ? 64 : 256;
  Kokkos::parallel_for(
      "ops::embed::backward", teams(kTeams), KOKKOS_LAMBDA(const Team& team) {
        for (Index t = 0; t < ids.size; ++t) {
          if (ids[t] % kTeams != team.league_rank()) continue;
          float* d_row = d_table.row(ids[t]);
          team_for(team, d_x.cols, [&](Index h) { d_row[h] += d_x(t, h); });
        }
      });
}

template <class Real>
void softmax_loss(Matrix<Real> logits, ops::TokenIds targets, float scale, Vector<float> losses) {
  Kokkos::parallel_for(
      "ops::cross_entropy", teams(logits.rows), KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        Real* row = logits.row(t);
        if (targets[t] < 0) {
          team_once(team, [&] { losses[t] = 0; });
          return team_for(team, logits.cols, [&](Index v) { row[v] = Real(0.0F); });
        }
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

void Kernels::embed_forward(const ops::Lookup& tokens, const ops::Lookup& positions, Tensor x) const {
  with_storage_type(x.precision, [&](auto real) {
    using Real = decltype(real);
    look_up<Real>(tokens.ids, tokens.table.as<Real>(), positions.ids, positions.table.as<Real>(),
                  x.as<Real>());
  });
}

void Kernels::embed_backward(ops::TokenIds ids, ConstTensor d_x, Tensor d_table, bool accumulate) const {
  if (!accumulate) clear(d_table.as<float>());
  with_storage_type(d_x.precision,
                    [&](auto real) { scatter(ids, d_x.as<decltype(real)>(), d_table.as<float>()); });
}

void Kernels::cross_entropy(Tensor logits, ops::TokenIds targets, float scale, Vector<float> losses) const {
  with_storage_type(logits.precision,
                    [&](auto real) { softmax_loss(logits.as<decltype(real)>(), targets, scale, losses); });
}

}  // namespace lockstep::portable
