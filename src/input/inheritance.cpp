#include "input/inheritance.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>

#include "core/error.hpp"
#include "input/sections.hpp"
#include "input/settle.hpp"
#include "input/text.hpp"

namespace lockstep::input {
bool is_shape(std::string_view name) {
  constexpr std::array<std::string_view, 7> kOthers = {
      "model.dropout", "model.attention_dropout", "model.convolution_dropout", "model.init_std", "model.from",
      "model.freeze",  "model.frozen_weights"};
  return name.starts_with("model.") && std::ranges::count(kOthers, name) == 0;
}

bool shapes_tensors(const Setting& setting, const model::Settings& model) {
  return setting.on_resume == OnResume::fixed ||
         (setting.name == "model.max_positions" && model.positions == model::Positions::learned);
}

Inheritance::Inheritance(const std::vector<Key>& keys, const Targets& targets, const Given& given,
                         const FindShape& find_shape)
    : targets_(targets) {
  const auto settle_early = [&](std::string_view name) {
    const Key& key = *find_key(name, keys);
    return settle(key, given(key), targets.file_name);
  };
  const Setting from = settle_early("model.from");
  if (from.value.empty() || !find_shape) return;
  for (const char* name : {"lora.rank", "run.dir", "run.resume_from", "run.allow_changes"})
    settle_early(name);
  try {
    shape_ = find_shape(targets.job);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{} cannot be used: {}", from.citation, error.what()));
  }
  auto values = shape_.values;
  if (!targets.job.starts_from_weights()) {
    values.insert(shape_.others.extract("model.init_std"));
    // They go on following keys that may now be overridden.
    for (const std::string& name : shape_.derived) values.erase(name);
  }
  for (const auto& [name, value] : values) entries_.push_back({find_key(name, keys), value, shape_.source});
}

bool Inheritance::may_differ(const Key& key) const {
  if (key.name == "model.sequence" || !targets_.job.starts_from_weights()) return true;
  if (key.name == "model.vocabulary") return targets_.job.model.vocabulary > shape_.settings.vocabulary;
  const model::Family& source = *shape_.settings.family;
  if (const model::Family* given = targets_.job.model.family; key.name == "model.family")
    return given->name == source.parent || given->parent == source.name;
  if (key.name == "model.max_positions") return shape_.settings.positions == model::Positions::rotary;
  return std::ranges::count(targets_.allow_changes, key.name) > 0;
}

// What the source has for a window or a scaling does not hold once that is changed.
bool Inheritance::is_outdated(const Key& key) const {
  const model::Settings& now = targets_.job.model;
  if (key.scope.key == "model.rotary_scaling" && now.rotary_scaling != shape_.settings.rotary_scaling)
    return true;
  return !key.applies() ||
         (key.name == "model.rotary_multiplier" && now.rotary_factor != shape_.settings.rotary_factor);
}

const Entry* Inheritance::choose(const Key& key, const Entry* given) const {
  const auto inherited = std::ranges::find(entries_, &key, &Entry::key);
  if (inherited == entries_.end() || is_outdated(key)) return given;
  if (given == nullptr || trim(given->value).empty()) return &*inherited;
  const Setting setting = settle(key, given, targets_.file_name);
  if (setting.value == inherited->value || may_differ(key)) return given;
  throw InputError(fmt::format(
      "{} contradicts {}, which has {}; remove the key{}", setting.citation, shape_.source, inherited->value,
      shapes_tensors(setting, shape_.settings) ? ""
                                               : fmt::format(", or pass --run.allow_changes={}", key.name)));
}

ModelShape shape_of(const std::string& source, const std::vector<Setting>& settings,
                    const model::Settings& model) {
  ModelShape shape{.source = source, .settings = model};
  for (const Setting& setting : settings) {
    if (!setting.name.starts_with("model.") || setting.value.empty()) continue;
    (is_shape(setting.name) ? shape.values : shape.others).emplace(setting.name, setting.value);
    if (!setting.follows.empty()) shape.derived.emplace(setting.name);
  }
  return shape;
}

ModelShape settle_shape(const std::string& source, const std::map<std::string, Translated>& given) {
  Targets targets;
  std::vector<Setting> settings;
  std::vector<Key> keys = declare_keys(targets);
  std::erase_if(keys, [](const Key& key) { return key.section() != "model"; });
  try {
    for (const Key& key : keys) {
      std::optional<Entry> entry;
      if (const auto found = given.find(std::string(key.name)); found != given.end())
        entry = {&key, found->second.value, found->second.place};
      settings.push_back(settle(key, entry ? &*entry : nullptr, source));
    }
    check_transformer(targets.job);
  } catch (const SettingError& error) {
    const auto blamed = std::ranges::find(settings, error.key(), &Setting::name);
    throw InputError(
        fmt::format("{} {}", blamed == settings.end() ? source : blamed->citation, error.problem()));
  }
  return shape_of(source, settings, targets.job.model);
}

}  // namespace lockstep::input
