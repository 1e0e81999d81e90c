#include "megatron/options.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "input/text.hpp"

namespace lockstep::megatron {
namespace {

std::vector<Option> options_of(const Row& row, std::string_view prefix) {
  std::vector<Option> options;
  for (const std::string_view word : input::split_words(row.options)) {
    std::string_view text = word.ends_with(',') ? word.substr(0, word.size() - 1) : word;
    const bool is_name = word.data() == row.options.data() || word.data()[-2] == ',';
    if (is_name) {
      options.push_back({fmt::format("{}{}", prefix, text), "", false, &row});
      continue;
    }
    options.back().is_list = text.ends_with("...");
    options.back().form = text.substr(0, text.find("..."));
  }
  return options;
}

std::string_view class_of(const Treatment& treatment) {
  constexpr std::array kNames = {"honoured", "no effect", "refused"};
  return kNames[static_cast<std::size_t>(treatment.kind)];
}

std::string meaning_of(const Treatment& treatment, std::string_view quote) {
  const std::string remark = treatment.text.empty() ? "" : fmt::format(": {}", treatment.text);
  if (!treatment.key.empty()) {
    const bool is_constant = !treatment.words.empty() && treatment.words.find('=') == std::string_view::npos;
    const std::string value = is_constant ? fmt::format(" = {}", treatment.words) : "";
    return fmt::format("{0}{1}{2}{0}{3}", quote, treatment.key, value, remark);
  }
  if (treatment.words.empty()) return std::string(treatment.text);
  return fmt::format("unless {}{}", fmt::join(input::split_words(treatment.words), " or "), remark);
}

std::string list_rows(std::string_view heading, std::string (*describe)(const Row&)) {
  std::string text;
  for (const Table* table : {&flag_table(), &json_table()}) {
    for (const Section& section : *table) {
      text += (text.empty() ? "" : "\n") + fmt::format(fmt::runtime(heading), section.title);
      for (const Row& row : section.rows) text += describe(row);
    }
  }
  return text;
}

}  // namespace

std::vector<Option> options_of(const Table& table) {
  std::vector<Option> options;
  for (const Section& section : table) {
    for (const Row& row : section.rows) {
      for (Option& option : options_of(row, section.prefix)) options.push_back(std::move(option));
    }
  }
  return options;
}

std::string option_help() {
  return list_rows("{}\n", [](const Row& row) {
    return fmt::format("  {}\n      {}: {}\n", row.options, class_of(row.treatment),
                       meaning_of(row.treatment, ""));
  });
}

std::string option_reference() {
  return list_rows("### {}\n\n| Name | Class | Meaning, or reason |\n|---|---|---|\n", [](const Row& row) {
    std::vector<std::string> names;
    for (const Option& option : options_of(row, "")) names.push_back(option.name);
    return fmt::format("| `{}` | {} | {} |\n", fmt::join(names, "`, `"), class_of(row.treatment),
                       meaning_of(row.treatment, "`"));
  });
}

}  // namespace lockstep::megatron
