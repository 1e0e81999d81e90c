#include "interchange/generation.hpp"

#include <algorithm>
#include <limits>

#include "interchange/json_file.hpp"
#include "text/json.hpp"

namespace lockstep::interchange {
namespace {

constexpr const char* kStops = "eos_token_id";
constexpr double kLargestId = std::numeric_limits<std::int32_t>::max();

std::vector<std::int32_t> stop_ids(const JsonObject& settings) {
  std::vector<std::int32_t> ids;
  // The library iterates over a number as over a list of one, and over null as over none.
  for (const nlohmann::json& id : settings.at(kStops)) {
    if (!id.is_number_integer() || id > kLargestId) settings.refuse(kStops, "must be an id or a list of ids");
    if (id >= 0) ids.push_back(id);  // some write -1 for none
  }
  return ids;
}

}  // namespace

Generation read_generation(const std::string& json, const std::string& place) {
  const JsonObject settings(text::parse_json(json), place);
  return {stop_ids(settings), settings.at("do_sample") == true, json, place};
}

Generation with_stop_id(const Generation& generation, std::int32_t id) {
  if (std::ranges::count(generation.stop_ids, id) > 0) return generation;
  Generation extended = generation;
  extended.stop_ids.push_back(id);
  nlohmann::json settings = text::parse_json(generation.json);
  settings[kStops] = generation.stop_ids.empty() ? nlohmann::json(id) : nlohmann::json(extended.stop_ids);
  extended.json = settings.dump();
  return extended;
}

}  // namespace lockstep::interchange
