#include "input/text.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <numeric>

#include "text/encoding.hpp"

namespace lockstep::input {
namespace {

constexpr std::array<std::string_view, 10> kBlanks = {" ",      "\t",     "\f",     "\u00a0", "\u2007",
                                                      "\u2009", "\u200b", "\u202f", "\u3000", "\ufeff"};

// The next three return a length in bytes, or 0 for none.
std::size_t leading_blank(std::string_view text) {
  const auto* blank = std::ranges::find_if(kBlanks, [&](auto each) { return text.starts_with(each); });
  return blank == kBlanks.end() ? 0 : blank->size();
}

std::size_t trailing_blank(std::string_view text) {
  const auto* blank = std::ranges::find_if(kBlanks, [&](auto each) { return text.ends_with(each); });
  return blank == kBlanks.end() ? 0 : blank->size();
}

std::size_t leading_printable(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  return (lead < ' ' && lead != '\t') || lead == 0x7f ? 0 : text::length_of_first_character(text);
}

}  // namespace

bool is_printable(std::string_view text) {
  while (!text.empty() && leading_printable(text) > 0) text.remove_prefix(leading_printable(text));
  return text.empty();
}

std::string_view trim(std::string_view text) {
  while (const std::size_t length = leading_blank(text)) text.remove_prefix(length);
  while (const std::size_t length = trailing_blank(text)) text.remove_suffix(length);
  return text;
}

bool starts_with_blank(std::string_view text) { return leading_blank(text) > 0; }
bool ends_with_blank(std::string_view text) { return trailing_blank(text) > 0; }

std::vector<std::string_view> split_words(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> words;
  std::size_t begin = 0;
  for (std::size_t at = 0; at <= text.size();) {
    const bool separates = at == text.size() || separators.find(text[at]) != std::string_view::npos;
    const std::size_t gap = separates ? 1 : leading_blank(text.substr(at));
    if (gap > 0 && at > begin) words.push_back(text.substr(begin, at - begin));
    at += std::max<std::size_t>(gap, 1);
    if (gap > 0) begin = at;
  }
  return words;
}

std::string folded(std::string_view name) {
  std::string result(name);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
    if (letter == '-') letter = '_';
  }
  return result;
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t kLongest = 200;
  std::string shown;
  while (!text.empty() && shown.size() < kLongest) {
    const std::size_t length = leading_printable(text);
    shown += length > 0 ? text.substr(0, length) : "?";
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return text.empty() ? shown : shown + "...";
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replaced = diagonal + std::size_t{letter != to[j - 1]};
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

std::optional<std::string_view> nearest(std::string_view word,
                                        const std::vector<std::string_view>& candidates) {
  constexpr std::size_t kLongestName = 64;
  if (word.size() > kLongestName) return std::nullopt;
  std::optional<std::string_view> best;
  std::size_t best_distance = kLongestName;
  for (const std::string_view candidate : candidates) {
    // hidden_size means hidden, though it has more letters of head_size.
    if (word.starts_with(candidate) && word.substr(candidate.size()) == "_size") return candidate;
    const std::size_t distance = edit_distance(word, candidate);
    // A slip of the fingers, or a longer or shorter name for the same thing: num_layers, warmup.
    const auto [shorter, longer] =
        std::minmax({word, candidate}, [](auto a, auto b) { return a.size() < b.size(); });
    const bool close = 5 * distance <= 2 * longer.size() ||
                       (shorter.size() >= 3 && longer.find(shorter) != std::string_view::npos);
    if (close && distance < best_distance) {
      best = candidate;
      best_distance = distance;
    }
  }
  return best;
}

}  // namespace lockstep::input
