#include "forecast/forecast.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "model/freezing.hpp"
#include "plan/fit.hpp"
#include "plan/libraries.hpp"
#include "plan/shard_ranks.hpp"

namespace lockstep::forecast {
namespace {

struct StageLoad {
  double flops = 0;
  double trained = 0;  // parameters
  double frozen = 0;
  double activations = 0;  // of all the micro-batches that it holds at once
};

std::vector<StageLoad> stage_loads(const Job& job, const plan::Plan& plan) {
  const model::Model& model = plan.model;
  const std::vector<double> flops = model::flops_by_unit(model);
  std::vector<StageLoad> loads;
  for (const Range units : plan::stage_units(model, job.train.recompute, plan.mesh.pipeline)) {
    const double held = std::min(plan.mesh.pipeline - std::ssize(loads), plan.batch_plan.rounds());
    StageLoad& load = loads.emplace_back();
    for (Index unit = units.begin; unit < units.end; ++unit) {
      load.flops += flops[unit];
      const model::Footprint footprint = model.units[unit]->footprint();
      if (unit >= plan.stage.lowest_trained) load.activations += held * (footprint.output + footprint.saved);
      for (const model::GroupId group : model.units[unit]->groups()) {
        const Range members = model.parameters.members(group);
        for (Index id = members.begin; id < members.end; ++id) {
          const model::Parameter& parameter = model.parameters[id];
          (parameter.trained ? load.trained : load.frozen) += parameter.whole_size();
        }
      }
    }
  }
  return loads;
}

// The two ends, and of those between them, the first with the most of something.
std::set<int> telling_stages(const std::vector<StageLoad>& loads) {
  const int last = static_cast<int>(loads.size()) - 1;
  std::set<int> stages = {0, last};
  for (const auto measure :
       {&StageLoad::flops, &StageLoad::trained, &StageLoad::frozen, &StageLoad::activations}) {
    if (last > 1)
      stages.insert(std::ranges::max_element(loads.begin() + 1, loads.end() - 1, {}, measure) -
                    loads.begin());
  }
  return stages;
}

// A stage first waits for the forward passes of those before it, and in the end for their backward passes. It
// waits for the later stages twice, for its first gradient and its last, but meanwhile has passes of its own.
Cost with_bubbles(const RankStep& step, int stage, std::span<const double> round_seconds, Index rounds) {
  const double before = std::accumulate(round_seconds.begin(), round_seconds.begin() + stage, 0.0);
  const double after = std::accumulate(round_seconds.begin() + stage + 1, round_seconds.end(), 0.0);
  Cost cost = step.rounds;
  cost[Part::pipeline] += before;
  if (const double lag = std::ssize(round_seconds) - 1 - stage; lag > 0) {
    const double ahead = std::min<double>(lag, rounds - 1);
    const double own = ahead * round_seconds[stage];
    // Those that are ahead are a third forward and two thirds backward. With few rounds, the two waits are
    // one.
    const double waits = std::max(0.0, after - own / 3) + std::max(0.0, after - 2 * own / 3);
    cost[Part::pipeline] += std::max(0.0, waits - after * (lag - ahead) / lag);
  }
  cost.add(step.closing);
  return cost;
}

Cost slowest_stage(const std::map<int, RankStep>& steps, const std::vector<StageLoad>& loads, Index rounds) {
  double simulated_seconds = 0;
  double simulated_flops = 0;
  for (const auto& [stage, step] : steps) {
    simulated_seconds += step.rounds.total();
    simulated_flops += loads[stage].flops;
  }
  std::vector<double> round_seconds;
  for (int stage = 0; stage < std::ssize(loads); ++stage) {
    const double seconds = steps.contains(stage) ? steps.at(stage).rounds.total()
                                                 : simulated_seconds * loads[stage].flops / simulated_flops;
    round_seconds.push_back(seconds / rounds);
  }
  Cost slowest;
  for (const auto& [stage, step] : steps) {
    const Cost cost = with_bubbles(step, stage, round_seconds, rounds);
    if (cost.total() > slowest.total()) slowest.seconds = cost.seconds;
    for (std::size_t channel = 0; channel < cost.bytes.size(); ++channel)
      slowest.bytes[channel] = std::max(slowest.bytes[channel], cost.bytes[channel]);
    slowest.all_to_all_bytes = std::max(slowest.all_to_all_bytes, cost.all_to_all_bytes);
  }
  return slowest;
}

Forecast forecast_as_set(const Job& job, const Cluster& cluster, const Rates& rates,
                         std::optional<Index> most_bytes) {
  const comm::Topology topology(cluster.ranks,
                                plan::may_share_memory(job, cluster.target) ? cluster.ranks_per_node : 1);
  const comm::Mesh mesh = plan::mesh_of(job, cluster.ranks);
  Forecast forecast;
  std::vector<StageLoad> loads;
  std::map<int, RankStep> steps;
  for (std::set<int> stages = {0}; !stages.empty(); stages.erase(stages.begin())) {
    const int stage = *stages.begin();
    // Where a size does not divide, the first tensor rank's share is among the larger, and the last
    // replica's.
    const int rank = mesh.rank_at(0, mesh.data - 1, stage);
    const auto plan = std::make_shared<const plan::Plan>(job, topology, rank, cluster.target);
    ++forecast.plans_made;
    if (const Index peak = plan::peak_bytes(*plan, cluster.threads) + plan::library_bytes(job, *plan);
        peak > forecast.peak_bytes) {
      forecast.rank = rank;
      forecast.plan = plan;
      forecast.peak_bytes = peak;
    }
    if (most_bytes && forecast.peak_bytes > *most_bytes) return forecast;
    const plan::MemoryUse memory = plan->memory();
    forecast.host_bytes = std::max(forecast.host_bytes, memory.host.total());
    forecast.disk_bytes = std::max(forecast.disk_bytes, memory.disk.total());
    steps[stage] = simulate_step(*plan, rank, cluster, rates);
    if (stage > 0) continue;
    loads = stage_loads(job, *plan);
    stages.merge(telling_stages(loads));
  }
  forecast.step = slowest_stage(steps, loads, forecast.plan->batch_plan.rounds());
  return forecast;
}

}  // namespace

Forecast make_forecast(const Job& job, const Cluster& cluster, const Rates& rates,
                       std::optional<Index> most_bytes) {
  if (job.zero.shard_ranks) return forecast_as_set(job, cluster, rates, most_bytes);
  const std::vector<Index> choices =
      plan::shard_rank_choices(job, {cluster.ranks, cluster.ranks_per_node}, cluster.target);
  std::map<Index, Forecast> forecasts;
  int plans_made = 0;
  const auto forecast_with = [&](Index shard_ranks) -> Forecast& {
    if (forecasts.contains(shard_ranks)) return forecasts.at(shard_ranks);
    Job trial = job;
    trial.zero.shard_ranks = shard_ranks;
    Forecast& forecast = forecasts[shard_ranks] = forecast_as_set(trial, cluster, rates, most_bytes);
    plans_made += forecast.plans_made;
    return forecast;
  };
  Forecast& chosen = forecast_with(plan::first_fitting(choices, [&](Index choice, double factor) {
    return !most_bytes ||
           factor * static_cast<double>(forecast_with(choice).peak_bytes) <= static_cast<double>(*most_bytes);
  }));
  chosen.plans_made = plans_made;
  return std::move(chosen);
}

}  // namespace lockstep::forecast
