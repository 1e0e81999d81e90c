#include "train/tasks.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>
#include <cctype>
#include <filesystem>

#include "core/error.hpp"
#include "plan/training_phases.hpp"
#include "records/names.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::train {
namespace {

bool may_be_in_name(unsigned char letter) {
  return std::isalnum(letter) != 0 || letter == '-' || letter == '_';
}

// Takes NAME= off the path, or else makes a name of the file's.
std::string take_name(std::string& path) {
  std::string name = path.substr(0, path.find('='));
  std::error_code missing;
  if (!name.empty() && name != path && std::ranges::all_of(name, may_be_in_name) &&
      !std::filesystem::exists(path, missing)) {
    path.erase(0, name.size() + 1);
  } else {
    name = records::parse_name(path.substr(0, path.find_last_not_of('/') + 1)).stem;
    std::ranges::replace_if(name, std::not_fn(may_be_in_name), '_');
  }
  return name;
}

}  // namespace

std::vector<data::Task> open_tasks(const Job& job, const std::string& tokenizer, const Log& log) {
  data::TaskSettings settings = job.data.tasks;
  if (settings.paths.empty()) return {};
  if (tokenizer.empty())
    throw SettingError("data.tasks", "needs the data's tokenizer, which is unknown; set data.tokenizer");
  std::vector<std::string> names;
  for (std::string& path : settings.paths) {
    const std::string name = boost::to_lower_copy(take_name(path));
    if (std::ranges::count(names, name) > 0) {
      throw SettingError("data.tasks",
                         fmt::format("has two tasks called {}; name one, as in other={}", name, path));
    }
    names.push_back(name);
  }
  try {
    std::vector<data::Task> tasks =
        data::open_tasks(settings, *text::tokenizer_from_json(tokenizer), job.model.vocabulary,
                         plan::validation_sequence(job), log);
    for (std::size_t at = 0; at < tasks.size(); ++at) tasks[at].name = names[at];
    return tasks;
  } catch (const InputError& error) {
    throw SettingError("data.tasks", fmt::format("cannot be scored: {}", error.what()));
  }
}

}  // namespace lockstep::train
