#include "records/json_layout.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <optional>

#include "core/error.hpp"
#include "records/json_syntax.hpp"
#include "records/names.hpp"

namespace lockstep::records {
namespace {

constexpr std::array<std::string_view, 6> kWrappingKeys = {"data",  "examples", "instances",
                                                           "items", "records",  "rows"};

// The first that is not blank from `at` on, or 0.
char letter_after(std::string_view text, std::size_t at) {
  at = skip_blanks(text, at);
  return at < text.size() ? text[at] : '\0';
}

bool has_line_end(std::string_view text, std::size_t begin, std::size_t end) {
  return text.substr(0, end).find('\n', begin) != kNone;
}

// Python's print() writes single quotes. That is no JSON, but it is no prose either, and so gets a message.
bool begins_object(std::string_view text, std::size_t at) {
  at = skip_blanks(text, at);
  if (letter_after(text, at) != '{') return false;
  if (!text.substr(at).starts_with("{'")) return member_at(text, at + 1).has_value();
  const std::size_t quote = text.find('\'', at + 2);
  return quote != kNone && text.substr(quote).starts_with("':");
}

// So that a broken first line does not turn the rest into text.
bool are_most_lines_objects(std::string_view text) {
  constexpr int kLinesToCheck = 20;
  int lines = 0;
  int objects = 0;
  for (std::size_t at = skip_blanks(text, 0); at < text.size() && lines < kLinesToCheck; ++lines) {
    const std::string_view line = text.substr(at, text.find('\n', at) - at);
    objects += int{begins_object(line, 0) && line[line.find_last_not_of(" \t")] == '}'};
    at = skip_blanks(text, at + line.size());
  }
  return 3 * objects >= 2 * lines && objects > 0;
}

std::optional<JsonLayout> find_wrapped_array(std::string_view text, std::size_t object,
                                             const Options& options) {
  JsonLayout layout{.container = Container::json_array};
  for (auto member = member_at(text, object + 1); member;) {
    if (options.is_used && options.is_used(member->key)) break;
    if (std::ranges::count(kWrappingKeys, member->key) > 0 && letter_after(text, member->value) == '[' &&
        begins_object(text, member->value + 1)) {
      layout.wrapping_key = member->key;
      layout.array = member->value;
      return layout;
    }
    layout.other_keys.emplace_back(member->key);
    const ValueEnd end = end_of_value(text, member->value);
    if (!end.is_found() || letter_after(text, end.at) != ',') break;
    member = member_at(text, skip_blanks(text, end.at) + 1);
  }
  return std::nullopt;
}

// pandas writes {"prompt": {"0": "...", "1": "..."}} by default, or {"columns": [...], "index": [...], ...}.
bool is_pandas_table(std::string_view text, std::size_t object) {
  const auto first = member_at(text, object + 1);
  if (!first) return false;
  if (letter_after(text, first->value) == '[')
    return first->key == "columns" && letter_after(text, first->value + 1) == '"';
  const auto row = member_at(text, first->value + 1);
  return letter_after(text, first->value) == '{' && row && row->key == "0";
}

}  // namespace

bool looks_like_json(std::string_view start) {
  const std::size_t begin = skip_blanks(start, 0);
  std::size_t object = begin;
  while (letter_after(start, object) == '[') object = skip_blanks(start, object) + 1;
  if (!begins_object(start, object)) return are_most_lines_objects(start);
  // Prose may begin by quoting JSON, and go on in the same line.
  const ValueEnd end = end_of_value(start, begin);
  if (!end.is_found() || has_line_end(start, begin, skip_blanks(start, end.at))) return true;
  const std::size_t next = letter_after(start, end.at) == ',' ? skip_blanks(start, end.at) + 1 : end.at;
  return letter_after(start, next) == '\0' || letter_after(start, next) == start[begin] ||
         are_most_lines_objects(start);
}

JsonLayout find_json_layout(const Window& window, const Options& options) {
  const std::string_view text = window.text();
  const bool is_named_lines = parse_name(window.path()).container == Container::json_lines;
  const std::size_t begin = skip_blanks(text, 0);
  const ValueEnd end = end_of_value(text, begin);
  const char next = end.is_found() ? letter_after(text, end.at) : '\0';
  const bool is_one_line = end.is_found() && !has_line_end(text, begin, end.at);
  const bool is_line_among_others =
      is_one_line && next != '\0' && has_line_end(text, end.at, skip_blanks(text, end.at));
  if (is_line_among_others) return {};

  if (letter_after(text, begin) == '[') {
    const char first = letter_after(text, begin + 1);
    if (first != '{' && first != ']' && (is_named_lines || (is_one_line && are_most_lines_objects(text))))
      return {};
    return {.container = Container::json_array};
  }
  if (letter_after(text, begin) != '{') return {};
  // A long first line of JSON Lines looks like the only value.
  if (next == '\0' && (end.is_found() || !is_named_lines)) {
    if (auto wrapped = find_wrapped_array(text, begin, options)) return *std::move(wrapped);
    if (is_pandas_table(text, begin)) {
      throw InputError(
          fmt::format("{} holds a table in one object; write it with pandas' `to_json(orient=\"records\")`",
                      window.path()));
    }
  }
  if (is_one_line)
    return {.container = next == '{' || next == ',' ? Container::json_objects : Container::json_lines};
  // An object that does not end is a broken line, unless it is indented and too long to see its end.
  const bool is_indented = end.is_found() || (member_at(text, begin + 1) &&
                                              has_line_end(text, begin, skip_blanks(text, begin + 1)));
  return {.container = is_indented ? Container::json_objects : Container::json_lines};
}

}  // namespace lockstep::records
