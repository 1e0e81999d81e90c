#include "text/tokenizer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "text/chat.hpp"
#include "text/definition.hpp"
#include "text/encoder.hpp"
#include "text/json.hpp"

namespace lockstep::text {

struct Tokenizer::Parts {
  explicit Parts(Definition given)
      : definition(std::move(given)), encoder(definition), chat(definition, encoder) {}

  Definition definition;
  Encoder encoder;
  ChatFormat chat;
  mutable std::once_flag json_once;
  mutable std::string json;  // megabytes, which most callers want more than once
};

Tokenizer::Tokenizer(Definition definition) : parts_(std::make_unique<Parts>(std::move(definition))) {}

Tokenizer::~Tokenizer() = default;

Index Tokenizer::vocabulary() const { return std::ssize(parts_->definition.tokens); }

std::int32_t Tokenizer::end_of_document() const { return parts_->definition.end_of_document; }

std::optional<std::int32_t> Tokenizer::begin_of_text() const { return parts_->definition.begin_of_text; }

std::vector<std::int32_t> Tokenizer::stop_tokens() const {
  std::vector<std::int32_t> ids = {end_of_document()};
  const auto add = [&](std::int32_t id) {
    if (id != kNoToken && std::ranges::find(ids, id) == ids.end()) ids.push_back(id);
  };
  std::ranges::for_each(parts_->definition.stop_tokens, add);
  std::ranges::for_each(parts_->chat.stop_tokens(), add);
  return ids;
}

void Tokenizer::encode(std::string_view text, std::vector<std::int32_t>& ids, bool continues) const {
  parts_->encoder.encode(text, /*find_added=*/!parts_->definition.as_megatron, ids, continues);
}

std::size_t Tokenizer::last_cut(std::string_view text, std::size_t searched) const {
  return parts_->encoder.last_cut(text, searched);
}

std::int32_t Tokenizer::empty_text() const {
  const auto& names = parts_->definition.token_names;
  std::vector<std::int32_t> ids;
  if (names.contains("bos_token")) parts_->encoder.encode(names.at("bos_token"), /*find_added=*/true, ids);
  return ids.size() == 1 ? ids.front() : begin_of_text().value_or(end_of_document());
}

std::vector<std::int32_t> Tokenizer::encode_prompt(std::string_view text) const {
  std::vector<std::int32_t> ids;
  if (const auto begin = begin_of_text()) ids.push_back(*begin);
  parts_->encoder.encode(text, /*find_added=*/true, ids);
  if (const auto end = parts_->definition.end_of_text) ids.push_back(*end);
  return ids;
}

const std::string& Tokenizer::chat_template() const { return parts_->definition.chat_template; }

Chat Tokenizer::encode_chat(const Conversation& conversation, bool open_reply) const {
  return parts_->chat.encode(conversation, open_reply);
}

std::unique_ptr<Tokenizer> Tokenizer::with_chat_template(std::string source) const {
  Description description = parts_->definition.description;
  description.settings["config"]["chat_template"] = std::move(source);
  return std::make_unique<Tokenizer>(define(std::move(description)));
}

std::unique_ptr<Tokenizer> Tokenizer::with_usual_chat_template() const {
  return with_chat_template(usual_chat_template(parts_->definition));
}

std::string_view Tokenizer::decode(std::int32_t id) const {
  return id >= 0 && id < vocabulary() ? parts_->definition.tokens[id] : std::string_view();
}

std::string Tokenizer::decode_first(std::int32_t id) const {
  if (decode(id).empty()) return {};
  std::vector<std::string> alone = {parts_->definition.spellings[id]};
  return decoded(parts_->definition.decoder, alone, Extent::start);
}

std::string Tokenizer::decode_text(std::span<const std::int32_t> ids) const {
  const std::vector<std::string>& known = parts_->definition.spellings;
  std::vector<std::string> spellings;
  for (const std::int32_t id : ids) {
    if (id >= 0 && id < vocabulary() && !known[id].empty()) spellings.push_back(known[id]);
  }
  return decoded(parts_->definition.decoder, spellings, Extent::whole);
}

bool Tokenizer::is_special(std::int32_t id) const {
  return std::ranges::any_of(parts_->definition.added,
                             [&](const AddedToken& token) { return token.id == id && token.special; });
}

const Definition& Tokenizer::definition() const { return parts_->definition; }

std::string Tokenizer::describe() const {
  return parts_->definition.name + (has_chat_template() ? ", and a chat template" : "");
}

std::string Tokenizer::json() const {
  std::call_once(parts_->json_once, [&] { parts_->json = json_of(parts_->definition.description); });
  return parts_->json;
}

std::vector<NamedFile> Tokenizer::hugging_face_files(std::optional<Index> context) const {
  const Definition& definition = parts_->definition;
  nlohmann::json settings = definition.description.settings;
  nlohmann::json file =
      settings["type"] == "bytes" ? gpt2_tokenizer_file() : std::move(settings["tokenizer"]);
  file["added_tokens"] = nlohmann::json::array();
  std::vector<AddedToken> added = definition.added;
  std::ranges::sort(added, {}, &AddedToken::id);
  for (const auto& [content, id, special, normalized, lstrip, rstrip, single_word] : added) {
    file["added_tokens"].push_back({{"id", id},
                                    {"content", content},
                                    {"special", special},
                                    {"normalized", normalized},
                                    {"single_word", single_word},
                                    {"lstrip", lstrip},
                                    {"rstrip", rstrip}});
  }

  nlohmann::json& config = settings["config"];
  // A model's own class may put its own pre-tokenizer in place of the file's.
  config["tokenizer_class"] = "PreTrainedTokenizerFast";
  config["clean_up_tokenization_spaces"] = false;
  config["model_input_names"] = {"input_ids", "attention_mask"};
  if (context) config["model_max_length"] = *context;
  config.erase("auto_map");
  // The file has these now, and some versions of transformers would apply them over it.
  for (const char* key : {"add_prefix_space", "add_bos_token", "add_eos_token", "legacy"}) config.erase(key);
  for (const auto& [key, content] : definition.token_names) config[key] = content;

  std::vector<NamedFile> files = {
      {"tokenizer.json", tokenizer_file_of(std::move(file), definition.description.vocabulary) + "\n"},
      {"tokenizer_config.json", config.dump(2) + "\n"}};
  // That file would hide the named templates in the configuration.
  if (has_chat_template() && definition.tool_use_template.empty())
    files.push_back({"chat_template.jinja", definition.chat_template});
  return files;
}

std::optional<std::string> find_mismatch(const Tokenizer& data, const Tokenizer& model) {
  for (std::int32_t id = 0; id < data.vocabulary(); ++id) {
    const std::string_view ours = data.decode(id);
    const std::string_view theirs = model.decode(id);
    if (ours.empty() || ours == theirs) continue;
    return fmt::format("id {} is {} in the data and {} in the model", id, excerpt(ours),
                       theirs.empty() ? "no token" : excerpt(theirs));
  }
  return std::nullopt;
}

}  // namespace lockstep::text
