// From a router's logits to the experts' rows, and back. No sum depends on the number of threads.
#include "ops/routing.hpp"

#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

KOKKOS_INLINE_FUNCTION float sigmoid_of(float logit) { return 1 / (1 + math::exp(-logit)); }

void find_padding(const ops::Routing& routing) {
  for_each(
      "ops::route::padding", routing.ends.size, KOKKOS_LAMBDA(Index sample) {
        Index end = (sample + 1) * routing.sequence;
        while (end > sample * routing.sequence && routing.target_of_token[end - 1] < 0) --end;
        routing.ends[sample] = static_cast<std::int32_t>(end);
      });
}

// Fills the token's row of Routing::shares, and returns the factor that turns those into its scores.
KOKKOS_INLINE_FUNCTION float score_experts(const ops::Routing& routing, Index token) {
  const Index experts = routing.logits.cols;
  const float* const logits = routing.logits.row(token);
  float* const shares = routing.shares.row(token);
  float largest = logits[0];
  for (Index e = 1; e < experts; ++e) largest = logits[e] > largest ? logits[e] : largest;
  float sum = 0;
  for (Index e = 0; e < experts; ++e) sum += shares[e] = math::exp(logits[e] - largest);
  shares[experts] = largest + math::log(sum);
  if (routing.sigmoid) {
    sum = FLT_MIN;
    for (Index e = 0; e < experts; ++e) sum += shares[e] = sigmoid_of(logits[e]);
  }
  for (Index e = 0; e < experts; ++e) shares[e] /= sum;
  return routing.sigmoid ? sum : 1;
}

// By insertion into the sorted choices so far. Even scores that are NaN give distinct experts.
KOKKOS_INLINE_FUNCTION void choose_experts(const ops::Routing& routing, Index token) {
  const Index choices = routing.chosen.cols;
  std::int32_t* const chosen = routing.chosen.row(token);
  float* const weights = routing.dispatch.weights.row(token);
  const float* const shares = routing.shares.row(token);
  const float to_score = score_experts(routing, token);
  for (Index e = 0; e < routing.logits.cols; ++e) {
    const float key = is_given(routing.bias) ? to_score * shares[e] + load(routing.bias, 0, e, 1)[0]
                                             : routing.logits(token, e);
    Index place = e < choices ? e : choices;
    for (; place > 0 && key > weights[place - 1]; --place) {
      if (place == choices) continue;
      weights[place] = weights[place - 1];
      chosen[place] = chosen[place - 1];
    }
    if (place == choices) continue;
    weights[place] = key;
    chosen[place] = static_cast<std::int32_t>(e);
  }
  float sum = FLT_MIN;
  for (Index j = 0; j < choices; ++j) sum += shares[chosen[j]];
  for (Index j = 0; j < choices; ++j)
    weights[j] = routing.normalises ? shares[chosen[j]] / sum : to_score * shares[chosen[j]];
}

// Counts a chunk's choices, leaving in Dispatch::row_of how many of the same came before each, and adds up
// its part of the Load.
KOKKOS_INLINE_FUNCTION void count_chunk(const ops::Routing& routing, Index chunk) {
  const Index experts = routing.logits.cols;
  std::int32_t* const counts = routing.counts.row(chunk);
  float* const sums = routing.sums.row(chunk);
  for (Index e = 0; e < experts; ++e) counts[e] = 0;
  for (Index e = 0; e < experts + 2; ++e) sums[e] = 0;
  const Range tokens = piece_of(routing.logits.rows, ops::Routing::kChunk, chunk);
  for (Index t = tokens.begin; t < tokens.end; ++t) {
    if (routing.chosen(t, 0) < 0) continue;
    for (Index j = 0; j < routing.chosen.cols; ++j)
      routing.dispatch.row_of(t, j) = counts[routing.chosen(t, j)]++;
    for (Index e = 0; e < experts; ++e) sums[e] += routing.shares(t, e);
    sums[experts] += routing.shares(t, experts) * routing.shares(t, experts);
    sums[experts + 1] += 1;
  }
}

// Turns an expert's counts into the first row of each chunk, and fills its rows of zeros.
KOKKOS_INLINE_FUNCTION void place_expert(const ops::Routing& routing, Index expert) {
  const Index chunks = routing.sums.rows;
  const auto rows_of = [&](Index e) {
    return ops::rows_of_expert(routing.counts(chunks, e), routing.grain, routing.logits.rows);
  };
  if (rows_of(expert) == 0) return;
  Index row = 0;
  for (Index e = 0; e < expert; ++e) row += rows_of(e);
  const Index end = row + rows_of(expert);
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    const Index count = routing.counts(chunk, expert);
    routing.counts(chunk, expert) = static_cast<std::int32_t>(row);
    row += count;
  }
  for (; row < end; ++row) routing.dispatch.token_of[row] = -1;
}

// The balance loss's f is in the first row of Routing::sums.
KOKKOS_INLINE_FUNCTION void differentiate_token(const ops::Routing& routing, const ops::RoutingGradient& d,
                                                Index token) {
  const Index experts = routing.logits.cols;
  const Index choices = routing.chosen.cols;
  float* const shares = routing.shares.row(token);
  const float* const f = routing.sums.row(0);
  const float tokens = d.loads.empty() ? 1 : d.loads(d.own_load, ops::Load{experts}.tokens());
  float d_sum = 0;
  for (Index j = 0; j < choices; ++j) d_sum += d.d_log_weights(token, j);
  float mean_f = 0;
  for (Index e = 0; e < experts; ++e) mean_f += f[e] * shares[e];

  // The shares give way to the gradient by the scores' logarithms.
  const float d_balance = d.d_balance_loss * static_cast<float>(experts) / tokens;
  const float d_softmax = routing.normalises || routing.sigmoid ? 0 : d_sum;
  for (Index e = 0; e < experts; ++e) shares[e] *= d_balance * (f[e] - mean_f) - d_softmax;
  for (Index j = 0; j < choices; ++j) {
    shares[routing.chosen(token, j)] +=
        d.d_log_weights(token, j) - (routing.normalises ? routing.dispatch.weights(token, j) * d_sum : 0);
  }
  const float log_sum = shares[experts];
  for (Index e = 0; e < experts; ++e) {
    const float logit = routing.logits(token, e);
    if (routing.sigmoid) shares[e] *= sigmoid_of(-logit);
    if (d.d_z_loss != 0) shares[e] += 2 * d.d_z_loss / tokens * log_sum * math::exp(logit - log_sum);
  }
}

}  // namespace

void Kernels::route(const ops::Routing& routing, std::int32_t* counts_on_host) const {
  const Index tokens = routing.logits.rows;
  const Index experts = routing.logits.cols;
  const Index choices = routing.chosen.cols;
  const Index chunks = routing.sums.rows;
  const bool has_padding = !routing.target_of_token.empty();
  if (has_padding) find_padding(routing);
  for_each(
      "ops::route::choose", tokens, KOKKOS_LAMBDA(Index t) {
        if (!has_padding || t < routing.ends[t / routing.sequence]) return choose_experts(routing, t);
        for (Index j = 0; j < choices; ++j) routing.chosen(t, j) = routing.dispatch.row_of(t, j) = -1;
      });
  for_each(
      "ops::route::count", chunks, KOKKOS_LAMBDA(Index chunk) { count_chunk(routing, chunk); });
  for_each(
      "ops::route::add_up", experts + 2, KOKKOS_LAMBDA(Index column) {
        std::int32_t count = 0;
        float sum = 0;
        for (Index chunk = 0; chunk < chunks; ++chunk) {
          count += column < experts ? routing.counts(chunk, column) : 0;
          sum += routing.sums(chunk, column);
        }
        if (column < experts) routing.counts(chunks, column) = count;
        if (routing.load.empty()) return;
        if (column < experts) routing.load[column] = static_cast<float>(count);
        routing.load[experts + column] = sum;
      });
  for_each(
      "ops::route::place", experts, KOKKOS_LAMBDA(Index expert) { place_expert(routing, expert); });
  for_each(
      "ops::route::sort", tokens * choices, KOKKOS_LAMBDA(Index pair) {
        const Index t = pair / choices;
        const std::int32_t expert = routing.chosen(t, pair % choices);
        if (expert < 0) return;
        std::int32_t& row = routing.dispatch.row_of(t, pair % choices);
        row += routing.counts(t / ops::Routing::kChunk, expert);
        routing.dispatch.token_of[row] = static_cast<std::int32_t>(t);
      });
  ops::copy_to_host(Vector<std::int32_t>{routing.counts.row(chunks), experts}, counts_on_host);
}

void Kernels::route_backward(const ops::Routing& routing, const ops::RoutingGradient& d) const {
  const Index experts = routing.logits.cols;
  const ops::Load load{experts};
  for_each(
      "ops::route::backward::loads", experts, KOKKOS_LAMBDA(Index e) {
        float count = 0;
        float tokens = 0;
        for (Index row = 0; row < d.loads.rows; ++row) {
          count += d.loads(row, ops::Load::count(e));
          tokens += d.loads(row, load.tokens());
        }
        routing.sums(0, e) = tokens > 0 ? count / tokens : 0;
        if (!is_given(d.d_bias)) return;
        Index excess = 0;
        const std::int32_t* const counts = routing.counts.row(routing.sums.rows);
        for (Index other = 0; other < experts; ++other) excess += counts[e] - counts[other];
        store(d.d_bias, 0, e, 1, Pack{{static_cast<float>(excess) * d.count_scale}});
      });
  for_each(
      "ops::route::backward", routing.logits.rows, KOKKOS_LAMBDA(Index t) {
        const bool is_routed = routing.chosen(t, 0) >= 0;
        if (is_routed) differentiate_token(routing, d, t);
        for (Index e = 0; e < experts; e += kPack)
          store(d.d_logits, t, e,
                is_routed ? portable::load(&routing.shares(t, e), width_at(experts, e)) : Pack{});
      });
}

void Kernels::combine_forward(const ops::Dispatch& dispatch, ConstTensor rows, Tensor y) const {
  for_each_pack(
      target(), "ops::combine::forward", y.rows, y.cols, KOKKOS_LAMBDA(Index t, Index h) {
        Pack sum{};
        for (Index j = 0; j < dispatch.row_of.cols && dispatch.row_of(t, j) >= 0; ++j)
          sum = sum + (dispatch.weights.empty() ? 1 : dispatch.weights(t, j)) *
                          load(rows, dispatch.row_of(t, j), h);
        store(y, t, h, sum);
      });
}

void Kernels::combine_backward(const ops::Dispatch& dispatch, ConstTensor d_y, Tensor rows,
                               Matrix<float> d_log_weights) const {
  for_each_team(
      target(), "ops::combine::backward", {rows.rows, Reducer::kFloats}, KOKKOS_LAMBDA(const Team& team) {
        const Index row = team.league_rank();
        const Index t = dispatch.token_of[row];
        if (t < 0) return team_for_packs(team, rows.cols, [&](Index h) { store(rows, row, h, Pack{}); });
        const Index j = dispatch.choice_of(row);
        const float weight = dispatch.weights(t, j);
        const float dot = Reducer(team).sum_of_row(
            rows.cols, [&](Index h) { return load(d_y, t, h) * load(rows, row, h); });
        team_once(team, [&] { d_log_weights(t, j) = weight * dot; });
        team_for_packs(team, rows.cols, [&](Index h) { store(rows, row, h, weight * load(d_y, t, h)); });
      });
}

}  // namespace lockstep::portable
