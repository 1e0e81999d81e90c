#include "text/pieces.hpp"

#include <initializer_list>

namespace lockstep::text {
namespace {

constexpr bool is_line_end(std::int32_t code) { return code == '\n' || code == '\r'; }

bool is_at(std::string_view text, std::size_t at, Kind kind) {
  return at < text.size() && character_at(text, at).kind == kind;
}

std::size_t end_of_run(std::string_view text, std::size_t at, Kind kind) {
  while (at < text.size()) {
    const Character character = character_at(text, at);
    if (character.kind != kind) break;
    at += character.bytes;
  }
  return at;
}

// The length of 's, 't, 're, 've, 'm, 'll or 'd at the start of `text`, or 0.
std::size_t contraction(std::string_view text, bool any_case) {
  if (text.front() != '\'') return 0;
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

// 's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
std::size_t end_of_gpt2_piece(std::string_view text, std::size_t at, bool digits_apart) {
  if (const std::size_t length = contraction(text.substr(at), /*any_case=*/false)) return at + length;
  const std::size_t start = text[at] == ' ' && at + 1 < text.size() ? at + 1 : at;
  const Character first = character_at(text, start);
  if (digits_apart && first.kind == Kind::number) return start > at ? start : at + first.bytes;
  if (first.kind != Kind::space) return end_of_run(text, start + first.bytes, first.kind);

  const std::size_t end = end_of_run(text, start, Kind::space);
  return digits_apart && is_at(text, end, Kind::number) ? end : end_of_spaces(text, at, end);
}

// (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,digits}| ?[^\s\p{L}\p{N}]+[\r\n]*|
// \s*[\r\n]+|\s+(?!\S)|\s+
std::size_t end_of_qwen2_piece(std::string_view text, std::size_t at, int digits) {
  if (const std::size_t length = contraction(text.substr(at), /*any_case=*/true)) return at + length;
  const Character first = character_at(text, at);
  std::size_t end = at + first.bytes;
  if (first.kind == Kind::number) {
    while (--digits > 0 && is_at(text, end, Kind::number)) end += character_at(text, end).bytes;
    return end;
  }
  if (first.kind == Kind::letter || (!is_line_end(first.code) && is_at(text, end, Kind::letter))) {
    return end_of_run(text, end, Kind::letter);
  }
  if (first.kind == Kind::other || (first.code == ' ' && is_at(text, end, Kind::other))) {
    end = end_of_run(text, end, Kind::other);
    while (end < text.size() && is_line_end(text[end])) ++end;
    return end;
  }
  end = end_of_run(text, end, Kind::space);
  for (std::size_t after = end; after > at; --after) {
    if (is_line_end(text[after - 1])) return after;
  }
  return end_of_spaces(text, at, end);
}

}  // namespace

std::size_t end_of_piece(Splitting splitting, std::string_view text, std::size_t at) {
  switch (splitting) {
    case Splitting::gpt2: return end_of_gpt2_piece(text, at, /*digits_apart=*/false);
    case Splitting::smollm2: return end_of_gpt2_piece(text, at, /*digits_apart=*/true);
    case Splitting::qwen2: return end_of_qwen2_piece(text, at, /*digits=*/1);
    case Splitting::llama3: return end_of_qwen2_piece(text, at, /*digits=*/3);
    default: return text.size();
  }
}

// No rule looks back, and only white space looks ahead.
bool always_parts(Splitting splitting, Character before, Character after) {
  if (splitting == Splitting::none) return false;
  const bool single_digits = splitting == Splitting::smollm2 || splitting == Splitting::qwen2;
  const bool keeps_line_ends = splitting == Splitting::qwen2 || splitting == Splitting::llama3;
  switch (before.kind) {
    case Kind::letter: return after.kind != Kind::letter;
    case Kind::number: return after.kind != Kind::number || single_digits;
    case Kind::other:
      return after.kind == Kind::number ||
             (after.kind == Kind::space && !(keeps_line_ends && is_line_end(after.code)));
    default: return false;
  }
}

}  // namespace lockstep::text
