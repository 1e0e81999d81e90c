#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {

// A team takes a token, whose angles serve all heads.
void Kernels::rotate(const ops::Rotation& rotation, const ops::Places& places, bool backwards,
                     Tensor x) const {
  const Index pairs = rotation.pairs;
  const int packs = static_cast<int>(ceil_div(pairs, kPack));  // in half a head
  const Index heads = x.cols / rotation.head_size;
  for_each_team(
      target(), "ops::rotate", {x.rows, 2 * packs * kPack}, KOKKOS_LAMBDA(const Team& team) {
        const Index t = team.league_rank();
        float* const cosines = shared_floats(team, 2 * packs * kPack);
        float* const sines = cosines + packs * kPack;
        team_for(team, pairs, [&](int pair) {
          const Index length = rotation.longest_short > 0 ? places.lengths[t] : 0;
          const float angle = static_cast<float>(places.positions[t]) * rotation.frequency(pair, length);
          cosines[pair] = rotation.magnitude * std::cos(angle);
          sines[pair] = (backwards ? -rotation.magnitude : rotation.magnitude) * std::sin(angle);
        });
        team.team_barrier();
        team_for(team, heads * packs, [&](int item) {
          const int pair = item % packs * kPack;
          const int width = width_at(pairs, pair);
          const Index col = item / packs * rotation.head_size + pair;
          const Pack cos = load(cosines + pair, width);
          const Pack sin = load(sines + pair, width);
          const Pack u = load(x, t, col, width);
          const Pack w = load(x, t, col + pairs, width);
          store(x, t, col, width, u * cos + -1.0F * (w * sin));
          store(x, t, col + pairs, width, w * cos + u * sin);
        });
        team.team_barrier();
      });
}

}  // namespace lockstep::portable
