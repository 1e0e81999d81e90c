#include "forecast/search.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <tuple>
#include <utility>

#include "core/divisors.hpp"
#include "core/error.hpp"
#include "forecast/bounds.hpp"
#include "input/keys.hpp"
#include "optim/optimizer.hpp"
#include "plan/plan.hpp"
#include "plan/training_phases.hpp"

namespace lockstep::forecast {
namespace {

using zero::Tier;

// The parts of a layer fill a node evenly, or whole nodes.
std::vector<Index> tensor_sizes(const Cluster& cluster) {
  constexpr Index kMostParts = 16;
  std::vector<Index> sizes = divisors_up_to(cluster.ranks, kMostParts);
  std::erase_if(sizes, [&](Index size) {
    return cluster.ranks_per_node % size != 0 && size % cluster.ranks_per_node != 0;
  });
  return sizes;
}

// Those that give each rank as many experts.
std::vector<Index> expert_sizes(const Job& job, const Cluster& cluster) {
  const Index replicas = cluster.ranks / (job.parallel.tensor * job.parallel.pipeline);
  const Index most = job.model.experts.count == 0 ? 1 : std::gcd(replicas, job.model.experts.count);
  return divisors_up_to(most, most);
}

// Each at least twice the one before. If the ranks can share the batch evenly, only sizes with which they do.
std::vector<Index> micro_batches(Index global_batch, Index replicas) {
  const bool is_even = global_batch % replicas == 0;
  constexpr Index kLargest = 1024;
  std::vector<Index> sizes;
  for (const Index size : divisors_up_to(is_even ? global_batch / replicas : global_batch,
                                         std::min(ceil_div(global_batch, replicas), kLargest))) {
    if (sizes.empty() || size >= 2 * sizes.back()) sizes.push_back(size);
  }
  return sizes;
}

// Stage 0 only adds to stage 2's memory and work, and stage 1 is the same as 2.
std::vector<Index> zero_stages(const Job& job) {
  if (!zero::reducer_for(job.optimizer).allows_sharding) return {job.zero.stage};
  return {2, 3};
}

const char* name_of(Tier tier) { return std::array{"none", "cpu", "nvme"}[static_cast<int>(tier)]; }

// From the least offloaded to the most. Weights leave the device only at stage 3, and after the moments.
std::vector<zero::Offload> offloads(const Job& job, const Cluster& cluster, const std::string& disk) {
  std::vector<zero::Offload> choices;
  for (const Tier tier : {Tier::device, Tier::host, Tier::disk}) {
    if (zero::tier_on(cluster.target, tier) != tier) continue;
    zero::Offload offload = job.zero.offload;
    offload.optimizer = tier;
    if (tier == Tier::disk && offload.path.empty()) offload.path = disk;
    if (tier == Tier::host || job.zero.stage < 3) {
      if (job.zero.stage == 3) offload.weights = Tier::device;
      choices.push_back(offload);
    }
    offload.weights = tier;
    if (job.zero.stage == 3) choices.push_back(offload);
  }
  return choices;
}

template <class Check>
bool passes(const Check& check) {
  try {
    check();
    return true;
  } catch (const SettingError&) {
    return false;
  }
}

// A search ends within about a third of a second, and at the same place on any computer. Effort is counted in
// the time that a plan takes for one tensor of its model, or for this many ranks of its job.
constexpr Index kMostEffort = 250'000;
constexpr Index kRanksPerEffort = 50;
// A model with many experts has tens of thousands of tensors. It gets as many plans, and takes longer.
constexpr Index kMostCountedTensors = 1000;

struct Candidate {
  const Job* job;
  double least_seconds;
};

// All of a layout but its micro-batch.
auto outline_of(const Job& job) {
  return std::tuple(job.parallel.tensor, job.parallel.pipeline, job.parallel.expert, job.zero.stage,
                    job.train.recompute, job.zero.offload.optimizer, job.zero.offload.weights);
}

bool only_offloads_more(const Job& job, const Job& than) {
  const zero::Offload& more = job.zero.offload;
  const zero::Offload& less = than.zero.offload;
  if (std::pair(more.optimizer, more.weights) <= std::pair(less.optimizer, less.weights)) return false;
  return job.parallel.tensor == than.parallel.tensor && job.parallel.pipeline == than.parallel.pipeline &&
         job.parallel.expert == than.parallel.expert && job.zero.stage >= than.zero.stage &&
         job.train.recompute == than.train.recompute;
}

Fitting search_layouts(const Job& job, const Cluster& cluster, const Rates& rates, const SearchLimits& limits,
                       Bounds& bounds, Index& effort) {
  const std::vector<Job> jobs = layouts_of(job, cluster, limits.held, limits.disk);
  std::vector<Candidate> candidates;
  for (const Job& layout : jobs) {
    if (limits.admits && !limits.admits(layout)) continue;
    const std::optional<Bounds::Least> least = bounds.of(layout, cluster.ranks);
    if (least && least->bytes <= limits.bytes_per_rank) candidates.push_back({&layout, least->seconds});
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::least_seconds);

  Fitting fitting;
  std::vector<Fitting::Layout>& best = fitting.layouts;
  std::vector<Candidate> fitted;
  // Offloading may pay for itself with a larger micro-batch.
  const auto is_needless = [&](const Job& layout, double seconds) {
    return std::ranges::any_of(fitted, [&](const Candidate& other) {
      return only_offloads_more(layout, *other.job) &&
             (layout.train.micro_batch <= other.job->train.micro_batch || seconds >= other.least_seconds);
    });
  };
  const auto if_it_fits = [&](const Job& layout) -> std::optional<Forecast> {
    Forecast forecast;
    // A key that is held, such as zero.shard_ranks, may not go with this layout.
    if (!passes([&] { forecast = make_forecast(layout, cluster, rates, limits.bytes_per_rank); }))
      return std::nullopt;
    effort += forecast.plans_made * (std::min(forecast.plan->model.parameters.count(), kMostCountedTensors) +
                                     cluster.ranks / kRanksPerEffort);
    if (forecast.peak_bytes > limits.bytes_per_rank) return std::nullopt;
    return forecast;
  };
  for (const Candidate& candidate : candidates) {
    if (std::ssize(best) == limits.layouts && candidate.least_seconds >= best.back().seconds) break;
    const auto rival = std::ranges::find_if(best, [&](const Fitting::Layout& layout) {
      return outline_of(layout.job) == outline_of(*candidate.job);
    });
    if (rival != best.end() && rival->seconds <= candidate.least_seconds) continue;
    if (is_needless(*candidate.job, candidate.least_seconds)) continue;
    if (effort > kMostEffort && !(limits.insists && best.empty())) {
      ++fitting.untried;
      continue;
    }
    const std::optional<Forecast> found = if_it_fits(*candidate.job);
    const auto fits_in = [&](Index phase) {
      return if_it_fits(plan::in_phase(*candidate.job, phase)).has_value();
    };
    if (!found || !std::ranges::all_of(limits.other_phases, fits_in)) continue;
    const Forecast& forecast = *found;
    const double seconds = forecast.step.total();
    fitted.push_back({candidate.job, seconds});
    if (is_needless(*candidate.job, seconds) || (rival != best.end() && rival->seconds <= seconds)) continue;
    if (rival != best.end()) best.erase(rival);
    best.insert(std::ranges::upper_bound(best, seconds, {}, &Fitting::Layout::seconds),
                {*candidate.job, forecast.peak_bytes, forecast.host_bytes, forecast.disk_bytes, seconds});
    if (std::ssize(best) > limits.layouts) best.pop_back();
  }
  return fitting;
}

}  // namespace

std::vector<Choice> layout_of(const Job& job) {
  return {{"parallel.tensor", std::to_string(job.parallel.tensor)},
          {"parallel.pipeline", std::to_string(job.parallel.pipeline)},
          {"parallel.expert", std::to_string(job.parallel.expert)},
          {"zero.stage", std::to_string(job.zero.stage)},
          {"train.recompute", job.train.recompute == Recompute::full ? "full" : "none"},
          {"zero.offload", name_of(job.zero.offload.optimizer)},
          {"zero.offload_weights", name_of(job.zero.offload.weights)},
          {"zero.offload_path", job.zero.offload.path},
          {"train.micro_batch", std::to_string(job.train.micro_batch)}};
}

std::vector<Choice> changes_between(const Job& from, const Job& to) {
  const std::vector<Choice> before = layout_of(from);
  std::vector<Choice> changes = layout_of(to);
  std::erase_if(changes, [&](const Choice& choice) { return std::ranges::count(before, choice) > 0; });
  return changes;
}

std::vector<Job> layouts_of(const Job& job, const Cluster& cluster, const Keys& held,
                            const std::string& disk) {
  std::vector<Job> jobs = {job};
  // Replaces each job by one for each of the key's values, which may depend on the keys before.
  const auto vary = [&](std::string_view key, const auto& setting_in, const auto& values_for) {
    if (held.contains(key)) return;
    for (Job& one : std::exchange(jobs, {})) {
      for (const auto& value : values_for(one)) {
        setting_in(one) = value;
        jobs.push_back(one);
      }
    }
  };
  const auto replicas = [&](const Job& j) { return plan::mesh_of(j, cluster.ranks).data; };
  constexpr Index kMostStages = 128;
  vary(
      "parallel.tensor", [](Job & j) -> auto& { return j.parallel.tensor; },
      [&](const Job&) { return tensor_sizes(cluster); });
  vary(
      "parallel.pipeline", [](Job & j) -> auto& { return j.parallel.pipeline; },
      [&](const Job& j) { return divisors_up_to(cluster.ranks / j.parallel.tensor, kMostStages); });
  vary(
      "parallel.expert", [](Job & j) -> auto& { return j.parallel.expert; },
      [&](const Job& j) { return expert_sizes(j, cluster); });
  std::erase_if(jobs, [&](const Job& j) { return !passes([&] { replicas(j); }); });
  vary(
      "train.micro_batch", [](Job & j) -> auto& { return j.train.micro_batch; },
      [&](const Job& j) { return micro_batches(j.train.global_batch, replicas(j)); });
  vary(
      "zero.stage", [](Job & j) -> auto& { return j.zero.stage; },
      [&](const Job& j) { return zero_stages(j); });
  if (!held.contains("zero.offload_weights")) {
    vary(
        "zero.offload", [](Job & j) -> auto& { return j.zero.offload; },
        [&](const Job& j) { return offloads(j, cluster, disk); });
  }
  std::erase_if(jobs, [&](const Job& j) {
    const bool shards_nothing =
        j.zero.stage == 3 && replicas(j) == 1 && j.zero.offload.weights == Tier::device;
    return (shards_nothing && !held.contains("zero.stage")) || !passes([&] { input::check_combination(j); });
  });
  vary(
      "train.recompute", [](Job & j) -> auto& { return j.train.recompute; },
      [](const Job&) {
        return std::array{Recompute::none, Recompute::full};
      });
  return jobs;
}

Fitting find_layouts(const Job& job, const Cluster& cluster, const Rates& rates, const SearchLimits& limits) {
  Bounds bounds(cluster, rates);
  Index effort = 0;
  return search_layouts(job, cluster, rates, limits, bounds, effort);
}

std::string what_would_fit(const Job& job, Cluster cluster, Index bytes_per_rank) {
  constexpr int kMostRanks = 1 << 16;
  Rates rates;
  assume_the_rest(rates, job.train.precision, cluster);
  const int given = cluster.ranks;
  Bounds bounds(cluster, rates);
  Index effort = kMostEffort / 2;  // it may follow another search
  for (; cluster.ranks <= std::max(given, kMostRanks); cluster.ranks *= 2) {
    const Fitting fitting =
        search_layouts(job, cluster, rates, {.bytes_per_rank = bytes_per_rank, .layouts = 1}, bounds, effort);
    if (fitting.layouts.empty() && fitting.untried > 0)
      return fmt::format("of the layouts that were tried, on up to {} ranks, none would fit", cluster.ranks);
    if (fitting.layouts.empty()) continue;
    std::string advice = "it would fit";
    if (cluster.ranks > given)
      advice += fmt::format(" on {} ranks, {} a node,", cluster.ranks, cluster.ranks_per_node);
    std::string_view joint = " with ";
    for (const Choice& change : changes_between(job, fitting.layouts.front().job))
      advice += fmt::format("{}{} = {}", std::exchange(joint, ", "), change.key, change.value);
    if (advice.ends_with(',')) advice.pop_back();
    return advice;
  }
  if (cluster.target == ops::Target::gpu)
    return "no number of such GPUs would do, so make the model or its samples smaller";
  return cluster.ranks_per_node == 1
             ? "no number of such nodes would do, so make the model or its samples smaller"
             : "put fewer ranks on a node, with more threads each, or make the model smaller";
}

}  // namespace lockstep::forecast
