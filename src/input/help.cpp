#include <fmt/core.h>

#include "input/keys.hpp"
#include "input/parameters.hpp"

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
                       required ? "" : "default: ", key.absent.text, meaning_of(key));
  });
}

std::string key_reference() {
  return list_keys("### [{}]\n\n| Key | Values | Default | On resume | Meaning |\n|---|---|---|---|---|\n",
                   [](const Key& key) {
                     return fmt::format("| `{}` | {} | {} | {} | {} |\n", key.short_name(), key.field.accepts,
                                        key.absent.text, word_for(key.on_resume), meaning_of(key));
                   });
}

}  // namespace lockstep::input
