// What Muon needs beside products.
#include <cmath>
#include <cstdint>

#include "ops/update.hpp"
#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

// A team moves a tile, whose lines stay in cache until all of their elements have been read.
template <class Bits>
void transpose_tiles(ops::Target target, Matrix<const Bits> from, Matrix<Bits> to) {
  constexpr Index kTile = 32;
  const Index across = ceil_div(to.cols, kTile);
  for_each_team(
      target, "ops::transpose", {ceil_div(to.rows, kTile) * across}, KOKKOS_LAMBDA(const Team& team) {
        const Range rows = piece_of(to.rows, kTile, team.league_rank() / across);
        const Range cols = piece_of(to.cols, kTile, team.league_rank() % across);
        team_for(team, cols.size(), [&](int col) {
          for (Index row = rows.begin; row < rows.end; ++row)
            to(row, cols.begin + col) = from(cols.begin + col, row);
        });
      });
}

}  // namespace

void Kernels::advance_momentum(const ops::Momentum& momentum) const {
  for_each_pack(
      target(), "ops::advance_momentum", 1, momentum.values.size, KOKKOS_LAMBDA(Index /*row*/, Index at) {
        const int width = width_at(momentum.values.size, at);
        const Pack gradient = momentum.gradient_scale * load(&momentum.gradient_sum[at], width);
        const Pack before = load(&momentum.values[at], width);
        const Pack mean = pack_of([&](int i) { return momentum.mean.after(before[i], gradient[i]); });
        store(&momentum.values[at], width, mean);
        store(momentum.blended, 0, at, width,
              pack_of([&](int i) { return momentum.blend.after(mean[i], gradient[i]); }));
      });
}

void Kernels::normalise(ConstTensor x, float norm, float least, Tensor y, Vector<float> scratch) const {
  for_each_team(
      target(), "ops::normalise::rows", {x.rows, Reducer::kFloats}, KOKKOS_LAMBDA(const Team& team) {
        const float squares = Reducer(team).sum_of_row(x.cols, [&](Index col) {
          const Pack values = load(x, team.league_rank(), col);
          return values * values;
        });
        team_once(team, [&] { scratch[team.league_rank()] = squares; });
      });
  for_each_team(
      target(), "ops::normalise::factor", {1, Reducer::kFloats}, KOKKOS_LAMBDA(const Team& team) {
        const float squares = Reducer(team).sum_of_row(
            x.rows, [&](Index row) { return load(&scratch[row], width_at(x.rows, row)); });
        team_once(team, [&] { scratch[x.rows] = norm / std::fmax(std::sqrt(squares), least); });
      });
  for_each_pack(
      target(), "ops::normalise::scale", x.rows, x.cols,
      KOKKOS_LAMBDA(Index row, Index col) { store(y, row, col, scratch[x.rows] * load(x, row, col)); });
}

void Kernels::transpose(ConstTensor from, Tensor to) const {
  if (to.precision == Precision::fp32) return transpose_tiles(target(), from.as<float>(), to.as<float>());
  transpose_tiles(target(), from.as<std::uint16_t>(), to.as<std::uint16_t>());
}

}  // namespace lockstep::portable
