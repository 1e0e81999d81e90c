#include "store/retention.hpp"

#include <algorithm>

namespace lockstep::store {
namespace {

bool is_among(const std::vector<Index>& steps, Index step) { return std::ranges::count(steps, step) > 0; }

}  // namespace

void Retention::mark_milestones(const std::vector<Index>& steps, std::optional<Index> every) {
  for (const Index step : steps) {
    if (every && step % *every == 0 && !is_among(milestones, step)) milestones.push_back(step);
  }
}

void Retention::mark_timed(Index step) {
  // Earlier ones have been deleted long since.
  constexpr Index kRemembered = 64;
  timed.push_back(step);
  if (std::ssize(timed) > keep + kRemembered) timed.erase(timed.begin());
}

std::vector<Index> Retention::expendable(const std::vector<Index>& steps) const {
  std::vector<Index> others = steps;
  std::erase_if(others, [&](Index step) {
    return step == steps.back() || step == healthy_before ||
           step == (healthy > 0 ? healthy : steps.front()) || is_among(milestones, step);
  });
  std::ranges::stable_partition(others, [&](Index step) { return is_among(timed, step); });
  return others;
}

std::vector<Index> Retention::superseded(const std::vector<Index>& steps) const {
  if (steps.empty()) return {};
  // In the order of their claim: the newest, the regular ones, and timed ones that no regular one follows.
  std::vector<Index> kept(steps.rbegin(), steps.rend());
  const auto is_regular = [&](Index step) { return !is_among(timed, step); };
  const auto newest_regular = std::ranges::find_if(kept, is_regular);
  kept.erase(std::stable_partition(newest_regular, kept.end(), is_regular), kept.end());
  std::stable_partition(kept.begin() + 1, kept.end(), is_regular);
  kept.resize(std::min(std::ssize(kept), keep));

  std::vector<Index> others = expendable(steps);
  std::erase_if(others, [&](Index step) { return is_among(kept, step); });
  return others;
}

}  // namespace lockstep::store
