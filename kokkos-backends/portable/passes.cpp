#include "portable/passes.hpp"

#include "portable/launch.hpp"

namespace lockstep::portable {

void finish_product(ops::Target target, Tensor out, ConstTensor bias, const ops::Epilogue& epilogue) {
  const ConstTensor residual = epilogue.residual;
  const ops::Dropout dropout = epilogue.dropout;
  const float cap = epilogue.cap;
  if (!bias.empty() || !residual.empty() || cap > 0) {
    for_each_pack(
        target, "ops::matmul::residual", out.rows, out.cols, KOKKOS_LAMBDA(Index t, Index h) {
          Pack value = load(out, t, h);
          if (is_given(bias)) value = value + load(bias, 0, h);
          if (is_given(residual))
            value = load(residual, t, h) + value * pack_of([&](int i) { return dropout.factor(t, h + i); });
          store(out, t, h, pack_of([&](int i) { return ops::capped(value[i], cap); }));
        });
  }

  const ops::Activation activation = epilogue.activation;
  const Tensor gate = epilogue.gate;
  const Tensor activated = epilogue.activated;
  if (!activated.empty()) {
    for_each_pack(
        target, "ops::matmul::activation", out.rows, out.cols, KOKKOS_LAMBDA(Index t, Index h) {
          const Pack value = load(out, t, h);
          const Pack input = is_given(gate) ? load(gate, t, h) : value;
          const Pack f = pack_of([&](int i) { return ops::activate(activation, input[i]).value; });
          const Pack factor = pack_of([&](int i) { return ops::gated_factor(activation, value[i]).value; });
          store(activated, t, h, is_given(gate) ? f * factor : f);
        });
  }

  const Tensor z = epilogue.activation_backward;
  if (!z.empty()) {
    for_each_pack(
        target, "ops::matmul::activation_backward", out.rows, out.cols, KOKKOS_LAMBDA(Index t, Index h) {
          const Pack d_activated = load(out, t, h);
          const Pack saved = load(z, t, h);
          const Pack input = is_given(gate) ? load(gate, t, h) : saved;
          Pack slope;
          const Pack f = pack_of([&](int i) {
            const ops::Activated both = ops::activate(activation, input[i]);
            slope[i] = both.slope;
            return both.value;
          });
          const Pack factor = pack_of([&](int i) { return ops::gated_factor(activation, saved[i]).value; });
          const Pack passes = pack_of([&](int i) { return ops::gated_factor(activation, saved[i]).slope; });
          if (is_given(gate)) store(gate, t, h, d_activated * factor * slope);
          store(z, t, h, is_given(gate) ? f * factor : f);
          // A choice between the two packs themselves would put both in memory.
          store(out, t, h, is_given(gate) ? d_activated * f * passes : d_activated * slope);
        });
  }
}

// A team takes a strip of columns. Its lanes are a few packs wide, and the rest of them take turns at the
// rows.
void sum_rows(ops::Target target, ConstTensor terms, Index each, Tensor sums) {
  constexpr int kPacks = 8;
  constexpr int kStrip = kPacks * kPack;
  constexpr int kTurns = kLanes / kPacks;
  const int strips = static_cast<int>(ceil_div(terms.cols, kStrip));
  for_each_team(
      target, "ops::sum_rows", {sums.rows * strips, kLanes * kPack}, KOKKOS_LAMBDA(const Team& team) {
        float* const partial = shared_floats(team, kLanes * kPack);  // [kTurns, kStrip]
        const Index sum = team.league_rank() / strips;
        const Range rows = piece_of(terms.rows, each, sum);
        const Range cols = piece_of(terms.cols, kStrip, team.league_rank() % strips);
        team_for(team, kLanes, [&](int lane) {
          const Index col = cols.begin + lane % kPacks * kPack;
          Pack total{};
          for (Index row = rows.begin + lane / kPacks; row < rows.end && col < cols.end; row += kTurns)
            total = total + load(terms, row, col);
          store(partial + lane * kPack, kPack, total);
        });
        team.team_barrier();
        team_for_packs(team, cols.size(), [&](Index col) {
          Pack total{};
          for (int turn = 0; turn < kTurns; ++turn)
            total = total + load(partial + turn * kStrip + col, kPack);
          store(sums, sum, cols.begin + col, total);
        });
        team.team_barrier();
      });
}

void clear(ops::Target target, Tensor x) {
  for_each_pack(
      target, "ops::clear", x.rows, x.cols,
      KOKKOS_LAMBDA(Index row, Index col) { store(x, row, col, Pack{}); });
}

void scale(Vector<const float> from, float factor, Vector<float> to) {
  for_each(
      "ops::scale", from.size, KOKKOS_LAMBDA(Index i) { to[i] = factor * from[i]; });
}

void fill(Vector<std::int64_t> values, std::int64_t value) {
  for_each(
      "ops::fill", values.size, KOKKOS_LAMBDA(Index i) { values[i] = value; });
}

}  // namespace lockstep::portable
