#include "text/added_tokens.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "core/index.hpp"
#include "text/json.hpp"

namespace lockstep::text {
namespace {

using nlohmann::json;

// In the order in which those that are new get their ids.
constexpr std::array<std::string_view, 7> kUsualNames = {"bos_token", "eos_token", "unk_token", "sep_token",
                                                         "pad_token", "cls_token", "mask_token"};

struct NamedToken {
  std::string key;
  json token;
  bool may_be_new;
};

std::vector<NamedToken> named_tokens(const json& config) {
  std::vector<NamedToken> named;
  const auto add = [&](std::string_view key, const json& value, bool may_be_new) {
    json token = value.is_string() ? json{{"content", value}} : value;
    const json& content = member(token, "content");
    if (!content.is_string() || content.get_ref<const std::string&>().empty()) return;
    token["special"] = true;
    named.push_back({std::string(key), std::move(token), may_be_new});
  };
  // A model has not learnt to end with a new token.
  for (const std::string_view key : kUsualNames) add(key, member(config, key.data()), key != "eos_token");
  // The order of an object's keys, which would decide the ids, is not kept.
  for (const auto& item : config.items()) {
    if (item.key().ends_with("_token") && std::ranges::count(kUsualNames, item.key()) == 0)
      add(item.key(), item.value(), /*may_be_new=*/false);
  }
  const char* extra =
      member(config, "extra_special_tokens").empty() ? "additional_special_tokens" : "extra_special_tokens";
  for (const json& token : member(config, extra)) add(extra, token, member(config, extra).is_array());
  return named;
}

// The tokenizers library goes by the order of added tokens, and not by their stated ids.
class AddedList {
 public:
  explicit AddedList(const Vocabulary& vocabulary) : vocabulary_(vocabulary), next_(std::ssize(vocabulary)) {}

  json* find(const std::string& content) {
    const auto found = places_.find(content);
    return found == places_.end() ? nullptr : &tokens_[found->second];
  }

  void add(json token, std::string_view source) {
    const std::string content = token.at("content");
    if (!places_.emplace(content, tokens_.size()).second) return;
    const json id = vocabulary_.contains(content) ? json(vocabulary_.find(content)) : json(next_++);
    if (token.value("id", id) != id) {
      throw InputError(fmt::format(
          "{} gives the added token {} the id {}, where transformers gives it {}; number the added "
          "tokens in a row after the vocabulary",
          source, excerpt(content), excerpt(token["id"]), excerpt(id)));
    }
    token["id"] = id;
    token.erase("__type");
    tokens_.push_back(std::move(token));
  }

  const json& tokens() const { return tokens_; }

 private:
  const Vocabulary& vocabulary_;
  Index next_;
  json tokens_ = json::array();
  std::map<std::string, std::size_t> places_;
};

}  // namespace

void gather_added_tokens(json& file, const Vocabulary& vocabulary, const json& config, const json& older) {
  if (vocabulary.size() == 0) return;  // define() says what it is
  AddedList list(vocabulary);
  for (const json& token : member(file, "added_tokens")) list.add(token, "tokenizer.json");

  const std::vector<NamedToken> named = named_tokens(config);
  const auto is_named = [&](const std::string& content) {
    return std::ranges::any_of(named, [&](const NamedToken& one) { return one.token["content"] == content; });
  };
  std::multimap<json, json> by_id;
  for (const auto& item : member(config, "added_tokens_decoder").items())
    by_id.emplace(parse_json(item.key()), item.value());
  for (const auto& item : older.items()) {
    if (list.find(item.key()) == nullptr)
      by_id.emplace(item.value(), json{{"content", item.key()}, {"special", is_named(item.key())}});
  }
  for (auto& [id, token] : by_id) {
    if (json* const known = list.find(token.at("content"))) {
      known->update(token);
    } else {
      token["id"] = id;
      list.add(token, older.empty() ? "tokenizer_config.json" : "added_tokens.json");
    }
  }

  for (const auto& [key, token, may_be_new] : named) {
    const std::string content = token["content"];
    if (!may_be_new && list.find(content) == nullptr && !vocabulary.contains(content)) {
      throw InputError(
          fmt::format("{} in tokenizer_config.json names {}, which is no token; name another, or list it in "
                      "added_tokens_decoder",
                      excerpt(key), excerpt(content)));
    }
    list.add(token, "tokenizer_config.json");
  }
  file["added_tokens"] = list.tokens();
}

}  // namespace lockstep::text
