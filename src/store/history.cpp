#include "store/history.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "store/read_at.hpp"

namespace lockstep::data {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Reshuffle, from, seed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(EarlierSamples, sequence, epoch, begin, end, reshuffles)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Identity, content, index)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DatasetPosition, prefix, identity, weight, samples, epoch, cut, place,
                                   ordered, reshuffles, sequence, earlier, rest_begin, rest_end)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Position, samples, blend_start, seed, blend, dropped, validation, test,
                                   end_of_document, scanned)

}  // namespace lockstep::data

namespace lockstep {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Handover, at, rate, gone)

}  // namespace lockstep

namespace lockstep::store {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossRecord, steps, recent, lowest, lowest_steps, last, jitter,
                                   jitter_at_lowest, skipped_in_a_row, validation_is_lost, spike_steps)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Rollback, from, to, skipped_samples, loss)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Validated, step, loss, samples)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Join, step, nodes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Retention, keep, milestones, timed, healthy, healthy_before, best,
                                   is_past_best, return_point, next_return_point, joins)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DirectoryHistory, retention, save_seconds, save_ranks, monitor_csv_dir,
                                   monitor_csv_folder, monitor_owner, parent, parent_checkpoint, parent_step,
                                   rollbacks, rollbacks_in_a_row, changed_after)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(History, data, planned_steps, handover, spent_permissions, loss,
                                   initial_valid_loss, reference, directory)

namespace {

bool is_among(const std::vector<Index>& steps, Index step) { return std::ranges::count(steps, step) > 0; }

bool has_join_at(const std::vector<Join>& joins, Index step) {
  return std::ranges::count(joins, step, &Join::step) > 0;
}

void merge_into_earlier(std::vector<Join>& joins, Index which) {
  std::vector<std::string>& earlier = joins[which - 1].nodes;
  earlier.insert(earlier.end(), joins[which].nodes.begin(), joins[which].nodes.end());
  joins.erase(joins.begin() + which);
}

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

bool Retention::compare_with_best(const Validated& validation) {
  if (best.step > 0 && best.samples != validation.samples) {
    if (is_past_best) mark_milestones({best.step}, 1);
    best = {};
  }
  is_past_best = !std::isfinite(validation.loss) || (best.step > 0 && validation.loss >= best.loss);
  return !is_past_best;
}

void Retention::add_nodes(Index step, const std::vector<std::string>& nodes, bool keeps) {
  std::set<std::string> fresh(nodes.begin(), nodes.end());
  for (const Join& join : joins) {
    for (const std::string& node : join.nodes) fresh.erase(node);
  }
  if (fresh.empty()) return;
  joins.push_back({step, {fresh.begin(), fresh.end()}});
  const Index newest = std::ssize(joins) - 1;
  const auto gap = [&](Index which) { return joins[which].step - joins[which - 1].step; };
  if (newest > 0 && (!keeps || gap(newest) == 0)) return merge_into_earlier(joins, newest);
  // Beside the run's start, the newest stays, and that one of the two between whose loss would cost more.
  if (newest == 3) merge_into_earlier(joins, gap(1) < gap(2) ? 1 : 2);
}

Index Retention::step_before(const std::vector<std::string>& nodes) const {
  for (const Join& join : joins) {
    if (std::ranges::find_first_of(join.nodes, nodes) != join.nodes.end()) return join.step;
  }
  return 0;
}

void Retention::go_back(const Retention& then) {
  for (Index which = std::ssize(joins) - 1; which >= 0; --which) {
    joins[which].step = std::min(joins[which].step, return_point);
    if (which > 0 && joins[which - 1].step >= return_point) merge_into_earlier(joins, which);
  }
  const auto is_later = [&](Index step) { return step > return_point; };
  std::erase_if(milestones, is_later);
  std::erase_if(timed, is_later);
  healthy = healthy_before = return_point;
  next_return_point = 0;
  best = then.best;
  is_past_best = then.is_past_best;
}

std::vector<Index> Retention::expendable(const std::vector<Index>& steps) const {
  std::vector<Index> others = steps;
  std::erase_if(others, [&](Index step) {
    return step == steps.back() || step == best.step || step == healthy_before || step == return_point ||
           step == next_return_point || step == (healthy > 0 ? healthy : steps.front()) ||
           is_among(milestones, step);
  });
  std::ranges::stable_partition(others, [&](Index step) { return is_among(timed, step); });
  std::ranges::stable_partition(others, [&](Index step) { return !has_join_at(joins, step); });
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
  std::erase_if(others, [&](Index step) { return is_among(kept, step) || has_join_at(joins, step); });
  return others;
}

// Few, so that one stall of the file system does not shorten every later job.
void DirectoryHistory::add_save(double seconds) {
  constexpr std::size_t kRememberedSaves = 3;
  save_seconds.push_back(seconds);
  if (save_seconds.size() > kRememberedSaves) save_seconds.erase(save_seconds.begin());
}

double DirectoryHistory::save_time() const {
  return save_seconds.empty() ? 0 : std::ranges::max(save_seconds);
}

std::string to_json_text(const History& history) { return nlohmann::json(history).dump(); }

History parse_history(const std::string& json) try {
  return nlohmann::json::parse(json).get<History>();
} catch (const nlohmann::json::exception& error) {
  throw Damage(std::string("/history cannot be read: ") + error.what());
}

}  // namespace lockstep::store
