#include "forecast/layouts.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/divisors.hpp"
#include "core/error.hpp"
#include "input/keys.hpp"
#include "ops/gpu.hpp"
#include "optim/optimizer.hpp"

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

// Stage 0 only adds to stage 2's memory and work, and stage 1 differs from 2 only without a fixed order.
std::vector<Index> zero_stages(const Job& job, Index replicas) {
  if (!zero::reducer_for(job.optimizer).allows_sharding) return {job.zero.stage};
  return job.zero.reproducible || replicas == 1 ? std::vector<Index>{2, 3} : std::vector<Index>{1, 2, 3};
}

const char* name_of(Tier tier) { return std::array{"none", "cpu", "nvme"}[static_cast<int>(tier)]; }

// From the least offloaded to the most. Weights leave the device only at stage 3, and after the moments.
std::vector<zero::Offload> offloads(const Job& job, const std::string& disk) {
  std::vector<zero::Offload> choices;
  for (const Tier tier : {Tier::device, Tier::host, Tier::disk}) {
    if (tier == Tier::host && ops::target == ops::Target::cpu) continue;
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

bool is_accepted(const Job& job) {
  try {
    input::check_combination(job);
    return true;
  } catch (const SettingError&) {
    return false;
  }
}

std::vector<Choice> layout_of(const Job& job) {
  return {{"parallel.tensor", std::to_string(job.parallel.tensor)},
          {"parallel.pipeline", std::to_string(job.parallel.pipeline)},
          {"zero.stage", std::to_string(job.zero.stage)},
          {"train.recompute", job.train.recompute == Recompute::full ? "full" : "none"},
          {"zero.offload", name_of(job.zero.offload.optimizer)},
          {"zero.offload_weights", name_of(job.zero.offload.weights)},
          {"zero.offload_path", job.zero.offload.path},
          {"train.micro_batch", std::to_string(job.train.micro_batch)}};
}

}  // namespace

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
  const auto replicas = [&](const Job& j) {
    return cluster.ranks / (j.parallel.tensor * j.parallel.pipeline);
  };
  constexpr Index kMostStages = 128;
  vary(
      "parallel.tensor", [](Job & j) -> auto& { return j.parallel.tensor; },
      [&](const Job&) { return tensor_sizes(cluster); });
  vary(
      "parallel.pipeline", [](Job & j) -> auto& { return j.parallel.pipeline; },
      [&](const Job& j) { return divisors_up_to(cluster.ranks / j.parallel.tensor, kMostStages); });
  std::erase_if(jobs,
                [&](const Job& j) { return cluster.ranks % (j.parallel.tensor * j.parallel.pipeline) != 0; });
  vary(
      "train.micro_batch", [](Job & j) -> auto& { return j.train.micro_batch; },
      [&](const Job& j) { return micro_batches(j.train.global_batch, replicas(j)); });
  vary(
      "zero.stage", [](Job & j) -> auto& { return j.zero.stage; },
      [&](const Job& j) { return zero_stages(j, replicas(j)); });
  if (!held.contains("zero.offload_weights")) {
    vary(
        "zero.offload", [](Job & j) -> auto& { return j.zero.offload; },
        [&](const Job& j) { return offloads(j, disk); });
  }
  std::erase_if(jobs, [&](const Job& j) {
    const bool shards_nothing =
        j.zero.stage == 3 && replicas(j) == 1 && j.zero.offload.weights == Tier::device;
    return (shards_nothing && !held.contains("zero.stage")) || !is_accepted(j);
  });
  vary(
      "train.recompute", [](Job & j) -> auto& { return j.train.recompute; },
      [](const Job&) {
        return std::array{Recompute::none, Recompute::full};
      });
  return jobs;
}

}  // namespace lockstep::forecast
