#include "text/jinja/string.hpp"

#include <unicode/ucasemap.h>
#include <unicode/uchar.h>
#include <unicode/utf8.h>

#include <array>
#include <cstring>

namespace lockstep::text::jinja {
namespace {

bool begins_character(char byte) { return !U8_IS_TRAIL(byte); }

String map_case(const String& text, decltype(ucasemap_utf8ToUpper) map) {
  static const std::unique_ptr<UCaseMap, decltype(&ucasemap_close)> kRules = [] {
    UErrorCode status = U_ZERO_ERROR;
    return decltype(kRules)(ucasemap_open("", 0, &status), ucasemap_close);
  }();
  String result;
  text.for_each_run([&](std::string_view bytes, Origin origin) {
    if (bytes.size() > std::size_t{1} << 28) fail("it changes the case of too long a string");
    Vector<char> mapped(3 * bytes.size());  // no character grows more
    UErrorCode status = U_ZERO_ERROR;
    const std::size_t size = map(kRules.get(), mapped.data(), static_cast<std::int32_t>(mapped.size()),
                                 bytes.data(), static_cast<std::int32_t>(bytes.size()), &status);
    result.append({mapped.data(), std::min(size, mapped.size())}, origin);
  });
  result.is_markup = text.is_markup;
  return result;
}

}  // namespace

Origin String::origin_at(std::size_t at) const {
  const auto run = run_at(at);
  return run == runs_.end() ? last_ : run->origin;
}

void String::append(std::string_view bytes, Origin origin) {
  if (bytes.empty()) return;
  if (!empty() && origin != last_) runs_.push_back({size(), last_});
  last_ = origin;
  bytes_.append(bytes);
}

void String::append(const String& other, std::size_t begin, std::size_t end) {
  other.for_each_run([&](std::string_view bytes, Origin origin) { append(bytes, origin); }, begin, end);
}

String String::slice(std::size_t begin, std::size_t end) const {
  String part;
  part.append(*this, begin, end);
  part.is_markup = is_markup;
  return part;
}

std::int32_t take_code(std::string_view text, std::size_t& at) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(text.data());
  std::int32_t code = 0;
  U8_NEXT(bytes, at, text.size(), code);
  return code;
}

void append_code(std::int32_t code, std::string& text) {
  std::array<char, U8_MAX_LENGTH> bytes{};
  std::size_t size = 0;
  U8_APPEND_UNSAFE(bytes, size, code);
  text.append(bytes.data(), size);
}

Index count_characters(std::string_view text) {
  Budget::scan(text.size());
  return std::ranges::count_if(text, begins_character);
}

std::size_t skip_characters(std::string_view text, std::size_t at, Index count) {
  const std::size_t from = at;
  for (; count > 0 && at < text.size(); --count) {
    for (++at; at < text.size() && !begins_character(text[at]);) ++at;
  }
  Budget::scan(at - from);
  return at;
}

bool is_space(std::int32_t code) {
  if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ');
  return u_isUWhiteSpace(code) != 0;
}

// memmem takes linear time, which string_view's find does not promise.
std::size_t find_in(std::string_view text, std::string_view part, std::size_t from) {
  if (from > text.size() || part.size() > text.size() - from) return kNowhere;
  if (part.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  const std::size_t at = found == nullptr ? kNowhere : static_cast<const char*>(found) - text.data();
  Budget::scan(std::min(at, text.size()) - from + part.size());
  return at;
}

std::string_view strip(std::string_view text, Ends ends, std::optional<std::string_view> characters) {
  const auto is_stripped = [&](std::string_view character) {
    Budget::spend(1);
    std::size_t at = 0;
    return characters ? find_in(*characters, character) != kNowhere : is_space(take_code(character, at));
  };
  while (ends != Ends::right && !text.empty()) {
    const std::size_t size = skip_characters(text, 0, 1);
    if (!is_stripped(text.substr(0, size))) break;
    text.remove_prefix(size);
  }
  while (ends != Ends::left && !text.empty()) {
    std::size_t last = text.size() - 1;
    while (last > 0 && text.size() - last < U8_MAX_LENGTH && !begins_character(text[last])) --last;
    if (!is_stripped(text.substr(last))) break;
    text = text.substr(0, last);
  }
  return text;
}

String strip(const String& text, Ends ends, std::optional<std::string_view> characters) {
  const std::string_view kept = strip(text.view(), ends, characters);
  const std::size_t begin = kept.data() - text.view().data();
  return text.slice(begin, begin + kept.size());
}

String replace(const String& text, std::string_view old, const String& with, Index most) {
  String result;
  std::size_t done = 0;
  for (std::size_t at = find_in(text.view(), old); at != kNowhere && most != 0; most -= most > 0 ? 1 : 0) {
    result.append(text, done, at);
    const Origin replaced = text.origin_at(at);
    with.for_each_run([&](std::string_view bytes, Origin origin) {
      result.append(bytes, origin.source == kNone && replaced.source != kNone ? replaced : origin);
    });
    done = at + old.size();
    if (done == text.size()) break;
    at = old.empty() ? skip_characters(text.view(), at, 1) : find_in(text.view(), old, done);
  }
  result.append(text, done);
  return result;
}

Vector<String> split_lines(const String& text, bool keep_ends) {
  constexpr std::u32string_view kBreaks = U"\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029";
  Budget::spend(std::ssize(text));
  Vector<String> lines;
  std::size_t begin = 0;
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t end = at;
    const std::int32_t code = take_code(text.view(), at);
    if (kBreaks.find(static_cast<char32_t>(code)) == kNowhere) continue;
    if (code == '\r' && text.view().substr(at).starts_with('\n')) ++at;
    lines.push_back(text.slice(begin, keep_ends ? at : end));
    begin = at;
  }
  if (begin < text.size()) lines.push_back(text.slice(begin));
  return lines;
}

String to_upper(const String& text) { return map_case(text, ucasemap_utf8ToUpper); }

String to_lower(const String& text) { return map_case(text, ucasemap_utf8ToLower); }

// Title case is upper case, but that a letter such as ß becomes Ss.
String capitalize(const String& text) {
  const std::size_t second = skip_characters(text.view(), 0, 1);
  const String upper = to_upper(text.slice(0, second));
  const std::size_t rest = skip_characters(upper.view(), 0, 1);
  String result = upper.slice(0, rest);
  result.append(to_lower(upper.slice(rest)));
  result.append(to_lower(text.slice(second)));
  return result;
}

String escape_html(const String& text) {
  String result = text;
  if (text.is_markup) return result;
  for (const auto& [letter, entity] :
       {std::pair{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}}) {
    result = replace(result, letter, String(entity), -1);
  }
  result.is_markup = true;
  return result;
}

}  // namespace lockstep::text::jinja
