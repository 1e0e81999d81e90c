#include "input/settle.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.hpp"
#include "input/text.hpp"
#include "input/values.hpp"

namespace lockstep::input {
namespace {

std::string cite(const Entry& entry) {
  if (!entry.citation.empty()) return entry.citation;
  return fmt::format("{}: {} = {}", entry.place, entry.key->name, excerpt(entry.value));
}

bool agree(const Entry& first, const Entry& second) {
  if (first.value == second.value) return true;
  if (first.value.empty() || second.value.empty()) return false;
  const std::string value = assign(*first.key, first.value, cite(first));
  return value == assign(*second.key, second.value, cite(second));
}

}  // namespace

std::string cite_default(const std::string& file_name, std::string_view name, std::string_view value) {
  return fmt::format("{}: {} = {} (the default)", file_name, name, excerpt(value));
}

std::string assign(const Key& key, std::string_view text, const std::string& citation) {
  try {
    return key.field.assign(text);
  } catch (const BadValue& problem) {
    throw InputError(fmt::format("{} {}", citation, problem.what()));
  }
}

const Entry* deciding_entry(const Key& key, const std::vector<Entry>& in_file,
                            const std::vector<Entry>& overrides) {
  const Entry* decides = nullptr;
  for (const Entry& entry : overrides) {
    if (entry.key == &key) decides = &entry;
  }
  if (decides != nullptr) return decides;
  for (const Entry& entry : in_file) {
    if (entry.key != &key) continue;
    if (decides == nullptr) decides = &entry;
    if (!agree(*decides, entry)) {
      throw InputError(fmt::format("{} contradicts {}; remove one of them", cite(entry), cite(*decides)));
    }
  }
  return decides;
}

void choose_among(Key& key, const std::vector<Key>& keys, std::vector<Entry>& in_file,
                  const std::vector<Entry>& overrides) {
  const auto given = [&](const Key& which, const std::vector<Entry>& file) {
    const Entry* entry = deciding_entry(which, file, overrides);
    return entry != nullptr && !trim(entry->value).empty() ? entry : nullptr;
  };
  std::vector<const Key*> rivals = {&key};
  for (const std::string_view name : key.alternative.keys) rivals.push_back(find_key(name, keys));
  if (std::ranges::any_of(rivals, [&](const Key* rival) { return given(*rival, {}) != nullptr; }))
    std::erase_if(in_file, [&](const Entry& entry) { return std::ranges::count(rivals, entry.key) > 0; });
  const Entry* chosen = nullptr;
  for (const Key* rival : rivals) {
    const Entry* entry = given(*rival, in_file);
    if (entry == nullptr) continue;
    if (chosen != nullptr)
      throw InputError(fmt::format("{} contradicts {}; remove one of them", cite(*entry), cite(*chosen)));
    chosen = entry;
  }
  if (chosen != nullptr && chosen->key != &key) key.absent = key.alternative.absent;
}

Setting settle(const Key& key, const Entry* entry, const std::string& file_name) {
  Setting setting{.name = key.name, .on_resume = key.on_resume};
  const bool is_given = entry != nullptr && !trim(entry->value).empty();
  setting.citation = is_given ? cite(*entry) : fmt::format("{}: {}", file_name, key.name);
  if (!key.applies()) {
    if (!is_given) return setting;
    throw InputError(fmt::format("{} is only for {}; remove it, or change {}", setting.citation,
                                 key.scope.models, key.scope.key));
  }
  if (is_given) {
    setting.value = assign(key, entry->value, setting.citation);
    return setting;
  }
  // An empty value unsets a key that may be unset. Elsewhere it is a slip, such as an empty shell variable.
  const Default::Kind kind = key.absent.kind;
  if (entry != nullptr && kind != Default::Kind::unset && kind != Default::Kind::follows) {
    throw InputError(fmt::format("{}: {} has no value; use {}", entry->place, key.name, key.field.accepts));
  }
  const std::string of_family = key.absent.of_family ? key.absent.of_family() : "";
  if (key.absent.value) {
    const std::string text = of_family.empty() ? key.absent.value() : of_family;
    setting.citation = cite_default(file_name, key.name, text);
    setting.value = assign(key, text, setting.citation);
  }
  if (kind == Default::Kind::follows) setting.follows = of_family.empty() ? key.absent.text : "model.family";
  return setting;
}

}  // namespace lockstep::input
