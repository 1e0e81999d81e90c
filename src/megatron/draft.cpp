#include "megatron/draft.hpp"

#include <algorithm>
#include <stdexcept>

#include "core/error.hpp"
#include "input/automatic.hpp"
#include "input/entries.hpp"
#include "input/text.hpp"
#include "input/values.hpp"

namespace lockstep::megatron {

Draft::Draft(const std::vector<std::string>& overrides, Problems& problems)
    : keys_(input::declare_keys(targets_)) {
  std::vector<const input::Key*> given;
  for (const std::string& word : overrides) {
    problems.collect([&] {
      const input::Entry entry = input::read_overrides({word}, keys_).front();
      if (const std::string_view name = entry.key->name;
          (name == "parallel.tensor" || name == "parallel.pipeline") && input::is_auto(entry.value)) {
        throw InputError(
            fmt::format("--{}=auto leaves open the sizes from which Megatron's rules derive the batch and "
                        "the vocabulary; "
                        "give a number, or use `lockstep train` with the file that --print-input prints",
                        name));
      }
      replace(entry.key->name, entry.value,
              fmt::format("--{}={}", entry.key->name, input::excerpt(entry.value)));
      given.push_back(entry.key);
    });
  }
  for (const input::Key* key : given) {
    // As for `lockstep train`, such a key cannot be unset. The rules count on its value.
    const input::Default::Kind kind = key->absent.kind;
    if (!has(key->name) &&
        (kind == input::Default::Kind::constant || kind == input::Default::Kind::computed)) {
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
  const input::Key* key = input::find_key(name, keys_);
  if (key == nullptr) throw std::logic_error(fmt::format("{} sets {}, which is not a key", citation, name));
  if (is_overridden(name)) return;
  std::string canonical;
  try {
    if (input::trim(value).empty()) throw input::BadValue(std::string(kNoValue));
    canonical = key->field.assign(value);
  } catch (const input::BadValue& problem) {
    throw InputError(fmt::format("{} {}", citation, problem.what()));
  }
  if (const Assignment* earlier = find(name)) {
    if (earlier->value == canonical) return;
    throw InputError(
        fmt::format("{} contradicts {}; make them agree, or remove one", citation, earlier->citation));
  }
  assignments_.push_back({std::string(name), canonical, citation});
}

}  // namespace lockstep::megatron
