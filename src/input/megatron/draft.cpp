#include "input/megatron/draft.hpp"

#include <algorithm>
#include <stdexcept>

#include "core/error.hpp"
#include "input/entries.hpp"
#include "input/text.hpp"
#include "input/values.hpp"

namespace lockstep::input::megatron {

Draft::Draft(const std::vector<std::string>& overrides) : keys_(declare_keys(targets_)) {
  const std::vector<Entry> entries = read_overrides(overrides, keys_);
  for (const Entry& entry : entries)
    replace(entry.key->name, entry.value, fmt::format("--{}={}", entry.key->name, excerpt(entry.value)));
  for (const Entry& entry : entries) {
    // As for `lockstep train`, such a key cannot be unset. The rules count on its value.
    const Default::Kind kind = entry.key->absent.kind;
    if (!has(entry.key->name) && (kind == Default::Kind::constant || kind == Default::Kind::computed))
      throw InputError(fmt::format("--{} {}", entry.key->name, kNoValue));
    overridden_.push_back(entry.key->name);
  }
}

void Draft::replace(std::string_view key, const std::string& value, std::string_view citation) {
  if (std::ranges::count(overridden_, key) > 0) return;
  std::erase_if(assignments_, [&](const Assignment& each) { return each.key == key; });
  if (!value.empty()) assign(key, value, std::string(citation));
}

void Draft::allow_changes(const std::string& keys, std::string_view citation) {
  constexpr std::string_view kKey = "run.allow_changes";
  std::erase(overridden_, kKey);
  replace(kKey, has(kKey) ? find(kKey)->value + ',' + keys : keys, citation);
}

const Assignment* Draft::find(std::string_view key) const {
  const auto found = std::ranges::find(assignments_, key, &Assignment::key);
  return found == assignments_.end() ? nullptr : &*found;
}

void Draft::assign(std::string_view name, const std::string& value, const std::string& citation) {
  const Key* key = find_key(name, keys_);
  if (key == nullptr) throw std::logic_error(fmt::format("{} sets {}, which is not a key", citation, name));
  if (std::ranges::count(overridden_, name) > 0) return;
  std::string canonical;
  try {
    if (trim(value).empty()) throw BadValue(std::string(kNoValue));
    canonical = key->field.assign(value);
  } catch (const BadValue& problem) {
    throw InputError(fmt::format("{} {}", citation, problem.what()));
  }
  if (const Assignment* earlier = find(name)) {
    if (earlier->value == canonical) return;
    throw InputError(
        fmt::format("{} contradicts {}; make them agree, or remove one", citation, earlier->citation));
  }
  assignments_.push_back({std::string(name), canonical, citation});
}

}  // namespace lockstep::input::megatron
