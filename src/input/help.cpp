#include <fmt/ranges.h>

#include <map>

#include "input/keys.hpp"
#include "input/parameters.hpp"
#include "model/family.hpp"

namespace lockstep::input {
namespace {

std::string_view word_for(OnResume on_resume) {
  switch (on_resume) {
    case OnResume::free: return "free";
    case OnResume::noted: return "noted";
    case OnResume::guarded: return "guarded";
    case OnResume::fixed: return "fixed";
  }
  return {};
}

// "1e-5; 1e-6 for gemma2, qwen3"
std::string default_of(const Key& key) {
  std::string text(key.absent.text);
  if (text == "model.family") return text;
  std::map<std::string_view, Words> families;  // by their value
  for (const model::Family& family : model::all_families()) {
    const auto own = family.defaults.find(key.name);
    if (own != family.defaults.end() && own->second != text) families[own->second].push_back(family.name);
  }
  for (const auto& [value, names] : families)
    text += fmt::format("; {} for {}", value, fmt::join(names, ", "));
  return text;
}

std::string meaning_of(const Key& key) {
  if (key.scope.models.empty()) return std::string(key.help);
  return fmt::format("({}) {}", key.scope.models, key.help);
}

// `heading` formats a section's name.
std::string list_keys(std::string_view heading, std::string (*describe)(const Key&)) {
  Targets unused;
  std::string text;
  std::string_view section;
  for (const Key& key : declare_keys(unused)) {
    if (phase_of_key(key.name) > 1) continue;  // as [phase2]'s
    if (key.section() != section) {
      section = key.section();
      text += (text.empty() ? "" : "\n") + fmt::format(fmt::runtime(heading), section);
    }
    text += describe(key);
  }
  return text;
}

}  // namespace

std::string key_help() {
  return list_keys("[{}]\n", [](const Key& key) {
    const bool required = key.absent.kind == Default::Kind::required;
    return fmt::format("  {:<24} {}; {}{}\n      {}\n", key.name, key.field.accepts,
                       required ? "" : "default: ", default_of(key), meaning_of(key));
  });
}

std::string key_reference() {
  return list_keys("### [{}]\n\n| Key | Values | Default | On resume | Meaning |\n|---|---|---|---|---|\n",
                   [](const Key& key) {
                     return fmt::format("| `{}` | {} | {} | {} | {} |\n", key.short_name(), key.field.accepts,
                                        default_of(key), word_for(key.on_resume), meaning_of(key));
                   });
}

}  // namespace lockstep::input
