#include "input/megatron/draft.hpp"

#include <algorithm>
#include <stdexcept>

#include "core/error.hpp"
#include "input/entries.hpp"
#include "input/text.hpp"
#include "input/values.hpp"

namespace lockstep::input::megatron {

Draft::Draft(const std::vector<std::string>& overrides, Problems& problems) : keys_(declare_keys(targets_)) {
  std::vector<const Key*> given;
  for (const std::string& word : overrides) {
    problems.collect([&] {
      const Entry entry = read_overrides({word}, keys_).front();
      replace(entry.key->name, entry.value, fmt::format("--{}={}", entry.key->name, excerpt(entry.value)));
      given.push_back(entry.key);
    });
  }
  for (const Key* key : given) {
    // As for `lockstep train`, such a key cannot be unset. The rules count on its value.
    const Default::Kind kind = key->absent.kind;
    if (!has(key->name) && (kind == Default::Kind::constant || kind == Default::Kind::computed)) {
      problems.add(fmt::format("--{} {}", key->name, kNoValue));
    } else {
      overridden_.push_back(key->name);
    }
  }
}

bool Draft::is_overridden(std::string_view key) const { return std::ranges::count(overridden_, key) > 0; }

void Draft::replace(std::string_view key, const std::string& value, std::string_view citation) {
  if (is_overridden(key)) return;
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
  if (is_overridden(name)) return;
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
