// From token ids to vectors, and from logits to losses.
#include <cmath>

#include "core/quantisation.hpp"
#include "portable/kernels.hpp"
#include "portable/launch.hpp"
#include "portable/passes.hpp"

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
                                                float z_loss, const AtTarget& at_target) {
  const float inverse = ops::softmax_factor(whole, z_loss) / whole.sum;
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

// Each id belongs to one team for each strip of columns, which adds its occurrences in their order: no
// atomics, and one result. The team's lanes search the ids together, and mark their finds in a word each.
void Kernels::embed_backward(const ops::Lookup& lookup, ConstTensor d_x, Tensor d_table,
                             bool accumulate) const {
  if (!accumulate) clear(target(), d_table);
  const Matrix<float> table = d_table.as<float>();
  constexpr int kOwners = kOnHost ? 64 : 2048;
  constexpr int kMarks = 32;
  const Index strip = kOnHost ? d_x.cols : kLanes * kPack;
  for_each_team(
      target(), "ops::embed::backward", {kOwners * ceil_div(d_x.cols, strip), kLanes},
      KOKKOS_LAMBDA(const Team& team) {
        auto* const marks = reinterpret_cast<std::uint32_t*>(shared_floats(team, kLanes));
        const Range cols = piece_of(d_x.cols, strip, team.league_rank() / kOwners);
        const auto is_mine = [&](std::int32_t id) {
          return id % kOwners == team.league_rank() % kOwners && id != lookup.padding_id &&
                 id >= lookup.first_id && id - lookup.first_id < table.rows;
        };
        const auto add = [&](Index t) {
          team_for_packs(team, cols.size(), [&](Index col) {
            float* const sum = &table(lookup.ids[t] - lookup.first_id, cols.begin + col);
            const int width = width_at(cols.size(), col);
            const Pack term = lookup.scale * load(d_x, t, cols.begin + col);
            store(sum, width, lookup.replaces ? term : load(sum, width) + term);
          });
        };
        for (Index first = 0; first < lookup.ids.size; first += kLanes * kMarks) {
          team.team_barrier();
          team_for(team, kLanes, [&](int lane) {
            const Range tokens = piece_of(lookup.ids.size - first, kMarks, lane);
            std::uint32_t found = 0;
            for (int i = 0; i < tokens.size(); ++i)
              found |= is_mine(lookup.ids[first + tokens.begin + i]) ? 1U << i : 0;
            marks[lane] = found;
          });
          team.team_barrier();
          for (int lane = 0; lane < kLanes; ++lane) {
            Index t = first + lane * kMarks;
            for (std::uint32_t found = marks[lane]; found != 0; found >>= 1, ++t) {
              if ((found & 1) != 0) add(t);
            }
          }
        }
      });
}

// A team takes a row, and reads it twice.
void Kernels::cross_entropy(Tensor logits, ops::SumParts /*parts*/, ops::TokenIds targets, float scale,
                            Vector<float> losses) const {
  for_each_team(
      target(), "ops::cross_entropy", {logits.rows, kSummaryFloats}, KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        if (targets[t] < 0) return clear_row(team, logits, t, losses);
        const ops::LogitSummary whole = summarise_row(team, logits, t);
        write_gradient(team, logits, t, targets[t], whole, scale, /*cap=*/0, /*z_loss=*/0,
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
                       part.z_loss, [](float /*logit*/) {});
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
        const float slope = pairs.beta / (1 + math::exp(margin));
        fill(begin, middle, slope);
        fill(middle, end, -slope);
        team_once(team, [&] {
          using Metric = ops::Preferences::Metric;
          pairs.metrics(Metric::loss, pair) =
              std::fmax(-margin, 0.0F) + math::log1p(math::exp(-std::fabs(margin)));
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
