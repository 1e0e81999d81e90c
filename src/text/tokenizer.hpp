#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"

namespace lockstep::text {

struct Message {
  std::string role;  // system, user, assistant
  std::string content;
};

struct Chat {
  std::vector<std::int32_t> ids;
  // For each id, 1 if it is part of an assistant's reply or is the token that ends one.
  std::vector<std::uint8_t> is_response;
};

struct NamedFile {
  std::string name;
  std::string content;
};

// Between UTF-8 text and ids. Any number of threads may use one at once. Errors are InputError.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  // Every id is below this.
  virtual Index vocabulary() const = 0;
  virtual std::int32_t end_of_document() const = 0;
  // What goes before every text, as Llama 3's <|begin_of_text|> does.
  virtual std::optional<std::int32_t> begin_of_text() const = 0;
  // The ids that end generation: the end of a document, the end of a chat's turn, and those of the model's
  // generation_config.json.
  virtual std::vector<std::int32_t> stop_tokens() const = 0;

  // Appends the ids of a document's `text`, and returns how many bytes they stand for. If `more` text
  // follows, it leaves the tail whose ids depend on that, for the caller to pass again.
  virtual std::size_t encode(std::string_view text, bool more, std::vector<std::int32_t>& ids) const = 0;
  // As transformers' tokenizer(text) does: begin_of_text() comes first, and an added token's text is its id.
  virtual std::vector<std::int32_t> encode_prompt(std::string_view text) const = 0;

  virtual bool has_chat_template() const = 0;
  // As transformers' apply_chat_template does. With `open_reply`, the ids end where the assistant's next
  // reply begins. Throws if there is no template, or one of an unknown kind.
  virtual Chat encode_chat(std::span<const Message> messages, bool open_reply) const = 0;

  // The bytes of an id, which may be part of a character. None for an id that has no token, as a model's
  // padding rows have not.
  virtual std::string_view decode(std::int32_t id) const = 0;
  // Such as the end of a document: what transformers' skip_special_tokens leaves out.
  virtual bool is_special(std::int32_t id) const = 0;

  // One line for people, where json() may take megabytes.
  virtual std::string describe() const = 0;
  // A JSON object that holds all there is to know about it. Datasets and checkpoints carry it.
  virtual std::string json() const = 0;
  // What a model directory needs for AutoTokenizer to give the same ids. generation_config.json is not among
  // them.
  virtual std::vector<NamedFile> hugging_face_files() const = 0;
};

// `name` is the value of --tokenizer or data.tokenizer: `bytes`, a directory, a tokenizer.json, or what
// name_of_pair() returns.
std::unique_ptr<Tokenizer> open_tokenizer(const std::string& name);

// Names GPT-2's two files, whatever they are called.
inline std::string name_of_pair(const std::string& vocabulary, const std::string& merges) {
  return vocabulary + "," + merges;
}

// Whether a model's directory comes with the files of a tokenizer.
bool holds_tokenizer(const std::string& directory);

// From what Tokenizer::json() returned.
std::unique_ptr<Tokenizer> tokenizer_from_json(const std::string& json);

// Nothing if ids that `data` made mean the same to `model`, whichever files the two came from. Otherwise the
// first difference, as in `id 5 is "a" in the data and "b" in the model`.
std::optional<std::string> find_mismatch(const Tokenizer& data, const Tokenizer& model);

}  // namespace lockstep::text
