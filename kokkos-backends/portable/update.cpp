#include "ops/update.hpp"

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

// What the threads need of an ops::Update, whose variant is for the host.
template <class Rule>
struct RuleOnPacks {
  Rule rule;
  ops::UpdateRates rates;
  Vector<const float> gradient_sum;
  Vector<float> weights;
  Matrix<float> moments;

  RuleOnPacks(const Rule& chosen, const ops::Update& update)
      : rule(chosen),
        rates(update.rates),
        gradient_sum(update.gradient_sum),
        weights(update.weights),
        moments(update.moments) {}

  // Of the elements from `at` on. Their new moments go to `state`.
  KOKKOS_FORCEINLINE_FUNCTION Pack direction(Index at, int width, const Pack& weight, Pack* state) const {
    const Pack gradient = load(&gradient_sum[at], width);
    for (int m = 0; m < Rule::kMoments; ++m) state[m] = load(&moments(m, at), width);
    Pack result;
    for (int i = 0; i < kPack; ++i) {
      float element[ops::kMostMoments] = {};
      for (int m = 0; m < Rule::kMoments; ++m) element[m] = state[m][i];
      result[i] = rates.direction(rule, gradient[i], weight[i], element);
      for (int m = 0; m < Rule::kMoments; ++m) state[m][i] = element[m];
    }
    return result;
  }
};

template <class Rule>
void update_packs(ops::Target target, const RuleOnPacks<Rule>& of, Tensor rounded) {
  for_each_pack(
      target, "ops::update", 1, of.weights.size, KOKKOS_LAMBDA(Index /*row*/, Index at) {
        const int width = width_at(of.weights.size, at);
        Pack weight = load(&of.weights[at], width);
        Pack state[ops::kMostMoments];
        const Pack direction = of.direction(at, width, weight, state);
        for (int i = 0; i < kPack; ++i) weight[i] -= of.rates.lr * direction[i];
        store(&of.weights[at], width, weight);
        for (int m = 0; m < Rule::kMoments; ++m) store(&of.moments(m, at), width, state[m]);
        if (is_given(rounded)) store(rounded, 0, at, width, weight);
      });
}

template <class Rule>
void measure_packs(ops::Target target, const RuleOnPacks<Rule>& of, const ops::UpdateSquares& squares) {
  constexpr Index kBlock = ops::kBlock;
  for_each_team(
      target, "ops::measure_update", {ceil_div(of.weights.size, squares.block), 2 * kBlock},
      KOKKOS_LAMBDA(const Team& team) {
        float* const weight_terms = shared_floats(team, 2 * kBlock);
        float* const direction_terms = weight_terms + kBlock;
        team_for_packs(team, kBlock, [&](Index offset) {
          const Range block = piece_of(of.weights.size, squares.block, team.league_rank());
          const Index at = block.begin + offset;
          const int width = at < block.end ? width_at(block.end, at) : 0;
          Pack weight{}, direction{};
          if (width > 0) {
            Pack state[ops::kMostMoments];
            weight = load(&of.weights[at], width);
            direction = of.direction(at, width, weight, state);
          }
          store(weight_terms + offset, kPack, weight * weight);
          store(direction_terms + offset, kPack,
                pack_of([&](int i) { return i < width ? direction[i] * direction[i] : 0.0F; }));
        });
        for (Index half = kBlock / 2; half > 0; half /= 2) {
          team.team_barrier();
          team_for(team, half, [&](int i) {
            weight_terms[i] += weight_terms[half + i];
            direction_terms[i] += direction_terms[half + i];
          });
        }
        team.team_barrier();
        team_once(team, [&] {
          squares.weights[team.league_rank()] = weight_terms[0];
          squares.directions[team.league_rank()] = direction_terms[0];
        });
      });
}

}  // namespace

void Kernels::update(const ops::Update& update) const {
  std::visit(
      [&](auto rule) { update_packs(target(), RuleOnPacks<decltype(rule)>(rule, update), update.rounded); },
      update.rule);
}

void Kernels::measure_update(const ops::Update& update, const ops::UpdateSquares& squares) const {
  std::visit([&](auto rule) { measure_packs(target(), RuleOnPacks<decltype(rule)>(rule, update), squares); },
             update.rule);
}

}  // namespace lockstep::portable
