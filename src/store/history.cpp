#include "store/history.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "store/damage.hpp"

namespace lockstep::data {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Reshuffle, from, seed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Identity, content, index)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DatasetPosition, prefix, identity, weight, samples, epoch, cut, place,
                                   ordered, reshuffles)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Position, samples, blend_start, seed, blend, dropped, validation, test,
                                   end_of_document, scanned)

}  // namespace lockstep::data

namespace lockstep::store {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossRecord, steps, recent, lowest, lowest_steps, last, jitter,
                                   jitter_at_lowest, skipped_in_a_row, validation_is_lost)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Retention, keep, milestones, timed, healthy, healthy_before)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DirectoryHistory, retention, save_seconds, save_ranks, monitor_csv_dir,
                                   monitor_csv_folder, monitor_owner)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(History, data, planned_steps, paced_from, paced_as, spent_permissions,
                                   loss, directory)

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
