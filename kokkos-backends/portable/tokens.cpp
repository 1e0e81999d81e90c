// From token ids to vectors, and from logits to losses.
#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {

void Kernels::embed_forward(const ops::Lookup& tokens, const ops::Lookup& positions, Tensor x) const {
  for_each_pack(
      "ops::embed::forward", x.rows, x.cols, KOKKOS_LAMBDA(Index t, Index h) {
        const Pack token = load(tokens.table, tokens.ids[t], h);
        store(x, t, h,
              is_given(positions.table) ? token + load(positions.table, positions.ids[t], h) : token);
      });
}

// Each id belongs to one team, which adds its occurrences in their order: no atomics, and one result.
void Kernels::embed_backward(ops::TokenIds ids, ConstTensor d_x, Tensor d_table, bool accumulate) const {
  const Matrix<float> table = d_table.as<float>();
  if (!accumulate) {
    for_each_pack(
        "ops::embed::clear", table.rows, table.cols,
        KOKKOS_LAMBDA(Index row, Index h) { store(&table(row, h), width_at(table.cols, h), Pack{}); });
  }
  constexpr int kTeams = kOnHost ? 64 : 512;
  for_each_team(
      "ops::embed::backward", {kTeams}, KOKKOS_LAMBDA(const Team& team) {
        for (Index t = 0; t < ids.size; ++t) {
          if (ids[t] % kTeams != team.league_rank()) continue;
          team_for_packs(team, d_x.cols, [&](Index h) {
            float* const sum = &table(ids[t], h);
            const int width = width_at(d_x.cols, h);
            store(sum, width, load(sum, width) + load(d_x, t, h));
          });
        }
      });
}

// A team takes a row, and reads it twice: each lane keeps a running largest logit and sum, and then the
// gradient replaces the logits.
void Kernels::cross_entropy(Tensor logits, ops::TokenIds targets, float scale, Vector<float> losses) const {
  constexpr int kFloats = Reducer::kFloats + 2 * kLanes;
  for_each_team(
      "ops::cross_entropy", {logits.rows, kFloats}, KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        const Index target = targets[t];
        if (target < 0) {
          team_once(team, [&] { losses[t] = 0; });
          return team_for_packs(team, logits.cols, [&](Index v) { store(logits, t, v, Pack{}); });
        }
        float* const lane_largest = shared_floats(team, kFloats);
        float* const lane_sum = lane_largest + kLanes;
        const Reducer reducer(team, lane_sum + kLanes);
        const float largest = reducer.largest([&](int lane) {
          float so_far = -FLT_MAX;
          float total = 0;
          for (Index v = lane * kPack; v < logits.cols; v += kLanes * kPack) {
            const Pack row = load(logits, t, v);
            const int width = width_at(logits.cols, v);
            float raised = so_far;
            for (int i = 0; i < kPack; ++i) raised = i < width ? std::fmax(raised, row[i]) : raised;
            total = total * std::exp(so_far - raised) +
                    sum_of(pack_of([&](int i) { return std::exp(row[i] - raised); }), width);
            so_far = raised;
          }
          lane_sum[lane] = total;
          return lane_largest[lane] = so_far;
        });
        const float sum =
            reducer.sum([&](int lane) { return lane_sum[lane] * std::exp(lane_largest[lane] - largest); });
        const float inverse = 1 / sum;
        team_for_packs(team, logits.cols, [&](Index v) {
          const Pack row = load(logits, t, v) - largest;
          store(logits, t, v, pack_of([&](int i) {
                  const bool is_target = v + i == target;
                  if (is_target) losses[t] = std::log(sum) - row[i];
                  return scale * (std::exp(row[i]) * inverse - (is_target ? 1.0F : 0.0F));
                }));
        });
      });
}

}  // namespace lockstep::portable
