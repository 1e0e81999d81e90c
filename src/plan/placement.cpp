#include "plan/placement.hpp"

#include <algorithm>
#include <set>

#include "core/index.hpp"

namespace lockstep::plan {
namespace {

using Shares = std::vector<Processors>;

bool is_subset(const Processors& part, const Processors& whole) { return (part & ~whole).none(); }

Index domains_spanned(std::span<const Core> node, const Shares& shares) {
  Index total = 0;
  for (const Processors& share : shares) {
    std::set<int> domains;
    for (const Core& core : cores_within(node, share)) domains.insert(core.domain);
    total += std::ssize(domains);
  }
  return total;
}

bool have_cores_in_common(std::span<const Core> node, const Shares& shares) {
  return std::ranges::any_of(node, [&](const Core& core) {
    return std::ranges::count_if(shares, [&](const auto& share) { return (share & core.processors).any(); }) >
           1;
  });
}

// Equal, since a job goes at the pace of its slowest rank. Nothing if there are fewer cores than ranks.
std::optional<Shares> equal_runs(std::span<const Core> node, const Processors& pool, Index ranks) {
  const std::vector<Core> cores = cores_within(node, pool);
  const Index each = std::ssize(cores) / ranks;
  if (each == 0) return std::nullopt;
  Shares shares(ranks);
  for (Index rank = 0; rank < ranks; ++rank) {
    const Index first = share_of(std::ssize(cores), ranks, rank).begin;
    for (const Core& core : std::span(cores).subspan(first, each)) shares[rank] |= core.processors;
  }
  return shares;
}

// Open MPI gives each rank a core of its own, or whole domains. Anything else comes from a wrapper of the
// user's, such as taskset.
bool looks_like_a_default(std::span<const Core> node, const Shares& given, const Processors& unbound) {
  const auto is_one_core = [&](const Processors& share) { return cores_within(node, share).size() == 1; };
  const auto is_whole_domains = [&](const Processors& share) {
    std::set<int> domains;
    for (const Core& core : cores_within(node, share)) domains.insert(core.domain);
    return std::ranges::all_of(node, [&](const Core& core) {
      return !domains.contains(core.domain) || is_subset(core.processors & unbound, share);
    });
  };
  return (std::ranges::all_of(given, is_one_core) && !have_cores_in_common(node, given)) ||
         std::ranges::all_of(given, is_whole_domains);
}

// Ranks with the same processors divide them, so that each stays in the socket that it was given.
Shares divide_among_equals(std::span<const Core> node, const Shares& given) {
  Shares shares = given;
  for (auto mine = given.begin(); mine != given.end(); ++mine) {
    if (const auto runs = equal_runs(node, *mine, std::ranges::count(given, *mine)))
      shares[mine - given.begin()] = (*runs)[std::count(given.begin(), mine, *mine)];
  }
  return shares;
}

}  // namespace

std::vector<Core> cores_within(std::span<const Core> node, const Processors& processors) {
  std::vector<Core> cores;
  for (const Core& core : node) {
    if (const Processors part = core.processors & processors; part.any())
      cores.push_back({part, core.domain});
  }
  std::ranges::stable_sort(cores, {}, &Core::domain);
  return cores;
}

std::vector<Processors> divide_cores(std::span<const Core> node, std::span<const Binding> ranks) {
  Shares given;
  Processors allowed = ~Processors();
  Processors unbound = ~Processors();
  for (const Binding& rank : ranks) {
    given.push_back(rank.given);
    allowed &= rank.allowed;
    unbound &= rank.unbound;
  }
  const Processors used = union_of(given);
  const bool widens = (unbound & allowed & ~used).any() && looks_like_a_default(node, given, unbound);
  const Processors pool = widens ? used | (unbound & allowed) : used;

  Shares kept = divide_among_equals(node, given);
  const std::optional<Shares> runs = equal_runs(node, pool, std::ssize(ranks));
  if (!runs || !is_subset(pool, allowed)) return kept;
  if (widens || have_cores_in_common(node, kept)) return *runs;
  // Unequal shares are somebody's choice.
  const bool is_scattered =
      std::ranges::equal(kept, *runs, [](const auto& a, const auto& b) { return a.count() == b.count(); }) &&
      domains_spanned(node, *runs) < domains_spanned(node, kept);
  return is_scattered ? *runs : kept;
}

// A second thread on a core would only compete for its multiply-add units.
ThreadCount count_threads(std::span<const Core> node, std::span<const Processors> ranks, int rank,
                          std::optional<int> asked, std::optional<double> quota) {
  const Processors used = union_of(ranks);
  double cores = 0;
  double processors = 0;
  for (const Core& core : node) {
    const auto has_it = [&](const Processors& share) { return (share & core.processors).any(); };
    if (!has_it(ranks[rank])) continue;
    const double part = 1.0 / std::ranges::count_if(ranks, has_it);
    cores += part;
    processors += part * (core.processors & used).count();
  }
  if (quota) processors = std::min(processors, *quota / ranks.size());
  constexpr double kRounding = 1e-6;
  if (asked && *asked <= processors + kRounding) return {*asked, processors};
  return {std::max(1, static_cast<int>(std::min(cores, processors) + kRounding)), processors};
}

std::vector<int> assign_gpus(std::span<const Processors> ranks, std::span<const Processors> gpus) {
  constexpr int kNone = -1;
  std::vector<int> chosen(ranks.size(), kNone);
  while (std::ranges::count(chosen, kNone) > 0) {
    std::vector<int> free;
    free.reserve(gpus.size());
    for (int gpu = 0; gpu < std::ssize(gpus); ++gpu) free.push_back(gpu);
    // A rank that has no GPU near it must not take another's.
    for (const bool must_be_near : {true, false}) {
      for (std::size_t rank = 0; rank < ranks.size() && !free.empty(); ++rank) {
        if (chosen[rank] != kNone) continue;
        const auto nearness = [&](int gpu) { return (gpus[gpu] & ranks[rank]).count(); };
        const auto nearest = std::ranges::max_element(free, {}, nearness);
        if (must_be_near && nearness(*nearest) == 0) continue;
        chosen[rank] = *nearest;
        free.erase(nearest);
      }
    }
  }
  return chosen;
}

}  // namespace lockstep::plan
