#include "text/definition.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "text/json.hpp"
#include "text/pipeline.hpp"

namespace lockstep::text {
namespace {

using nlohmann::json;

constexpr std::int32_t kMostTokens = 1 << 22;
constexpr std::size_t kLongestAddedToken = 1024;

std::int32_t checked_id(const json& id, const std::string& token) {
  if (!id.is_number_integer() || id < 0 || id >= kMostTokens) {
    throw InputError(fmt::format("the id {} of {} is not a whole number from 0 to {}", excerpt(id),
                                 excerpt(token), kMostTokens - 1));
  }
  return id;
}

class Builder {
 public:
  Builder(const json& file, Definition& definition)
      : file_(file), model_(file.at("model")), vocabulary_(model_.at("vocab")), definition_(definition) {}

  void read_vocabulary() {
    if (!vocabulary_.is_object()) throw InputError("the vocabulary is not a map from tokens to ids");
    const bool ignore_merges = member(model_, "ignore_merges") == true;
    for (const auto& [spelling, value] : vocabulary_.get_ref<const json::object_t&>()) {
      const std::int32_t id = checked_id(value, spelling);
      const std::optional<std::string> bytes = bytes_of(spelling);
      set_token(id, bytes.value_or(spelling));
      if (bytes && ignore_merges) definition_.whole_pieces.push_back(id);
    }
    for (int byte = 0; byte < 256; ++byte) definition_.byte_ids[byte] = find(spelling_of(byte));
    if (const json& unknown = member(model_, "unk_token"); !unknown.is_null()) {
      if (const std::int32_t id = find(unknown); id != kNoToken) definition_.unknown = id;
    }
    if (definition_.as_megatron) definition_.unknown = 0;
  }

  void read_merges() {
    for (const json& merge : model_.at("merges")) {
      const std::string left = merge.is_string() ? merge : merge.at(0);
      const std::size_t space = merge.is_string() ? left.find(' ') : left.size();
      const std::string first = left.substr(0, space);
      const std::string second = merge.is_string() ? left.substr(space + 1) : merge.at(1).get<std::string>();
      const Merge ids{find(first), find(second), find(first + second)};
      if (space == std::string::npos || std::min({ids.left, ids.right, ids.joined}) == kNoToken) {
        throw InputError(
            fmt::format("merge {}, {}, is not of two tokens that the vocabulary has, apart and joined; use "
                        "the vocabulary and the merges of one model",
                        definition_.merges.size() + 1, excerpt(merge)));
      }
      definition_.merges.push_back(ids);
    }
  }

  void read_added_tokens() {
    for (const json& token : member(file_, "added_tokens")) add(token, token.at("id"));
  }

  void read_config(const json& config) {
    for (const char* key : {"add_prefix_space", "add_eos_token", "split_special_tokens", "add_bos_token"}) {
      if (member(config, key) != true) continue;
      if (key == std::string_view("add_bos_token") && definition_.begin_of_text) continue;
      throw InputError(fmt::format("{} = true in tokenizer_config.json is not supported", key));
    }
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
  std::int32_t find(const std::string& spelling) const {
    const auto found = vocabulary_.find(spelling);
    return found == vocabulary_.end() ? kNoToken : found->get<std::int32_t>();
  }

  void set_token(std::int32_t id, const std::string& bytes) {
    std::vector<std::string>& tokens = definition_.tokens;
    if (id >= std::ssize(tokens)) tokens.resize(id + 1);
    if (!tokens[id].empty()) {
      throw InputError(fmt::format("id {} is both {} and {}", id, excerpt(tokens[id]), excerpt(bytes)));
    }
    tokens[id] = bytes;
  }

  void add(const json& token, const json& number) {
    const std::string content = token.at("content");
    if (content.empty() || content.size() > kLongestAddedToken) {
      throw InputError(
          fmt::format("the added token {} must have 1 to {} bytes", excerpt(content), kLongestAddedToken));
    }
    const std::int32_t id = checked_id(number, content);
    if (!added_.emplace(content, id).second) return;
    for (const char* option : {"single_word", "lstrip", "rstrip"}) {
      if (member(token, option) != true) continue;
      throw InputError(
          fmt::format("{} = true for the added token {} is not supported", option, excerpt(content)));
    }
    if (find(content) != id) set_token(id, content);
    const bool special = token.value("special", false);
    definition_.added.push_back({content, id, special, token.value("normalized", !special)});
  }

  std::string guess_the_end() const {
    for (const char* usual : {"<|endoftext|>", "<|end_of_text|>", "</s>"}) {
      if (added_.contains(usual) || find(usual) != kNoToken) return usual;
    }
    return added_.size() == 1 ? added_.begin()->first : "<|endoftext|>";
  }

  const json& file_;
  const json& model_;
  const json& vocabulary_;
  Definition& definition_;
  std::map<std::string, std::int32_t> added_;
};

std::string name_of(const Definition& definition) {
  constexpr std::array kPieces = {"no", "GPT-2's", "SmolLM2's", "Qwen2's", "Llama 3's"};
  return fmt::format("byte-level BPE of {} tokens, with {} pre-tokenizer", definition.tokens.size(),
                     kPieces[static_cast<int>(definition.splitting)]);
}

}  // namespace

Definition define(const json& description) try {
  const json& type = description.at("type");
  if (type != "bytes" && type != "pair" && type != "hugging_face") {
    throw InputError(fmt::format("its type {} is unknown; use a newer Lockstep", excerpt(type)));
  }
  const json bytes = type == "bytes" ? byte_tokenizer_file() : json();
  const json& file = type == "bytes" ? bytes : description.at("tokenizer");

  Definition definition{.json = description.dump(), .as_megatron = type != "hugging_face"};
  read_pipeline(file, definition);
  Builder builder(file, definition);
  builder.read_vocabulary();
  builder.read_merges();
  builder.read_added_tokens();
  builder.read_config(member(description, "config"));

  for (const json& id : member(description, "stop_tokens")) {
    definition.stop_tokens.push_back(checked_id(id, "eos_token_id"));
  }
  if (const auto begin = definition.begin_of_text) {
    if (*begin < 0 || *begin >= std::ssize(definition.tokens))
      throw InputError(fmt::format("the post_processor adds id {}, which is no token", *begin));
    definition.token_names.emplace("bos_token", definition.tokens[*begin]);
  }
  definition.name = type == "bytes" ? "bytes" : name_of(definition);
  return definition;
} catch (const json::exception& error) {
  const std::string_view message = error.what();
  throw InputError(fmt::format("it does not have the form of a tokenizer ({}); copy it again",
                               message.substr(message.find("] ") + 2, 200)));
}

}  // namespace lockstep::text
