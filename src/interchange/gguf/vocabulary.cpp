#include "interchange/gguf/vocabulary.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <unordered_set>

#include "core/error.hpp"
#include "interchange/gguf/scheme.hpp"
#include "text/json.hpp"

namespace lockstep::interchange::gguf {
namespace {

using text::AddedToken;
using text::Definition;

// The types of tokens.
constexpr std::int32_t kNormal = 1, kControl = 3, kUserDefined = 4, kUnused = 5, kByte = 6;

std::string ggml(std::string_view key) { return fmt::format("tokenizer.ggml.{}", key); }

std::string their_spelling(const Definition& tokenizer, const Scheme& scheme, std::int32_t id) {
  if (!scheme.has_plain_spaces) return tokenizer.spellings[id];
  std::string spelling;
  for (const char& byte : tokenizer.spellings[id])
    spelling += byte == ' ' ? kSpaceSign : std::string_view(&byte, 1);
  return spelling;
}

bool has_space_sign(const AddedToken& token) { return token.content.find(kSpaceSign) != std::string::npos; }

// llama.cpp strips spaces after added tokens only in a model that is named Phi-3, and then in this way.
bool strips_as_phi3(const Definition& tokenizer) {
  const std::set<std::string> plain = {"<unk>", "<s>", "<|endoftext|>"};
  Index needed = 0;
  for (const AddedToken& token : tokenizer.added) {
    if (token.rstrip == plain.contains(token.content)) return false;
    needed += !token.rstrip || token.content == "</s>" ? 1 : 0;
  }
  return needed == std::ssize(plain) + 1;
}

void check_added_tokens(const Definition& tokenizer, bool may_strip) {
  const bool rewrites =
      !tokenizer.byte_level && std::ranges::any_of(tokenizer.normalizer, [](const auto& step) {
        return !std::holds_alternative<text::Form>(step);
      });
  for (const AddedToken& token : tokenizer.added) {
    const bool is_rewritten = token.normalized && rewrites &&
                              (tokenizer.spellings[token.id] != token.content || has_space_sign(token));
    for (const auto& [option, is_set] : {std::pair{"lstrip", token.lstrip},
                                         {"rstrip", token.rstrip && !may_strip},
                                         {"single_word", token.single_word},
                                         {"normalized", is_rewritten}}) {
      if (is_set)
        refuse_tokenizer(fmt::format("\"{}\" on the added token {}", option, text::excerpt(token.content)));
    }
  }
}

// Of two that overlap in a text, llama.cpp takes the longer. We take the first, or the one that is not
// `normalized`.
void check_overlaps(const std::vector<AddedToken>& added) {
  std::map<std::string_view, const AddedToken*> sorted;
  for (const AddedToken& token : added) sorted[token.content] = &token;
  for (const AddedToken& first : added) {
    const auto refuse = [&](std::string_view second) {
      refuse_tokenizer(fmt::format("the added tokens {} and {}, which can overlap",
                                   text::excerpt(first.content), text::excerpt(second)));
    };
    const auto yields_to = [&](const AddedToken& other) { return first.normalized && !other.normalized; };
    for (const AddedToken& other : added) {
      if (yields_to(other) && first.content.find(other.content) != std::string::npos) refuse(other.content);
    }
    for (std::string_view end = std::string_view(first.content).substr(1); !end.empty();
         end.remove_prefix(1)) {
      for (auto next = sorted.lower_bound(end); next != sorted.end() && next->first.starts_with(end);
           ++next) {
        const auto& [second, token] = *next;
        if (yields_to(*token) ||
            (second.size() >= first.content.size() && !second.starts_with(first.content)))
          refuse(second);
      }
    }
  }
}

// One for each row of the token table.
void describe_tokens(const Definition& tokenizer, const Scheme& scheme, Index rows, Metadata& metadata) {
  std::vector<std::string> tokens(std::max(rows, std::ssize(tokenizer.spellings)));
  std::vector<std::int32_t> types(tokens.size(), kNormal);
  for (std::int32_t id = 0; id < std::ssize(tokenizer.spellings); ++id)
    tokens[id] = their_spelling(tokenizer, scheme, id);
  for (const std::int32_t id : tokenizer.fallback_ids) {
    if (id != text::kNoToken) types[id] = kByte;
  }
  for (const AddedToken& token : tokenizer.added) {
    // Gemma's runs of spaces, which the merges make. llama.cpp would print the signs of an added token.
    if (!token.special && !tokenizer.byte_level && has_space_sign(token) &&
        tokenizer.description.vocabulary.contains(token.content))
      continue;
    tokens[token.id] = token.content;
    types[token.id] = token.special ? kControl : kUserDefined;
  }
  tokens.resize(rows);
  types.resize(rows);

  std::vector<std::int32_t> padding;
  std::unordered_set<std::string_view> seen;
  for (std::int32_t id = 0; id < rows; ++id) {
    if (tokens[id].empty()) {
      tokens[id] = fmt::format("[PAD{}]", id);
      types[id] = kUnused;
      padding.push_back(id);
    }
    // llama.cpp reads a token up to its first zero byte.
    if (!seen.insert(std::string_view(tokens[id]).substr(0, tokens[id].find('\0'))).second)
      refuse_tokenizer(fmt::format("two tokens that it would spell {}", text::excerpt(tokens[id])));
  }
  metadata.list(ggml("tokens"), tokens);
  metadata.list(ggml("token_type"), types);
  if (!padding.empty()) metadata.list(ggml("suppress_tokens"), padding);
}

void describe_scheme(const Definition& tokenizer, const Scheme& scheme, Index rows, Metadata& metadata) {
  metadata.text(ggml("model"), scheme.pre.empty() ? "llama" : "gpt2");
  metadata.flag(ggml("add_space_prefix"), scheme.prefix == Scheme::Prefix::each);
  metadata.flag(ggml("clean_spaces"), false);
  if (scheme.prefix == Scheme::Prefix::first) metadata.text(ggml("metaspace.prepend_scheme"), "first");
  if (scheme.pre.empty()) {
    std::vector<float> scores = scheme.scores;
    scores.resize(rows);
    return metadata.list(ggml("scores"), scores);
  }
  metadata.text(ggml("pre"), scheme.pre);
  std::vector<std::string> merges;
  for (const text::Merge& merge : effective_merges(tokenizer))
    merges.push_back(their_spelling(tokenizer, scheme, merge.left) + ' ' +
                     their_spelling(tokenizer, scheme, merge.right));
  metadata.list(ggml("merges"), merges);
}

// Of bos_token and the like.
std::optional<std::int32_t> named_id(const Definition& tokenizer, const std::string& name) {
  if (!tokenizer.token_names.contains(name)) return std::nullopt;
  const auto found = std::ranges::find(tokenizer.added, tokenizer.token_names.at(name), &AddedToken::content);
  return found == tokenizer.added.end() ? std::nullopt : std::optional(found->id);
}

void describe_special_ids(const SavedModel& model, Metadata& metadata) {
  const Definition& tokenizer = model.tokenizer->definition();
  metadata.flag(ggml("add_bos_token"), tokenizer.begin_of_text.has_value());
  metadata.flag(ggml("add_eos_token"), tokenizer.end_of_text.has_value());
  // Without one, llama.cpp would take an ordinary token for it.
  metadata.count(
      ggml("bos_token_id"),
      tokenizer.begin_of_text.value_or(named_id(tokenizer, "bos_token").value_or(tokenizer.end_of_document)));
  if (const auto id = named_id(tokenizer, "unk_token")) metadata.count(ggml("unknown_token_id"), *id);
  if (const auto id = named_id(tokenizer, "pad_token")) metadata.count(ggml("padding_token_id"), *id);

  std::vector<std::int32_t> stops = model.tokenizer->stop_tokens();  // the end of a document comes first
  for (const std::int32_t id : model.generation.stop_ids) {
    if (std::ranges::count(stops, id) == 0) stops.push_back(id);
  }
  std::erase_if(stops, [&](std::int32_t id) { return id >= model.settings().vocabulary; });
  constexpr std::array kStops = {"eos_token_id", "eot_token_id", "eom_token_id"};
  if (stops.size() > kStops.size()) {
    throw InputError(fmt::format(
        "{} stops at the ids {}, and a GGUF file has room for {}; export it without --format gguf, shorten "
        "eos_token_id in generation_config.json there, and convert that",
        model.path.string(), fmt::join(stops, ", "), kStops.size()));
  }
  for (std::size_t stop = 0; stop < stops.size(); ++stop) metadata.count(ggml(kStops[stop]), stops[stop]);
}

void describe_chat(const Definition& tokenizer, Metadata& metadata, Caveats& caveats) {
  const auto mentions = [](const std::string& source, std::string_view word) {
    return source.find(word) != std::string::npos;
  };
  // llama.cpp defines that name for any template.
  const auto as_rendered = [&](const std::string& source) {
    const bool is_undefined = mentions(source, "bos_token") && !tokenizer.token_names.contains("bos_token");
    return is_undefined ? "{% set bos_token = '' %}" + source : source;
  };
  const std::string& source = tokenizer.chat_template;
  if (source.empty()) return;
  metadata.text("tokenizer.chat_template", as_rendered(source));
  if (!tokenizer.tool_use_template.empty()) {
    metadata.list("tokenizer.chat_templates", std::vector<std::string>{"tool_use"});
    metadata.text("tokenizer.chat_template.tool_use", as_rendered(tokenizer.tool_use_template));
  }
  if (const auto begin = tokenizer.begin_of_text;
      begin && !mentions(source, "bos_token") && !mentions(source, tokenizer.tokens[*begin])) {
    caveats.push_back(fmt::format(
        "llama.cpp begins a chat with {}, which the template does not; for chats, give it --override-kv "
        "tokenizer.ggml.add_bos_token=bool:false",
        tokenizer.tokens[*begin]));
  }
}

}  // namespace

void describe_tokenizer(const SavedModel& model, Metadata& metadata, Caveats& caveats) {
  if (!model.tokenizer) return metadata.text(ggml("model"), "none");
  const Definition& tokenizer = model.tokenizer->definition();
  const Scheme scheme = find_scheme(tokenizer, caveats);
  const bool is_phi3 = strips_as_phi3(tokenizer);
  check_added_tokens(tokenizer, /*may_strip=*/is_phi3);
  check_overlaps(tokenizer.added);
  if (is_phi3) {
    metadata.text("general.name", "Phi-3");
    caveats.emplace_back("llama.cpp strips only ASCII's white space after an added token");
  }
  describe_scheme(tokenizer, scheme, model.settings().vocabulary, metadata);
  describe_tokens(tokenizer, scheme, model.settings().vocabulary, metadata);
  describe_special_ids(model, metadata);
  describe_chat(tokenizer, metadata, caveats);
}

}  // namespace lockstep::interchange::gguf
