#include "interchange/gguf/scheme.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <unordered_map>
#include <utility>
#include <variant>

#include "core/error.hpp"
#include "text/json.hpp"
#include "text/spelling.hpp"

namespace lockstep::interchange::gguf {
namespace {

using text::Definition;
using text::excerpt;
using text::kNoToken;
using Prefix = Scheme::Prefix;

class MergeRanks {
 public:
  static constexpr Index kNone = std::numeric_limits<Index>::max();

  struct Outcome {
    Index tokens;
    Index last_rank = kNone;
  };

  explicit MergeRanks(const Definition& tokenizer) : tokenizer_(tokenizer) {
    for (Index rank = 0; const text::Merge& merge : tokenizer.merges)
      ranks_[key(merge.left, merge.right)] = rank++;
  }

  Index of(std::int32_t left, std::int32_t right) const {
    const auto found = ranks_.find(key(left, right));
    return found == ranks_.end() ? kNone : found->second;
  }

  // What the merges make of a token's own text. Amid other text they join it in the same steps, if at all.
  Outcome merge(std::string_view spelling) const {
    std::vector<std::int32_t> ids;
    for (std::size_t begin = 0, end = 0; end < spelling.size(); begin = end) {
      text::take_code(spelling, end);
      ids.push_back(tokenizer_.description.vocabulary.find(spelling.substr(begin, end - begin)));
    }
    for (Index last_rank = kNone;;) {
      std::pair<Index, Index> best{kNone, 0};  // a rank and its place
      for (Index at = 0; at + 1 < std::ssize(ids); ++at)
        best = std::min(best, {of(ids[at], ids[at + 1]), at});
      if (best.first == kNone) return {std::ssize(ids), last_rank};
      last_rank = best.first;
      ids[best.second] = tokenizer_.merges[last_rank].joined;
      ids.erase(ids.begin() + best.second + 1);
    }
  }

 private:
  static std::int64_t key(std::int32_t left, std::int32_t right) {
    return left * (std::int64_t{1} << 32) + right;
  }

  const Definition& tokenizer_;
  std::unordered_map<std::int64_t, Index> ranks_;
};

// By id. An added token is found before any merging, and counts as one.
std::vector<MergeRanks::Outcome> merge_each_token(const Definition& tokenizer) {
  const MergeRanks ranks(tokenizer);
  std::vector<MergeRanks::Outcome> outcomes;
  outcomes.reserve(tokenizer.spellings.size());
  for (const std::string& spelling : tokenizer.spellings) outcomes.push_back(ranks.merge(spelling));
  for (const text::AddedToken& token : tokenizer.added) outcomes[token.id].tokens = 1;
  return outcomes;
}

// Then ignore_merges changes nothing.
bool merges_reach_all(const Definition& tokenizer) {
  return std::ranges::all_of(merge_each_token(tokenizer),
                             [](const auto& outcome) { return outcome.tokens <= 1; });
}

// The first token of a merge for which `holds`.
std::optional<std::string> find_merged(const Definition& tokenizer, const auto& holds) {
  for (const text::Merge& merge : tokenizer.merges) {
    if (holds(tokenizer.spellings[merge.joined])) return excerpt(tokenizer.spellings[merge.joined]);
  }
  return std::nullopt;
}

[[noreturn]] void refuse_step(const Definition& tokenizer, const char* part) {
  refuse_tokenizer(
      fmt::format("the {} {}", part, excerpt(tokenizer.description.settings.at("tokenizer").at(part), 400)));
}

bool is_nfc(const text::Normalization& step) {
  const auto* form = std::get_if<text::Form>(&step);
  return form != nullptr && *form == text::Form::nfc;
}

// Megatron's way of merging is the usual one as long as no merge makes a part of an earlier one.
void check_order(const Definition& tokenizer) {
  std::vector<bool> is_used(tokenizer.spellings.size());
  for (const auto& [left, right, joined] : effective_merges(tokenizer)) {
    if (is_used[joined])
      refuse_tokenizer(fmt::format("Megatron's merges, which use {} before they make it",
                                   excerpt(tokenizer.spellings[joined])));
    is_used[left] = is_used[right] = true;
  }
}

struct Splitter {
  std::string name;
  std::vector<std::string> patterns;
  bool ignore_merges = false;
};

// Of those with the same patterns, the best known comes first.
std::vector<Splitter> splitters() {
  const std::string gpt2(text::kGpt2Pattern);
  return {{"gpt-2", {gpt2}},
          {"smollm", {R"(\p{N})", gpt2}},
          {"llama-bpe", {text::llama3_pattern()}, true},
          {"dbrx", {text::llama3_pattern()}},
          {"qwen2", {text::qwen2_pattern()}},
          {"qwen35", {text::qwen35_pattern()}},
          {"gpt-4o", {text::o200k_pattern()}},
          {"inkling2", {text::o200k_pattern()}, true},
          {"tekken", {text::tekken_pattern()}, true}};
}

std::vector<std::string> split_patterns(const Definition& tokenizer) {
  std::vector<std::string> patterns;
  for (const text::PreTokenization& step : tokenizer.pre_tokenizer) {
    const auto* split = std::get_if<text::Split>(&step);
    // The patterns that have a scanner match all of a text, so that there is nothing to remove between.
    if (split == nullptr || !(split->behavior == text::Behavior::isolated ||
                              (split->behavior == text::Behavior::removed && split->invert &&
                               text::scanner_for(split->pattern.expression()) != nullptr)))
      refuse_step(tokenizer, "pre_tokenizer");
    patterns.push_back(split->pattern.expression());
  }
  return patterns;
}

Scheme scheme_for_bytes(const Definition& tokenizer, Caveats& caveats) {
  if (!std::ranges::all_of(tokenizer.normalizer, is_nfc)) refuse_step(tokenizer, "normalizer");
  if (tokenizer.as_megatron) check_order(tokenizer);
  const std::vector<std::string> patterns = split_patterns(tokenizer);
  if (tokenizer.merges.empty() && !tokenizer.ignore_merges) return {"gpt-2"};  // any would do

  std::vector<Splitter> found = splitters();
  std::erase_if(found, [&](const Splitter& each) { return each.patterns != patterns; });
  if (found.empty()) refuse_step(tokenizer, "pre_tokenizer");
  if (patterns.back().find(R"(\p{Lu})") != std::string::npos)
    caveats.emplace_back("llama.cpp splits a word where its case changes only at ASCII's letters");
  if (found.front().ignore_merges == tokenizer.ignore_merges || merges_reach_all(tokenizer))
    return {found.front().name};
  if (found.size() == 1)
    refuse_tokenizer(fmt::format("ignore_merges = {} beside this pre_tokenizer", tokenizer.ignore_merges));
  return {found.back().name};
}

// Whether no merge joins what the step parts. llama.cpp cannot split a text of characters.
bool is_needless(const text::Split& split, const Definition& tokenizer) {
  using enum text::Behavior;
  if (tokenizer.merges.empty() && split.behavior != removed) return true;
  if (!split.pattern.is_class() || split.invert ||
      (split.behavior != isolated && split.behavior != merged_with_next))
    return false;
  text::Search search(split.pattern);
  return !find_merged(tokenizer, [&](std::string_view spelling) {
    search.start(spelling);
    std::optional<text::Match> match = search.next();
    if (match && match->begin == 0 && split.behavior == merged_with_next) match = search.next();
    return match.has_value();
  });
}

// What becomes of spaces, which is all that llama.cpp can do to such a text.
Scheme read_spaces(const Definition& tokenizer) {
  const std::string sign(kSpaceSign);
  Scheme scheme{.has_plain_spaces = true};
  bool doubles_sign = false;  // at the start, so that Metaspace seems to add one to any text
  for (const text::Normalization& step : tokenizer.normalizer) {
    const auto* prepend = std::get_if<text::Prepend>(&step);
    const auto* replace = std::get_if<text::Replace>(&step);
    const auto replaces = [&](const std::string& pattern, const std::string& content) {
      return replace != nullptr && replace->pattern.expression() == pattern && replace->content == content;
    };
    if (replaces(" ", sign)) {
      scheme.has_plain_spaces = false;
    } else if (replaces(R"(\A)" + sign, sign + sign) && !scheme.has_plain_spaces && !doubles_sign) {
      doubles_sign = true;
    } else if (prepend != nullptr && prepend->prefix == sign && scheme.prefix == Prefix::none) {
      scheme.prefix = Prefix::each;
    } else if (!is_nfc(step)) {
      refuse_step(tokenizer, "normalizer");
    }
  }
  for (const text::PreTokenization& step : tokenizer.pre_tokenizer) {
    using enum text::Metaspace::Scheme;
    const auto* metaspace = std::get_if<text::Metaspace>(&step);
    if (metaspace == nullptr && is_needless(std::get<text::Split>(step), tokenizer)) continue;
    // After a Split, it would put a space before each piece.
    if (metaspace == nullptr || metaspace->replacement != sign || &step != tokenizer.pre_tokenizer.data())
      refuse_step(tokenizer, "pre_tokenizer");
    scheme.has_plain_spaces = false;
    if (scheme.prefix == Prefix::each || metaspace->scheme == never) continue;
    if (metaspace->scheme == always && !std::exchange(doubles_sign, false))
      refuse_tokenizer(R"(Metaspace's prepend_scheme "always" (it has "first", and the normalizer Prepend))");
    scheme.prefix = metaspace->scheme == first ? Prefix::first : Prefix::each;
  }
  if (doubles_sign || (scheme.has_plain_spaces && scheme.prefix != Prefix::none))
    refuse_step(tokenizer, "normalizer");
  return scheme;
}

bool falls_back_fully(const Definition& tokenizer) {
  return std::ranges::count(tokenizer.fallback_ids, kNoToken) == 0;
}

// Gives each token the score that makes SentencePiece's way follow the merges, or else says why none does.
std::optional<std::string> find_scores(const Definition& tokenizer, Scheme& scheme) {
  if (!falls_back_fully(tokenizer)) return "no byte_fallback";
  std::vector<float> scores;
  for (const auto& [tokens, last_rank] : merge_each_token(tokenizer)) {
    if (tokens == 2)
      return fmt::format("no merge for the two parts of {}", excerpt(tokenizer.spellings[scores.size()]));
    scores.push_back(last_rank == MergeRanks::kNone ? 0 : -static_cast<float>(last_rank));
  }
  scheme.scores = std::move(scores);
  return std::nullopt;
}

Scheme scheme_for_characters(const Definition& tokenizer) {
  Scheme scheme = read_spaces(tokenizer);
  if (tokenizer.ignore_merges && !merges_reach_all(tokenizer)) refuse_tokenizer("ignore_merges = true");
  const auto is_byte = [&](std::int32_t id) {
    return tokenizer.byte_fallback && text::fallback_byte_of(tokenizer.spellings[id]).has_value();
  };
  for (const auto& [left, right, joined] : tokenizer.merges) {
    if (is_byte(left) || is_byte(right))
      refuse_tokenizer(fmt::format("a merge of bytes into {}", excerpt(tokenizer.spellings[joined])));
  }
  // Every version of llama.cpp has SentencePiece's way, but it has no prefix for the first text alone.
  if (scheme.prefix != Prefix::first) {
    const std::optional<std::string> obstacle = find_scores(tokenizer, scheme);
    if (!obstacle) return scheme;
    if (scheme.prefix == Prefix::each) refuse_tokenizer("a space before each text, and " + *obstacle);
  }
  // This one cuts a text only at the ends of its lines.
  scheme.pre = "sarvam-moe";
  const auto spans_lines = [](std::string_view spelling) {
    return spelling.find('\n') != std::string_view::npos &&
           spelling.find_first_not_of('\n') != std::string_view::npos;
  };
  if (const auto token = find_merged(tokenizer, spans_lines)) {
    refuse_tokenizer(
        fmt::format("the token {}, which joins a line to its end (for that it needs byte_fallback, and no "
                    "prefix but the normalizer Prepend)",
                    *token));
  }
  return scheme;
}

bool spells_all(const Definition& tokenizer) {
  if (!tokenizer.byte_level) return falls_back_fully(tokenizer);
  for (int byte = 0; byte <= 0xf4; ++byte) {
    if (byte == 0xc0 || byte == 0xc1) continue;  // UTF-8 has neither, nor any after the last
    if (!tokenizer.description.vocabulary.contains(
            text::spelling_of(std::string(1, static_cast<char>(byte)))))
      return false;
  }
  return true;
}

}  // namespace

Scheme find_scheme(const Definition& tokenizer, Caveats& caveats) {
  Scheme scheme =
      tokenizer.byte_level ? scheme_for_bytes(tokenizer, caveats) : scheme_for_characters(tokenizer);
  if (std::ranges::any_of(tokenizer.normalizer, is_nfc))
    caveats.emplace_back("llama.cpp does not apply the tokenizer's NFC; give it text that is in that form");
  if ((tokenizer.unknown != kNoToken || tokenizer.as_megatron) && !spells_all(tokenizer))
    caveats.emplace_back(
        "llama.cpp drops a character that has no token, where the tokenizer gives an id for it");
  return scheme;
}

std::vector<text::Merge> effective_merges(const Definition& tokenizer) {
  const MergeRanks ranks(tokenizer);
  std::vector<text::Merge> merges;
  for (Index rank = 0; const text::Merge& merge : tokenizer.merges) {
    if (ranks.of(merge.left, merge.right) == rank++) merges.push_back(merge);
  }
  return merges;
}

void refuse_tokenizer(std::string_view what) {
  throw InputError(
      fmt::format("llama.cpp cannot give the ids of a tokenizer with {}; leave out --format gguf, or, if "
                  "other ids will do, "
                  "change the tokenizer.json of such an export and convert that",
                  what));
}

}  // namespace lockstep::interchange::gguf
