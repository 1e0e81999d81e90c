#include "prepare/groups.hpp"

#include <algorithm>
#include <queue>
#include <utility>

namespace lockstep::prepare {
namespace {

// The share of the time for which the mean rank must work. Below it, larger groups are faster.
constexpr double kLeastEfficiency = 0.8;

// Opening a file costs about as much as reading this many bytes.
double cost_of(Index size) { return static_cast<double>(size) + 4096; }

}  // namespace

std::vector<Group> form_groups(std::span<const Index> sizes, Index ranks) {
  double total = 0;
  for (const Index size : sizes) total += cost_of(size);

  for (Index count = std::min(ranks, std::ssize(sizes)); count > 1; count /= 2) {
    // A file goes where its middle falls among `count` equal shares.
    std::vector<Group> groups;
    std::vector<double> costs;
    double before = 0;
    for (Index file = 0, last_share = -1; file < std::ssize(sizes); before += cost_of(sizes[file++])) {
      const auto share =
          static_cast<Index>((before + cost_of(sizes[file]) / 2) / total * static_cast<double>(count));
      if (std::exchange(last_share, share) != share) {
        groups.push_back({.files = {file, file}, .ranks = {0, 1}});
        costs.push_back(0);
      }
      ++groups.back().files.end;
      costs.back() += cost_of(sizes[file]);
    }

    std::priority_queue<std::pair<double, std::size_t>> busiest;
    for (std::size_t group = 0; group < groups.size(); ++group) busiest.emplace(costs[group], group);
    for (Index spare = ranks - std::ssize(groups); spare > 0; --spare) {
      const std::size_t group = busiest.top().second;
      busiest.pop();
      busiest.emplace(costs[group] / static_cast<double>(++groups[group].ranks.end), group);
    }
    if (total / static_cast<double>(ranks) < kLeastEfficiency * busiest.top().first) continue;

    for (Index first = 0; Group & group : groups) {
      group.ranks = {first, first + group.ranks.size()};
      first = group.ranks.end;
    }
    return groups;
  }
  return {{.files = {0, std::ssize(sizes)}, .ranks = {0, ranks}}};
}

}  // namespace lockstep::prepare
