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

struct Chat {
  std::vector<std::int32_t> ids;
  // For each id, 1 if it is part of an assistant's reply or is the token that ends one.
  std::vector<std::uint8_t> is_response;
  // Fixed sentences on what the template did to the example.
  std::vector<std::string> notes;
};

struct NamedFile {
  std::string name;
  std::string content;
};

struct Conversation;
struct Definition;

// Between UTF-8 text and ids. Any number of threads may use one at once. Errors are InputError.
class Tokenizer {
 public:
  // Of a run of letters, or of other text that merges may join, in bytes. It takes 50 times that in memory.
  static constexpr Index kLongestWord = 16 << 20;

  explicit Tokenizer(Definition definition);
  ~Tokenizer();

  // Every id is below this.
  Index vocabulary() const;
  std::int32_t end_of_document() const;
  // What goes before every text, as Llama 3's <|begin_of_text|> does.
  std::optional<std::int32_t> begin_of_text() const;
  // What stands for an empty text: its bos_token, even one that it does not add, or else a document's end.
  std::int32_t empty_text() const;
  // The ids that end generation: the end of a document, the end of a chat's turn, and those of the model's
  // generation_config.json.
  std::vector<std::int32_t> stop_tokens() const;

  // Appends the ids of a document's text, without a begin or an end. A text that `continues` one at its
  // last_cut() gets no prefix.
  void encode(std::string_view text, std::vector<std::int32_t>& ids, bool continues = false) const;
  // The last place at which `text` can be cut so that its parts have the ids of the whole, whatever follows;
  // 0 if there is none. Its first `searched` bytes are not searched again.
  std::size_t last_cut(std::string_view text, std::size_t searched = 0) const;
  // As transformers' tokenizer(text) does: begin_of_text() comes first, and an added token's text is its id.
  // end_of_document() comes last if the tokenizer adds it to every text.
  std::vector<std::int32_t> encode_prompt(std::string_view text) const;

  const std::string& chat_template() const;
  bool has_chat_template() const { return !chat_template().empty(); }
  // As transformers' apply_chat_template does. With `open_reply`, the ids end where the assistant's next
  // reply begins, and no response is marked. Throws if there is no template, or it leaves something out.
  Chat encode_chat(const Conversation& conversation, bool open_reply) const;
  // The same tokenizer with another template.
  std::unique_ptr<Tokenizer> with_chat_template(std::string source) const;
  // For a base model that is to learn to chat.
  std::unique_ptr<Tokenizer> with_usual_chat_template() const;

  // The bytes of an id amid a text, which may be part of a character. None for an id that has no token, as a
  // model's padding rows have not.
  std::string_view decode(std::int32_t id) const;
  // The same at the start of a text, where some tokenizers take off the space that they have put there.
  std::string decode_first(std::int32_t id) const;
  // As tokenizers' decode does with skip_special_tokens=False.
  std::string decode_text(std::span<const std::int32_t> ids) const;
  // Such as the end of a document: what transformers' skip_special_tokens leaves out.
  bool is_special(std::int32_t id) const;

  // Its tokens and steps, for describing it to another program.
  const Definition& definition() const;
  // One line for people, where json() may take megabytes.
  std::string describe() const;
  // A JSON object that holds all there is to know about it. Datasets and checkpoints carry it.
  std::string json() const;
  // What a model directory needs for AutoTokenizer to give the same ids. generation_config.json is not among
  // them. `context` is the model's, to which it is to truncate.
  std::vector<NamedFile> hugging_face_files(std::optional<Index> context = {}) const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

// `name` is the value of --tokenizer or data.tokenizer: `bytes`, a directory, a tokenizer.json, a
// tokenizer.model, or what name_of_pair() returns.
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
