#include "records/json_syntax.hpp"

#include "records/window.hpp"

namespace lockstep::records {
namespace {

ValueEnd end_of_string(std::string_view text, std::size_t begin) {
  std::size_t quote = begin;
  for (bool is_escaped = true; is_escaped;) {
    quote = text.find('"', quote + 1);
    is_escaped = quote != kNone && (quote - text.find_last_not_of('\\', quote - 1)) % 2 == 0;
  }
  if (const std::size_t line_end = text.substr(0, quote).find('\n', begin); line_end != kNone)
    return {ValueEnd::Kind::open_string, line_end};
  if (quote == kNone) return {ValueEnd::Kind::beyond_text};
  return {ValueEnd::Kind::found, quote + 1};
}

}  // namespace

std::size_t skip_blanks(std::string_view text, std::size_t at) {
  while (at < text.size()) {
    if (text[at] == ' ' || text[at] == '\n' || text[at] == '\t') {
      ++at;
    } else if (text.substr(at).starts_with("\ufeff")) {
      at += 3;
    } else {
      return at;
    }
  }
  return text.size();
}

ValueEnd end_of_value(std::string_view text, std::size_t begin) {
  if (begin >= text.size()) return {ValueEnd::Kind::beyond_text};
  if (text[begin] == '"') return end_of_string(text, begin);
  if (text[begin] != '{' && text[begin] != '[') {
    const std::size_t end = text.find_first_of(" \t\n,:\"[]{}", begin);
    if (end == kNone) return {ValueEnd::Kind::beyond_text};
    return {end == begin ? ValueEnd::Kind::no_value : ValueEnd::Kind::found, end};
  }
  std::size_t depth = 0;
  for (std::size_t at = begin; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      const ValueEnd end = end_of_string(text, at);
      if (!end.is_found()) return end;
      at = end.at - 1;
    } else if (letter == '{' || letter == '[') {
      ++depth;
    } else if ((letter == '}' || letter == ']') && --depth == 0) {
      return {ValueEnd::Kind::found, at + 1};
    }
  }
  return {ValueEnd::Kind::beyond_text};
}

std::optional<Member> member_at(std::string_view text, std::size_t at) {
  at = skip_blanks(text, at);
  if (!text.substr(at).starts_with('"')) return std::nullopt;
  const ValueEnd end = end_of_string(text, at);
  const std::size_t colon = skip_blanks(text, end.at);
  if (!end.is_found() || !text.substr(colon).starts_with(':')) return std::nullopt;
  return Member{.key = text.substr(at + 1, end.at - at - 2), .value = skip_blanks(text, colon + 1)};
}

}  // namespace lockstep::records
