#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/pieces.hpp"

namespace lockstep::text {

inline constexpr std::int32_t kNoToken = -1;

struct Merge {
  std::int32_t left;
  std::int32_t right;
  std::int32_t joined;
};

struct AddedToken {
  std::string content;
  std::int32_t id;
  bool special;
  bool normalized;  // looked for after the normaliser, and after the others
};

// A byte-level BPE tokenizer, checked. `bytes` is the one that has no merges.
struct Definition {
  std::string name;
  std::string json;  // the description that it was made from

  std::vector<std::string> tokens;         // the bytes of each id, added ones too
  std::array<std::int32_t, 256> byte_ids;  // kNoToken for a byte that the vocabulary lacks
  std::optional<std::int32_t> unknown;     // stands for such a byte; without it, the byte is dropped
  std::vector<Merge> merges;               // the earlier binds first
  std::vector<std::int32_t> whole_pieces;  // ignore_merges: a piece that is one of these is not merged
  std::vector<AddedToken> added;
  Splitting splitting = Splitting::none;
  bool nfc = false;
  // Megatron's ways: an added token's text in a document is ordinary text, and a merge joins all its
  // occurrences before the pairs that it makes are looked at.
  bool as_megatron = false;

  std::optional<std::int32_t> begin_of_text;
  std::int32_t end_of_document = kNoToken;
  std::vector<std::int32_t> stop_tokens;
  std::string chat_template;
  std::string tool_use_template;                   // takes its place in a chat that has tools
  std::map<std::string, std::string> token_names;  // bos_token, eos_token and the like, for the template
};

// A description is an object with
//   type         "bytes", "pair" (vocab.json and merges.txt) or "hugging_face"
//   tokenizer    tokenizer.json, or what it would be; absent for bytes
//   config       tokenizer_config.json, with the chat template; may be absent
//   stop_tokens  from generation_config.json; may be absent
// Throws InputError for all that would not give the ids of the original, naming it.
Definition define(const nlohmann::json& description);

// The tokenizer.json of GPT-2's kind for a vocabulary and merges.
nlohmann::json gpt2_tokenizer_file(nlohmann::json vocabulary, nlohmann::json merges);
// The tokenizer.json that `bytes` stands for.
nlohmann::json byte_tokenizer_file();

// Vocabularies spell each byte as a printable character.
std::string spelling_of(unsigned char byte);
std::optional<std::string> bytes_of(std::string_view spelling);

}  // namespace lockstep::text
