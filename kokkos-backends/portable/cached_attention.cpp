// A team streams over the cached keys of one query, with the softmax's largest score and sum kept running.
#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

void remember(const ops::CachedAttention& attention) {
  const ConstTensor k = attention.in.k;
  const ConstTensor v = attention.in.v;
  const Tensor cache = attention.cache;
  const ops::CacheShape shape = attention.shape;
  const ops::TokenIds slots = attention.slots;
  const ops::TokenIds positions = attention.positions;
  for_each(
      "ops::cached_attention::remember", k.rows * k.cols, KOKKOS_LAMBDA(Index index) {
        const Index t = index / k.cols;
        const Index col = index % k.cols;
        const Index head = col / shape.head_size;
        const Index c = col % shape.head_size;
        store(cache, 0, shape.key(slots[t], head, positions[t]) + c * ops::kCacheBlock, 1,
              load(k, t, col, 1));
        store(cache, 1, shape.value(slots[t], head, positions[t]) + c, 1, load(v, t, col, 1));
      });
}

// For the scores a lane takes a pack of positions. For the values it takes a pack of columns, at every
// kTurns-th position.
struct Attend {
  static constexpr int kSpan = kLanes * kPack;  // positions
  static constexpr int kPacks = 8;
  static constexpr int kStrip = kPacks * kPack;  // columns; a wider head takes more teams
  static constexpr int kTurns = kLanes / kPacks;
  static constexpr int kFloats = 2 * kSpan + Reducer::kFloats;
  static_assert(ops::kCacheBlock % kPack == 0);

  ConstTensor q, cache;
  Tensor out;
  ops::CacheShape shape;
  ops::TokenIds slots, positions;
  int heads, strips;
  ops::Scoring scoring;
  float scale;
  ConstTensor sinks;

  KOKKOS_FUNCTION void operator()(const Team& team) const {
    const Index t = team.league_rank() / (heads * strips);
    const Index head = team.league_rank() / strips % heads;
    const Index kv_head = head / (heads / shape.heads);
    const Range cols = piece_of(shape.head_size, kStrip, team.league_rank() % strips);
    float* const weights = shared_floats(team, kFloats);  // [kSpan]
    float* const sums = weights + kSpan;                  // [kTurns, kStrip]
    const Reducer reducer(team, sums + kSpan);
    float largest = -FLT_MAX;
    float total = 0;
    const Index first_key = scoring.first_key(positions[t]);
    const Index start = first_key - first_key % kPack;
    for (Index first = start; first <= positions[t]; first += kSpan) {
      const Index count = piece_of(positions[t] + 1 - start, kSpan, (first - start) / kSpan).size();
      team.team_barrier();
      const float raised = std::fmax(largest, reducer.largest([&](int lane) {
        const int width = width_at(count, lane * kPack);
        if (width <= 0) return -FLT_MAX;
        const Index key = first + lane * kPack;
        const Pack dots = dots_with(t, head, shape.key(slots[t], kv_head, key), width);
        const Pack row = pack_of([&](int i) {
          return key + i < first_key ? -FLT_MAX : ops::kLog2E * ops::capped(scale * dots[i], scoring.cap);
        });
        store(weights + lane * kPack, kPack, row);
        float most = row[0];
        for (int i = 1; i < kPack; ++i) most = i < width ? std::fmax(most, row[i]) : most;
        return most;
      }));
      const float fade = std::exp2(largest - raised);
      largest = raised;
      total = total * fade + reducer.sum_of_row(count, [&](Index at) {
        const Pack row = pack_of([&](int i) { return std::exp2(weights[at + i] - raised); });
        store(weights + at, kPack, row);
        return row;
      });
      team_for(team, kLanes, [&](int lane) {
        const Index col = cols.begin + lane % kPacks * kPack;
        Pack sum = first == start ? Pack{} : fade * load(sums + lane * kPack, kPack);
        for (Index at = lane / kPacks; at < count && col < cols.end; at += kTurns) {
          const Index value = shape.value(slots[t], kv_head, first + at) + col;
          sum = sum + weights[at] * load(cache, 1, value, width_at(cols.end, col));
        }
        store(sums + lane * kPack, kPack, sum);
      });
    }
    if (is_given(sinks)) total += std::exp2(ops::kLog2E * load(sinks, 0, head, 1)[0] - largest);
    team.team_barrier();
    team_for_packs(team, cols.size(), [&](Index col) {
      Pack sum{};
      for (int turn = 0; turn < kTurns; ++turn) sum = sum + load(sums + turn * kStrip + col, kPack);
      store(out, t, head * shape.head_size + cols.begin + col, width_at(cols.size(), col), 1 / total * sum);
    });
  }

  // Of `width` neighbouring positions, whose first key begins at `key`.
  KOKKOS_FORCEINLINE_FUNCTION Pack dots_with(Index t, Index head, Index key, int width) const {
    Pack dots{};
    for (Index c = 0; c < shape.head_size; ++c) {
      const float query = load(q, t, head * shape.head_size + c, 1)[0];
      dots = dots + query * load(cache, 0, key + c * ops::kCacheBlock, width);
    }
    return dots;
  }
};

}  // namespace

void Kernels::cached_attention(const ops::CachedAttention& attention) const {
  remember(attention);
  const ops::CacheShape shape = attention.shape;
  const int heads = static_cast<int>(shape.heads * attention.group());
  const int strips = static_cast<int>(ceil_div(shape.head_size, Attend::kStrip));
  for_each_team(
      target(), "ops::cached_attention::attend", {attention.out.rows * heads * strips, Attend::kFloats},
      Attend{attention.in.q, attention.cache, attention.out, shape, attention.slots, attention.positions,
             heads, strips, attention.scoring, attention.score_scale(), attention.sinks});
}

}  // namespace lockstep::portable
