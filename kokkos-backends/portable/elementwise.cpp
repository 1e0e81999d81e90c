#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {

void Kernels::dropout(const ops::Dropout& dropout, ConstTensor x, ConstTensor residual, Tensor y) const {
  for_each_pack(
      target(), "ops::dropout", x.rows, x.cols, KOKKOS_LAMBDA(Index t, Index h) {
        const Pack kept = load(x, t, h) * pack_of([&](int i) { return dropout.factor(t, h + i); });
        store(y, t, h, is_given(residual) ? load(residual, t, h) + kept : kept);
      });
}

void Kernels::gate_forward(ops::Gating f, ConstTensor gate, ConstTensor x, Tensor y) const {
  for_each_pack(
      target(), "ops::gate::forward", x.rows, x.cols, KOKKOS_LAMBDA(Index t, Index h) {
        const Pack z = load(gate, t, h);
        store(y, t, h, pack_of([&](int i) { return ops::activate(f, z[i]).value; }) * load(x, t, h));
      });
}

void Kernels::gate_backward(ops::Gating f, ConstTensor gate, ConstTensor x, Tensor d, Tensor d_gate) const {
  for_each_pack(
      target(), "ops::gate::backward", x.rows, x.cols, KOKKOS_LAMBDA(Index t, Index h) {
        const Pack z = load(gate, t, h);
        const Pack d_y = load(d, t, h);
        store(d, t, h, d_y * pack_of([&](int i) { return ops::activate(f, z[i]).value; }));
        store(d_gate, t, h,
              d_y * load(x, t, h) * pack_of([&](int i) { return ops::activate(f, z[i]).slope; }));
      });
}

void Kernels::ordered_sum(const ops::OrderedSum& sum) const {
  Kokkos::Array<ConstTensor, ops::kMostParts> terms;
  for (Index part = 0; part < ops::kMostParts; ++part) terms[part] = sum.terms[part];
  const bool accumulate = sum.accumulate;
  const Vector<float> totals = sum.sum;
  const Vector<float> block_squares = sum.block_squares;
  const Index length = sum.block;
  for_each_team(
      target(), "ops::ordered_sum", {ceil_div(totals.size, length), Reducer::kFloats},
      KOKKOS_LAMBDA(const Team& team) {
        const Range block = piece_of(totals.size, length, team.league_rank());
        const float squares = Reducer(team).sum_of_row(block.size(), [&](Index offset) {
          const Index i = block.begin + offset;
          const int width = width_at(block.end, i);
          const auto rows_of = [&](int part) {
            // -0 + x is x for every x, both zeros included.
            Pack total =
                accumulate && part == 0 ? load(&totals[i], width) : pack_of([](int) { return -0.0F; });
            for (Index row = 0; row < terms[part].rows; ++row)
              total = total + load(terms[part], row, i, width);
            return total;
          };
          const auto four_from = [&](int first) {
            return (rows_of(first) + rows_of(first + 1)) + (rows_of(first + 2) + rows_of(first + 3));
          };
          const Pack total = four_from(0) + four_from(4);
          store(&totals[i], width, total);
          return total * total;
        });
        if (!block_squares.empty()) team_once(team, [&] { block_squares[team.league_rank()] = squares; });
      });
}

void Kernels::convert(ConstTensor from, Tensor to) const {
  for_each_pack(
      target(), "ops::convert", from.rows, from.cols,
      KOKKOS_LAMBDA(Index row, Index col) { store(to, row, col, load(from, row, col)); });
}

// Box and Muller's transform turns one draw into elements 2p and 2p + 1.
void Kernels::fill_normal(RandomKey key, Index first, float mean, float deviation,
                          Vector<float> values) const {
  const Index first_pair = first / 2;
  const Index pairs = ceil_div(first + values.size, 2) - first_pair;
  for_each(
      "ops::fill_normal", pairs, KOKKOS_LAMBDA(Index offset) {
        const std::uint64_t bits = key.at(first_pair + offset).bits();
        const float uniform = (static_cast<float>(static_cast<std::uint32_t>(bits >> 32)) + 0.5F) * 0x1p-32F;
        const float half_turns = static_cast<float>(static_cast<std::int32_t>(bits)) * 0x1p-31F;
        const float radius = deviation * std::sqrt(-2 * math::log(uniform));
        const float even = mean + radius * math::cos_pi(half_turns);
        const float odd = mean + radius * math::sin_pi(half_turns);
        const Index i = 2 * (first_pair + offset) - first;
        if (i >= 0) values[i] = even;
        if (i + 1 < values.size) values[i + 1] = odd;
      });
}

}  // namespace lockstep::portable
