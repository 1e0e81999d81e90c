#include "forecast/search.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "forecast/bounds.hpp"
#include "ops/gpu.hpp"

namespace lockstep::forecast {
namespace {

// A search ends within about a third of a second, and at the same place on any computer. Effort is counted in
// the time that a plan takes for one tensor of its model, or for this many ranks of its job.
constexpr Index kMostEffort = 250'000;
constexpr Index kRanksPerEffort = 50;

struct Candidate {
  const Job* job;
  double least_seconds;
};

// All of a layout but its micro-batch.
auto outline_of(const Job& job) {
  return std::tuple(job.parallel.tensor, job.parallel.pipeline, job.zero.stage, job.train.recompute,
                    job.zero.offload.optimizer, job.zero.offload.weights);
}

bool only_offloads_more(const Job& job, const Job& than) {
  const zero::Offload& more = job.zero.offload;
  const zero::Offload& less = than.zero.offload;
  if (std::pair(more.optimizer, more.weights) <= std::pair(less.optimizer, less.weights)) return false;
  return job.parallel.tensor == than.parallel.tensor && job.parallel.pipeline == than.parallel.pipeline &&
         job.zero.stage >= than.zero.stage && job.train.recompute == than.train.recompute;
}

Fitting search_layouts(const Job& job, const Cluster& cluster, const Rates& rates, const SearchLimits& limits,
                       Bounds& bounds, Index& effort) {
  const std::vector<Job> jobs = layouts_of(job, cluster, limits.held, limits.disk);
  std::vector<Candidate> candidates;
  for (const Job& layout : jobs) {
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
  for (const Candidate& candidate : candidates) {
    if (std::ssize(best) == limits.layouts && candidate.least_seconds >= best.back().seconds) break;
    const auto rival = std::ranges::find_if(best, [&](const Fitting::Layout& layout) {
      return outline_of(layout.job) == outline_of(*candidate.job);
    });
    if (rival != best.end() && rival->seconds <= candidate.least_seconds) continue;
    if (is_needless(*candidate.job, candidate.least_seconds)) continue;
    if (effort > kMostEffort) {
      ++fitting.untried;
      continue;
    }
    const Forecast forecast = make_forecast(*candidate.job, cluster, rates, limits.bytes_per_rank);
    effort +=
        forecast.plans_made * (forecast.plan->model.parameters.count() + cluster.ranks / kRanksPerEffort);
    if (forecast.peak_bytes > limits.bytes_per_rank) continue;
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
  if (ops::target == ops::Target::gpu)
    return "no number of such GPUs would do, so make the model or its samples smaller";
  return cluster.ranks_per_node == 1
             ? "no number of such nodes would do, so make the model or its samples smaller"
             : "put fewer ranks on a node, with more threads each, or make the model smaller";
}

}  // namespace lockstep::forecast
