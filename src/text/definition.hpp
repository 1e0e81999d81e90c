#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "text/decoding.hpp"
#include "text/description.hpp"
#include "text/normalizer.hpp"
#include "text/pre_tokenizer.hpp"

namespace lockstep::text {

struct AddedToken {
  std::string content;
  std::int32_t id;
  bool special;
  bool normalized;   // looked for after the normaliser, and after the others
  bool lstrip;       // takes the white space before it along
  bool rstrip;       // and that after it
  bool single_word;  // is not found beside a letter or a digit
};

// A BPE tokenizer, checked. `bytes` is the one that has no merges.
struct Definition {
  Description description;  // what it was made from
  std::string name;

  std::vector<std::string> spellings;  // of each id, added ones too, as the decoder takes them
  std::vector<std::string> tokens;     // the bytes of each id amid a text
  std::vector<Merge> merges;           // the earlier binds first
  std::vector<AddedToken> added;

  bool byte_level = false;     // the vocabulary spells bytes, and not characters
  bool byte_fallback = false;  // a character that it lacks becomes `fallback_ids`
  std::array<std::int32_t, 256> fallback_ids;
  std::int32_t unknown = kNoToken;  // stands for any other; without it, that is dropped
  bool fuse_unknown = false;        // one stands for a run of them
  bool ignore_merges = false;       // a piece that is a token is not merged
  // Megatron's ways: an added token's text in a document is ordinary text, and a merge joins all its
  // occurrences before the pairs that it makes are looked at.
  bool as_megatron = false;

  std::vector<Normalization> normalizer;
  std::vector<PreTokenization> pre_tokenizer;
  std::vector<Decoding> decoder;

  std::optional<std::int32_t> begin_of_text;
  std::optional<std::int32_t> end_of_text;  // the end of a document, if the post-processor adds it
  std::int32_t end_of_document = kNoToken;
  std::vector<std::int32_t> stop_tokens;
  std::string chat_template;
  std::string tool_use_template;                   // takes its place in a chat that has tools
  std::map<std::string, std::string> token_names;  // bos_token, eos_token and the like, for the template
};

// Throws InputError for all that would not give the ids of the original, naming it.
Definition define(Description description);

// A tokenizer.json of GPT-2's kind, for a Description.
nlohmann::json gpt2_tokenizer_file();

}  // namespace lockstep::text
