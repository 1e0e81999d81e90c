#include "text/definition.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <future>
#include <span>
#include <utility>

#include "core/error.hpp"
#include "text/json.hpp"
#include "text/pipeline.hpp"
#include "text/spelling.hpp"

namespace lockstep::text {
namespace {

using nlohmann::json;

constexpr std::size_t kLongestAddedToken = 1024;

class Builder {
 public:
  Builder(const json& file, Definition& definition)
      : file_(file),
        model_(file.at("model")),
        vocabulary_(definition.description.vocabulary),
        definition_(definition) {}

  // For a large vocabulary this is most of the work, which two threads share.
  void read_model() {
    definition_.merges.resize(vocabulary_.merge_count());
    const std::span merges = definition_.merges;
    const std::size_t theirs = merges.size() * 2 / 3;
    auto other = std::async([&] { vocabulary_.find_merges(0, merges.first(theirs)); });
    read_vocabulary();
    vocabulary_.find_merges(theirs, merges.subspan(theirs));
    other.get();
    check_merges();
  }

  void read_added_tokens() {
    for (const json& token : member(file_, "added_tokens")) add(token, token.at("id"));
  }

  void read_config(const json& config) {
    if (member(config, "split_special_tokens") == true)
      throw InputError("split_special_tokens = true in tokenizer_config.json is not supported");
    for (const auto& item : member(config, "added_tokens_decoder").items()) {
      add(item.value(), parse_json(item.key()));
    }
    for (const char* key : {"bos_token", "eos_token", "pad_token", "unk_token"}) {
      const json& token = member(config, key);
      if (!token.is_null()) definition_.token_names[key] = token.is_object() ? token.at("content") : token;
    }
    if (!definition_.token_names.contains("eos_token"))
      definition_.token_names["eos_token"] = guess_the_end();
    // transformers makes added tokens of them.
    for (const auto& [key, content] : definition_.token_names) {
      const std::int32_t id = find(content);
      if (id != kNoToken) add({{"content", content}, {"special", true}, {"normalized", false}}, id);
    }
    const std::string& end = definition_.token_names["eos_token"];
    if (!added_.contains(end)) {
      throw InputError(
          fmt::format("it has no token {} to end a document; name one as \"eos_token\" in a "
                      "tokenizer_config.json beside it",
                      excerpt(end)));
    }
    definition_.end_of_document = added_.at(end);

    const json& chat = member(config, "chat_template");
    if (chat.is_string()) definition_.chat_template = chat;
    for (const json& named : chat) {
      if (member(named, "name") == "default") definition_.chat_template = named.at("template");
      if (member(named, "name") == "tool_use") definition_.tool_use_template = named.at("template");
    }
  }

 private:
  void read_vocabulary() {
    if (!model_.at("vocab").is_object()) throw InputError("the vocabulary is not a map from tokens to ids");
    definition_.spellings.reserve(vocabulary_.size());
    for (std::size_t number = 0; number < vocabulary_.size(); ++number)
      set_spelling(vocabulary_.token(number).id, vocabulary_.token(number).spelling);
    definition_.tokens.reserve(definition_.spellings.size());
    std::vector<std::string> alone;
    for (const std::string& spelling : definition_.spellings)
      definition_.tokens.push_back(spelling.empty() ? "" : bytes_amid_text(spelling, alone));

    for (int byte = 0; byte < 256; ++byte)
      definition_.fallback_ids[byte] =
          definition_.byte_fallback ? find(fallback_spelling_of(byte)) : kNoToken;
    if (const json& unknown = member(model_, "unk_token"); !unknown.is_null())
      definition_.unknown = find(unknown.get<std::string>());
  }

  void check_merges() const {
    if (!model_.at("merges").is_array()) throw InputError("the merges are not a list");
    for (std::size_t rank = 0; rank < vocabulary_.merge_count(); ++rank) {
      const auto [left, right, joined] = vocabulary_.merge(rank);
      const Merge& ids = definition_.merges[rank];
      if (left.empty() || right.empty() || std::min({ids.left, ids.right, ids.joined}) == kNoToken) {
        throw InputError(fmt::format(
            "merge {}, {} and {}, is not of two tokens that the vocabulary has, apart and joined; use "
            "the vocabulary and the merges of one model",
            rank + 1, excerpt(left), excerpt(right)));
      }
    }
  }

  std::int32_t find(std::string_view spelling) const { return vocabulary_.find(spelling); }

  std::string bytes_amid_text(const std::string& spelling, std::vector<std::string>& alone) const {
    alone.assign(1, spelling);
    return decoded(definition_.decoder, alone, Extent::middle);
  }

  void set_spelling(std::int32_t id, std::string_view spelling) {
    std::vector<std::string>& spellings = definition_.spellings;
    if (id >= std::ssize(spellings)) spellings.resize(id + 1);
    if (!spellings[id].empty())
      throw InputError(fmt::format("id {} is both {} and {}", id, excerpt(spellings[id]), excerpt(spelling)));
    spellings[id] = spelling;
  }

  void add(const json& token, const json& number) {
    const std::string content = token.at("content");
    if (content.empty() || content.size() > kLongestAddedToken) {
      throw InputError(
          fmt::format("the added token {} must have 1 to {} bytes", excerpt(content), kLongestAddedToken));
    }
    const std::int32_t id = checked_id(number, content);
    if (!added_.emplace(content, id).second) return;
    const bool special = token.value("special", false);
    const AddedToken& added = definition_.added.emplace_back(
        AddedToken{content, id, special, token.value("normalized", !special), member(token, "lstrip") == true,
                   member(token, "rstrip") == true, member(token, "single_word") == true});
    const auto spelt = [&](std::string_view text) {
      return definition_.byte_level ? spelling_of(text) : std::string(text);
    };
    if (find(content) != id) {
      set_spelling(id, spelt(content));
      definition_.tokens.resize(definition_.spellings.size());
      std::vector<std::string> alone;
      definition_.tokens[id] = bytes_amid_text(definition_.spellings[id], alone);
    }
    // It stands for what it is found as, which may include a prefix.
    Normalizer normalizer(definition_.normalizer);
    if (const std::string_view normal = added.normalized ? normalizer.apply({content}).text : content;
        normal != content)
      definition_.spellings[id] = spelt(normal);
  }

  std::string guess_the_end() const {
    for (const AddedToken& token : definition_.added) {
      if (token.id == definition_.end_of_text) return token.content;
    }
    for (const char* usual : {"<|endoftext|>", "<|end_of_text|>", "</s>"}) {
      if (added_.contains(usual) || find(usual) != kNoToken) return usual;
    }
    return added_.size() == 1 ? added_.begin()->first : "<|endoftext|>";
  }

  const json& file_;
  const json& model_;
  const Vocabulary& vocabulary_;
  Definition& definition_;
  std::map<std::string, std::int32_t> added_;
};

std::string name_of(const Definition& definition) {
  return fmt::format("{}BPE of {} tokens{}", definition.byte_level ? "byte-level " : "",
                     definition.tokens.size(), definition.byte_fallback ? " with byte fallback" : "");
}

void check_ends_of_text(Definition& definition) {
  if (const auto begin = definition.begin_of_text) {
    if (*begin >= std::ssize(definition.tokens))
      throw InputError(fmt::format("the post_processor adds id {}, which is no token", *begin));
    definition.token_names.emplace("bos_token", definition.tokens[*begin]);
  }
  if (const auto end = definition.end_of_text; end && end != definition.end_of_document) {
    throw InputError(fmt::format(
        R"(the post_processor ends a text with id {}, and not with the "eos_token", which is not supported)",
        *end));
  }
}

}  // namespace

json gpt2_tokenizer_file() {
  json file = json::parse(R"({
    "version": "1.0", "added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []},
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true}
  })");
  file["decoder"] = file["pre_tokenizer"];
  return file;
}

Definition define(Description description) try {
  Definition definition{.description = std::move(description)};
  const json& settings = definition.description.settings;
  const json& type = settings.at("type");
  if (type != "bytes" && type != "pair" && type != "hugging_face") {
    throw InputError(fmt::format("its type {} is unknown; use a newer Lockstep", excerpt(type)));
  }
  definition.as_megatron = type != "hugging_face";
  if (type == "bytes") {
    Vocabulary& vocabulary = definition.description.vocabulary = {};
    for (int byte = 0; byte < 256; ++byte)
      vocabulary.add(spelling_of(std::string(1, static_cast<char>(byte))), byte);
    vocabulary.add("<|endoftext|>", 256);
  }
  const json file = type == "bytes" ? gpt2_tokenizer_file() : settings.at("tokenizer");

  read_pipeline(file, definition);
  Builder builder(file, definition);
  builder.read_model();
  builder.read_added_tokens();
  builder.read_config(member(settings, "config"));
  for (const json& id : member(settings, "stop_tokens")) {
    definition.stop_tokens.push_back(checked_id(id, "eos_token_id"));
  }
  check_ends_of_text(definition);
  definition.name = type == "bytes" ? "bytes" : name_of(definition);
  return definition;
} catch (const json::exception& error) {
  const std::string_view message = error.what();
  throw InputError(fmt::format("it does not have the form of a tokenizer ({}); copy it again",
                               message.substr(message.find("] ") + 2, 200)));
}

}  // namespace lockstep::text
