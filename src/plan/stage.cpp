#include "plan/stage.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.hpp"
#include "model/freezing.hpp"

namespace lockstep::plan {
namespace {

// For each n, the fewest stretches that hold the first n costs, if none costs more than `limit` or is one.
std::vector<Index> fewest_stretches(std::span<const double> totals, double limit) {
  std::vector<Index> fewest(totals.size());
  for (Index begin = 0, end = 1; end < std::ssize(totals); ++end) {
    while (begin + 1 < end && totals[end] - totals[begin] > limit) ++begin;
    fewest[end] = fewest[begin] + 1;
  }
  return fewest;
}

}  // namespace

std::vector<Range> balance(std::span<const double> costs, int stages) {
  std::vector<double> totals(costs.size() + 1);  // of the costs before each
  std::partial_sum(costs.begin(), costs.end(), totals.begin() + 1);
  double too_low = 0;
  double limit = totals.back();
  constexpr int kHalvings = 40;
  for (int halving = 0; stages > 1 && halving < kHalvings; ++halving) {
    const double middle = (too_low + limit) / 2;
    (fewest_stretches(totals, middle).back() <= stages ? limit : too_low) = middle;
  }
  limit = std::max(limit, std::ranges::max(costs));
  const std::vector<Index> fewest = fewest_stretches(totals, limit);

  // From the end. In a tie the later stage takes more, since the earlier ones hold more activations.
  std::vector<Range> stretches(stages);
  Index end = std::ssize(costs);
  for (int stage = stages - 1; stage > 0; --stage) {
    const auto miss = [&](Index begin) {
      return std::abs(totals[end] - totals[begin] - totals[end] / (stage + 1));
    };
    Index best = end - 1;
    for (Index begin = best - 1; begin >= stage && totals[end] - totals[begin] <= limit; --begin) {
      if (fewest[best] > stage || miss(begin) <= miss(best)) best = begin;
    }
    stretches[stage] = {best, end};
    end = best;
  }
  stretches.front() = {0, end};
  return stretches;
}

std::vector<Range> stage_units(const model::Model& model, Recompute recompute, int stages) {
  const Index units = std::ssize(model.units);
  if (stages == 1) return {{0, units}};
  if (stages > units) {
    throw SettingError(
        "parallel.pipeline",
        fmt::format("is more than the model's {0} layers, counting its two ends; use at most {0}", units));
  }
  std::vector<double> costs = model::flops_by_unit(model);
  for (Index unit = model::lowest_trained(model); recompute == Recompute::full && unit < units; ++unit) {
    if (model.units[unit]->footprint().saved > 0) costs[unit] += model.units[unit]->forward_flops();
  }
  return balance(costs, stages);
}

Stage take_stage(model::Model& model, Recompute recompute, const comm::Mesh& mesh, int rank) {
  const int number = mesh.stage_of(rank);
  Stage stage{.number = number,
              .count = mesh.pipeline,
              .units = stage_units(model, recompute, mesh.pipeline)[number],
              .lowest_trained = model::lowest_trained(model)};
  if (stage.count == 1) return stage;

  struct Uses {
    bool here, elsewhere;
    int units;
  };
  std::vector<Uses> uses(model.parameters.group_count());
  for (Index unit = 0; unit < std::ssize(model.units); ++unit) {
    const bool here = stage.units.begin <= unit && unit < stage.units.end;
    for (const model::GroupId group : model.units[unit]->groups()) {
      (here ? uses[group].here : uses[group].elsewhere) = true;
      ++uses[group].units;
    }
  }
  for (model::GroupId group = 0; group < std::ssize(uses); ++group) {
    const auto [here, elsewhere, units] = uses[group];
    for (Index id = model.parameters.members(group).begin; id < model.parameters.members(group).end; ++id) {
      if (!here) model.parameters[id].held = Selection::none();
      if (here && elsewhere && !stage.is_first()) model.parameters[id].is_copy = true;
    }
    if (units < 2 || !model.parameters.trains(group)) continue;
    stage.tied_bytes = model.units.front()->footprint().tied_rows;
    if (!here) continue;
    stage.tied.push_back(group);
    model.parameters.mark_joined(group);
  }
  return stage;
}

}  // namespace lockstep::plan
