// From token ids to vectors, and from logits to losses.
#include <cmath>

#include "core/quantisation.hpp"
#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

constexpr int kSummaryFloats = Reducer::kFloats + 2 * kLanes;

// Of row t, in one pass: each lane keeps a running largest logit and sum. It leaves the target out.
KOKKOS_FORCEINLINE_FUNCTION ops::LogitSummary summarise_row(const Team& team, const Tensor& logits, Index t) {
  float* const lane_largest = shared_floats(team, kSummaryFloats);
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
  return {largest,
          reducer.sum([&](int lane) { return lane_sum[lane] * std::exp(lane_largest[lane] - largest); }), 0};
}

// Replaces row t with its gradient, and calls at_target(its logit - the largest) if the target is in the row.
template <class AtTarget>
KOKKOS_FORCEINLINE_FUNCTION void write_gradient(const Team& team, const Tensor& logits, Index t, Index target,
                                                const ops::LogitSummary& whole, float scale, float cap,
                                                const AtTarget& at_target) {
  const float inverse = 1 / whole.sum;
  team_for_packs(team, logits.cols, [&](Index v) {
    const Pack given = load(logits, t, v);
    const Pack row = given - whole.largest;
    store(logits, t, v, pack_of([&](int i) {
            const bool is_target = v + i == target;
            if (is_target) at_target(row[i]);
            return scale * (std::exp(row[i]) * inverse - (is_target ? 1.0F : 0.0F)) *
                   ops::slope_of_cap(given[i], cap);
          }));
  });
}

KOKKOS_FORCEINLINE_FUNCTION void clear_row(const Team& team, const Tensor& logits, Index t,
                                           Vector<float> losses) {
  team_once(team, [&] { losses[t] = 0; });
  team_for_packs(team, logits.cols, [&](Index v) { store(logits, t, v, Pack{}); });
}

KOKKOS_FORCEINLINE_FUNCTION Pack look_up(const ConstTensor& table, Index row, Index col) {
  if (!is_quantised(table.precision)) return load(table, row, col);
  float values[kQuantisedBlock];
  QuantisedBlock(table, row, col / kQuantisedBlock).widen(values);
  return pack_of([&](int i) { return values[col % kQuantisedBlock + i]; });
}

}  // namespace

void Kernels::embed_forward(const ops::Lookup& tokens, const ops::Lookup& positions, Tensor x) const {
  for_each_pack(
      target(), "ops::embed::forward", x.rows, x.cols, KOKKOS_LAMBDA(Index t, Index h) {
        const Index row = tokens.ids[t] - tokens.first_id;
        const Pack token =
            row >= 0 && row < tokens.table.rows ? tokens.scale * look_up(tokens.table, row, h) : Pack{};
        store(x, t, h,
              is_given(positions.table) ? token + load(positions.table, positions.ids[t], h) : token);
      });
}

// Each id belongs to one team, which adds its occurrences in their order: no atomics, and one result.
void Kernels::embed_backward(const ops::Lookup& lookup, ConstTensor d_x, Tensor d_table,
                             bool accumulate) const {
  const Matrix<float> table = d_table.as<float>();
  if (!accumulate) {
    for_each_pack(
        target(), "ops::embed::clear", table.rows, table.cols,
        KOKKOS_LAMBDA(Index row, Index h) { store(&table(row, h), width_at(table.cols, h), Pack{}); });
  }
  constexpr int kTeams = kOnHost ? 64 : 512;
  for_each_team(
      target(), "ops::embed::backward", {kTeams}, KOKKOS_LAMBDA(const Team& team) {
        for (Index t = 0; t < lookup.ids.size; ++t) {
          if (lookup.ids[t] % kTeams != team.league_rank() || lookup.ids[t] == lookup.padding_id) continue;
          const Index row = lookup.ids[t] - lookup.first_id;
          if (row < 0 || row >= table.rows) continue;
          team_for_packs(team, d_x.cols, [&](Index h) {
            float* const sum = &table(row, h);
            const int width = width_at(d_x.cols, h);
            store(sum, width, load(sum, width) + lookup.scale * load(d_x, t, h));
          });
        }
      });
}

// A team takes a row, and reads it twice.
void Kernels::cross_entropy(Tensor logits, ops::TokenIds targets, float scale, Vector<float> losses) const {
  for_each_team(
      target(), "ops::cross_entropy", {logits.rows, kSummaryFloats}, KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        if (targets[t] < 0) return clear_row(team, logits, t, losses);
        const ops::LogitSummary whole = summarise_row(team, logits, t);
        write_gradient(team, logits, t, targets[t], whole, scale, /*cap=*/0,
                       [&](float below_largest) { losses[t] = std::log(whole.sum) - below_largest; });
      });
}

void Kernels::summarise_logits(const ops::LogitPart& part, Vector<ops::LogitSummary> summaries) const {
  for_each_team(
      target(), "ops::cross_entropy::summarise", {part.logits.rows, kSummaryFloats},
      KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        const Index target = part.targets[t] - part.first_id;
        ops::LogitSummary summary = summarise_row(team, part.logits, t);
        team_once(team, [&] {
          if (target >= 0 && target < part.logits.cols)
            summary.at_target =
                load(part.logits, t, target - target % kPack)[static_cast<int>(target % kPack)];
          summaries[t] = summary;
        });
      });
}

void Kernels::finish_cross_entropy(const ops::LogitPart& part, Matrix<const ops::LogitSummary> of_all_parts,
                                   float scale, Vector<float> losses) const {
  for_each_team(
      target(), "ops::cross_entropy::finish", {part.logits.rows}, KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        if (part.targets[t] < 0) return clear_row(team, part.logits, t, losses);
        const ops::LogitSummary whole = ops::join_summaries(of_all_parts, t);
        team_once(team, [&] { losses[t] = ops::loss_of(whole); });
        write_gradient(team, part.logits, t, part.targets[t] - part.first_id, whole, scale, part.cap,
                       [](float /*logit*/) {});
      });
}

// A team takes a pair, and one more the targets that are left.
void Kernels::compare_replies(const ops::Preferences& pairs) const {
  const Index count = pairs.reply_ends.size / 2;
  for_each_team(
      target(), "ops::compare_replies", {count + 1, Reducer::kFloats}, KOKKOS_LAMBDA(const Team& team) {
        const auto fill = [&](Index from, Index to, float weight) {
          team_for(team, to - from, [&](int t) { pairs.weights[from + t] = weight; });
        };
        const Index pair = team.league_rank();
        const Index begin = pair == 0 ? 0 : pairs.reply_ends[2 * pair - 1];
        if (pair == count) return fill(begin, pairs.weights.size, 0);

        const Reducer reducer(team);
        const auto log_probability = [&](Index from, Index to) {
          return -reducer.sum([&](int lane) {
            float total = 0;
            for (Index t = from + lane; t < to; t += kLanes) total += pairs.losses[t];
            return total;
          });
        };
        const Index middle = pairs.reply_ends[2 * pair];
        const Index end = pairs.reply_ends[2 * pair + 1];
        const float chosen = log_probability(begin, middle);
        const float rejected = log_probability(middle, end);
        const float margin =
            pairs.beta * ((chosen - pairs.reference[2 * pair]) - (rejected - pairs.reference[2 * pair + 1]));
        const float slope = pairs.beta / (1 + std::exp(margin));
        fill(begin, middle, slope);
        fill(middle, end, -slope);
        team_once(team, [&] {
          using Metric = ops::Preferences::Metric;
          pairs.metrics(Metric::loss, pair) =
              std::fmax(-margin, 0.0F) + std::log1p(std::exp(-std::fabs(margin)));
          pairs.metrics(Metric::margin, pair) = margin;
          pairs.metrics(Metric::accuracy, pair) = margin > 0 ? 1 : 0;
          pairs.metrics(Metric::chosen_logp, pair) = chosen;
          pairs.metrics(Metric::rejected_logp, pair) = rejected;
        });
      });
}

void Kernels::scale_rows(Vector<const float> factors, Tensor x) const {
  for_each_pack(
      target(), "ops::scale_rows", x.rows, x.cols,
      KOKKOS_LAMBDA(Index t, Index h) { store(x, t, h, factors[t] * load(x, t, h)); });
}

}  // namespace lockstep::portable
