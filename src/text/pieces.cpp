#include "text/pieces.hpp"

#include <initializer_list>
#include <map>
#include <string>

#include "text/unicode.hpp"

namespace lockstep::text {
namespace {

constexpr bool is_line_end(std::int32_t code) { return code == '\n' || code == '\r'; }

template <bool MarksAreLetters>
Character classified(std::string_view text, std::size_t at) {
  Character character = character_at(text, at);
  if (MarksAreLetters && character.kind == Kind::other && is_mark(character.code))
    character.kind = Kind::letter;
  return character;
}

template <bool MarksAreLetters = false>
bool is_at(std::string_view text, std::size_t at, Kind kind) {
  return at < text.size() && classified<MarksAreLetters>(text, at).kind == kind;
}

template <bool MarksAreLetters = false>
std::size_t end_of_run(std::string_view text, std::size_t at, Kind kind) {
  while (at < text.size()) {
    const Character character = classified<MarksAreLetters>(text, at);
    if (character.kind != kind) break;
    at += character.bytes;
  }
  return at;
}

// The length of 's, 't, 're, 've, 'm, 'll or 'd at the start of `text`, or 0.
std::size_t contraction(std::string_view text, bool any_case) {
  if (!text.starts_with('\'')) return 0;
  if (any_case && text.starts_with("'\xc5\xbf")) return 3;  // the long s, which folds to s
  const int fold = any_case ? 0x20 : 0;
  for (const std::string_view ending : {"s", "t", "re", "ve", "m", "ll", "d"}) {
    if (text.size() > ending.size() && (text[1] | fold) == ending.front() &&
        (text[ending.size()] | fold) == ending.back()) {
      return 1 + ending.size();
    }
  }
  return 0;
}

// \s+(?!\S)|\s+ for the run [at, end): its last character is left to what follows, unless it is the only one.
std::size_t end_of_spaces(std::string_view text, std::size_t at, std::size_t end) {
  if (end == text.size()) return end;
  std::size_t last = end - 1;
  while (is_continuation(text[last])) --last;
  return last == at ? end : last;
}

std::size_t end_of_gpt2_piece(std::string_view text, std::size_t at) {
  if (const std::size_t length = contraction(text.substr(at), /*any_case=*/false)) return at + length;
  const std::size_t start = text[at] == ' ' && at + 1 < text.size() ? at + 1 : at;
  const Character first = character_at(text, start);
  const std::size_t end = end_of_run(text, start + first.bytes, first.kind);
  return first.kind == Kind::space ? end_of_spaces(text, at, end) : end;
}

// What the later expressions end with: \p{N}{1,digits}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
template <bool MarksAreLetters>
std::size_t end_of_wordless_piece(std::string_view text, std::size_t at, Character first, int digits,
                                  bool slashes) {
  std::size_t end = at + first.bytes;
  if (first.kind == Kind::number) {
    while (--digits > 0 && is_at(text, end, Kind::number)) end += character_at(text, end).bytes;
    return end;
  }
  if (first.kind == Kind::other || (first.code == ' ' && is_at<MarksAreLetters>(text, end, Kind::other))) {
    end = end_of_run<MarksAreLetters>(text, end, Kind::other);
    while (end < text.size() && (is_line_end(text[end]) || (slashes && text[end] == '/'))) ++end;
    return end;
  }
  end = end_of_run(text, end, Kind::space);
  for (std::size_t after = end; after > at; --after) {
    if (is_line_end(text[after - 1])) return after;
  }
  return end_of_spaces(text, at, end);
}

// [^\r\n\p{L}\p{N}]
bool may_precede_word(Character character) {
  return character.kind == Kind::other || (character.kind == Kind::space && !is_line_end(character.code));
}

template <int Digits, bool MarksAreLetters>
std::size_t end_of_qwen2_piece(std::string_view text, std::size_t at) {
  if (const std::size_t length = contraction(text.substr(at), /*any_case=*/true)) return at + length;
  const Character first = classified<MarksAreLetters>(text, at);
  const std::size_t second = at + first.bytes;
  if (first.kind == Kind::letter ||
      (may_precede_word(first) && is_at<MarksAreLetters>(text, second, Kind::letter))) {
    return end_of_run<MarksAreLetters>(text, second, Kind::letter);
  }
  return end_of_wordless_piece<MarksAreLetters>(text, at, first, Digits, /*slashes=*/false);
}

// U*L+, or failing that U+, where marks and letters without case are both U and L. `at` if neither matches.
// With `after_mark`, a match of U*L+ has already been found that ends at `at`.
std::size_t end_of_cased_word(std::string_view text, std::size_t at, bool after_mark) {
  std::size_t end_of_lower = after_mark ? at : 0;
  bool in_lower = false;
  while (at < text.size()) {
    const Character character = classified<true>(text, at);
    if (character.kind != Kind::letter) break;
    const Case letter_case = case_of(character.code);
    if (in_lower && letter_case == Case::upper) break;
    in_lower = in_lower || letter_case == Case::lower;
    at += character.bytes;
    if (letter_case != Case::upper) end_of_lower = at;
  }
  return end_of_lower > 0 ? end_of_lower : at;
}

template <int Digits, bool Contractions>
std::size_t end_of_cased_piece(std::string_view text, std::size_t at) {
  const Character first = character_at(text, at);
  if (first.kind == Kind::letter || may_precede_word(first)) {
    const std::size_t start = first.kind == Kind::letter ? at : at + first.bytes;
    const bool after_mark = first.kind == Kind::other && is_mark(first.code);
    const std::size_t end = end_of_cased_word(text, start, after_mark);
    if (end > start || after_mark)
      return end + (Contractions ? contraction(text.substr(end), /*any_case=*/true) : 0);
  }
  return end_of_wordless_piece<false>(text, at, first, Digits, /*slashes=*/true);
}

const std::string kEndings = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const std::string kBeforeWord = R"([^\r\n\p{L}\p{N}]?)";
const std::string kSpaceRules = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";

std::string uncased_pattern(const char* letter, const char* digits, const char* no_sign) {
  return kEndings + "|" + kBeforeWord + letter + "+|" + digits + "| ?[^" + no_sign + R"(]+[\r\n]*)" +
         kSpaceRules;
}

std::string cased_pattern(const std::string& ending, const char* digits) {
  const std::string start = kBeforeWord + R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  return start + "*" + lower + "+" + ending + "|" + start + "+" + lower + "*" + ending + "|" + digits +
         R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*)" + kSpaceRules;
}

}  // namespace

std::string llama3_pattern() { return uncased_pattern(R"(\p{L})", R"(\p{N}{1,3})", R"(\s\p{L}\p{N})"); }
std::string qwen2_pattern() { return uncased_pattern(R"(\p{L})", R"(\p{N})", R"(\s\p{L}\p{N})"); }
std::string qwen35_pattern() {
  return uncased_pattern(R"([\p{L}\p{M}])", R"(\p{N})", R"(\s\p{L}\p{M}\p{N})");
}
std::string o200k_pattern() { return cased_pattern(kEndings + "?", R"(\p{N}{1,3})"); }
std::string tekken_pattern() { return cased_pattern("", R"(\p{N})"); }

Scanner scanner_for(std::string_view expression) {
  const std::map<std::string, Scanner, std::less<>> scanners = {
      {std::string(kGpt2Pattern), end_of_gpt2_piece},  {llama3_pattern(), end_of_qwen2_piece<3, false>},
      {qwen2_pattern(), end_of_qwen2_piece<1, false>}, {qwen35_pattern(), end_of_qwen2_piece<1, true>},
      {o200k_pattern(), end_of_cased_piece<3, true>},  {tekken_pattern(), end_of_cased_piece<1, false>}};
  const auto found = scanners.find(expression);
  return found == scanners.end() ? nullptr : found->second;
}

}  // namespace lockstep::text
