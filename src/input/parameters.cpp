#include "input/parameters.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "core/file.hpp"
#include "core/quantity.hpp"
#include "input/automatic.hpp"
#include "input/entries.hpp"
#include "input/inheritance.hpp"
#include "input/keys.hpp"
#include "input/sections.hpp"
#include "input/settle.hpp"
#include "input/text.hpp"
#include "input/values.hpp"
#include "plan/batch_sizes.hpp"

namespace lockstep::input {
namespace {

constexpr std::size_t kMostFileBytes = 1 << 20;

void check_allowed_changes(const std::vector<std::string>& names, const std::vector<Key>& keys) {
  for (const std::string& name : names) {
    const Key* key = find_key(name, keys);
    if (key == nullptr) {
      throw SettingError("run.allow_changes", fmt::format("names {}, which is not a key; {}", excerpt(name),
                                                          suggest_key(name, keys)));
    }
    if (key->on_resume == OnResume::fixed) {
      throw SettingError(
          "run.allow_changes",
          fmt::format(
              "names {}, which shapes the saved model; to change it, start a new run in another run.dir",
              name));
    }
  }
}

}  // namespace

std::string read_parameter_file(const std::string& path) {
  std::string bytes;
  try {
    bytes = read_file(path, kMostFileBytes + 1);
  } catch (const std::system_error& error) {
    throw InputError(
        fmt::format("cannot read {}: {}; give the path of a parameter file", path, error.code().message()));
  }
  if (bytes.size() > kMostFileBytes) {
    throw InputError(
        fmt::format("{} is larger than {}; give a parameter file, and name the data in its data.path", path,
                    format_bytes(kMostFileBytes)));
  }
  return bytes;
}

Parameters::Parameters(std::string_view text, std::string file_name,
                       const std::vector<std::string>& overrides, const FindShape& find_shape,
                       const std::vector<std::string>& citations)
    : file_name_(std::move(file_name)) {
  Targets targets{.file_name = file_name_};
  std::vector<Key> keys = declare_keys(targets);
  std::vector<Entry> in_file = read_entries(text, file_name_, keys);
  std::vector<Entry> on_command_line = read_overrides(overrides, keys);
  for (std::size_t index = 0; index < citations.size(); ++index)
    on_command_line.at(index).citation = citations[index];
  for (Key& key : keys) {
    if (!key.alternative.keys.empty()) choose_among(key, keys, in_file, on_command_line);
  }

  const auto given = [&](const Key& key) { return deciding_entry(key, in_file, on_command_line); };
  const Inheritance inheritance(keys, targets, given, find_shape);
  targets.job.stored_types = inheritance.stored_types();

  // model.max_positions follows them.
  for (const Key& key : keys) {
    if (phase_of_key(key.name) > 0) settle(key, given(key), file_name_);
  }

  std::vector<std::string_view> missing;
  for (const Key& key : keys) {
    const Entry* entry = inheritance.choose(key, given(key));
    if (key.name == "model.vocabulary") inherits_vocabulary_ = entry != given(key);
    if (entry == nullptr && key.applies() && key.absent.kind == Default::Kind::required)
      missing.push_back(key.name);
    if (entry == nullptr && !missing.empty()) continue;  // its default may need a missing key
    try {
      Setting setting = settle(key, entry, file_name_);
      settings_.push_back(std::move(setting));
    } catch (const SettingError& error) {  // a default may blame the keys that it follows
      throw locate(error);
    }
  }
  if (!missing.empty()) {
    throw InputError(fmt::format("{}: {} must be given; add {} to the file, or pass --{}=VALUE", file_name_,
                                 fmt::join(missing, ", "), missing.size() == 1 ? "it" : "them",
                                 missing.front()));
  }

  try {
    targets.job.phases = phases_of(targets);
    job_ = std::move(targets.job);
    check_combination(plainest_job());  // an earlier job's choice need not suit this one
    check_allowed_changes(targets.allow_changes, keys);
    allow_changes_ = std::move(targets.allow_changes);
    if (job_.train.samples) settle_steps(plan::steps_of(job_.train, 0, 0, 0, 0));  // as for a new run
  } catch (const SettingError& error) {
    throw locate(error);
  }
}

void Parameters::settle_vocabulary(std::optional<Index> needed) {
  constexpr std::string_view kName = "model.vocabulary";
  Setting& setting = *std::ranges::find(settings_, kName, &Setting::name);
  if (!setting.value.empty() && job_.model.vocabulary >= needed.value_or(0)) return;
  if (!setting.value.empty() && !inherits_vocabulary_) {
    throw InputError(
        fmt::format("{} is too small for the dataset's tokenizer; use at least {}, or leave it out",
                    setting.citation, needed.value_or(0)));
  }
  if (!needed) {
    throw InputError(fmt::format(
        "{} must be given, because the tokenizer of {} is not known; set it above the largest token id",
        setting.citation, job_.data.training_source().text));
  }
  Targets targets;
  const std::vector<Key> keys = declare_keys(targets);
  const std::string text = fmt::to_string(*needed);
  setting.citation = cite_default(file_name_, kName, text);
  setting.value = assign(*find_key(kName, keys), text, setting.citation);  // checks the range
  job_.model.vocabulary = *needed;
}

void Parameters::settle_steps(Index steps) {
  if (!job_.train.epochs && !job_.train.samples) return;
  Targets targets{.job = job_, .steps = steps};
  std::vector<Key> keys = declare_keys(targets);
  for (Key& key : keys) {
    if (!key.alternative.keys.empty()) key.absent = key.alternative.absent;
    const auto setting = std::ranges::find(settings_, key.name, &Setting::name);
    if (setting != settings_.end() &&
        (setting->follows == kOtherLengths || setting->follows == "train.steps"))
      *setting = settle(key, nullptr, file_name_);
  }
  job_ = targets.job;
  check_combination(plainest_job());
}

std::vector<std::string_view> Parameters::automatic_keys() const {
  std::vector<std::string_view> names;
  for (const Setting& setting : settings_) {
    if (leaves_choice(setting.name, setting.value)) names.push_back(setting.name);
  }
  return names;
}

Job Parameters::plainest_job() const {
  const std::vector<std::string_view> names = automatic_keys();
  if (names.empty()) return job_;
  Targets targets{.job = job_};
  const std::vector<Key> keys = declare_keys(targets);
  for (const std::string_view name : names) find_key(name, keys)->field.assign("auto");
  return targets.job;
}

void Parameters::settle_choice(std::string_view key, std::string_view value) {
  Targets targets{.job = job_};
  const std::vector<Key> keys = declare_keys(targets);
  Setting& setting = *std::ranges::find(settings_, key, &Setting::name);
  setting.value = assign(*find_key(key, keys), fmt::format("auto({})", value), setting.citation);
  job_ = targets.job;
}

ModelShape Parameters::shape() const { return shape_of(file_name_, settings_, job_.model); }

std::string Parameters::effective_text() const {
  std::string text;
  std::string_view current_section;
  for (const Setting& setting : settings_) {
    // A permission is for the job that is given it.
    if (setting.value.empty() || setting.name == "run.allow_changes") continue;
    const std::string_view section = setting.name.substr(0, setting.name.find('.'));
    if (section != current_section) text += fmt::format("{}[{}]\n", text.empty() ? "" : "\n", section);
    current_section = section;
    const std::string line =
        fmt::format("{} = {}", setting.name.substr(section.size() + 1), quote_if_needed(setting.value));
    text += setting.follows.empty() ? line : fmt::format("# {}  # follows {}", line, setting.follows);
    text += '\n';
  }
  return text;
}

InputError Parameters::locate(const SettingError& error) const {
  const auto setting = std::ranges::find(settings_, error.key(), &Setting::name);
  if (setting == settings_.end()) return InputError(fmt::format("{}: {}", file_name_, error.what()));
  return InputError(fmt::format("{} {}", setting->citation, error.problem()));
}

}  // namespace lockstep::input
