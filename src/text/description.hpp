#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "text/vocabulary.hpp"

namespace lockstep::text {

// All that there is to know about a tokenizer. As JSON, it is an object with
//   type         "bytes", "pair" (vocab.json and merges.txt) or "hugging_face"
//   tokenizer    a tokenizer.json of version 1.0; absent for bytes
//   config       tokenizer_config.json, with the chat template; may be absent
//   stop_tokens  from generation_config.json; may be absent
// In memory the tokenizer's model.vocab and model.merges are empty, and `vocabulary` has their items: as
// JSON values they would take seconds to make and to free.
struct Description {
  nlohmann::json settings;
  Vocabulary vocabulary;
};

// These throw InputError.
Description parse_description(const std::string& text);
// Puts the file's content, which is valid UTF-8, at settings["tokenizer"].
Description parse_tokenizer_file(const std::string& text);

std::string json_of(const Description& description);
// `file` with the items of `vocabulary` put back.
std::string tokenizer_file_of(nlohmann::json file, const Vocabulary& vocabulary);

}  // namespace lockstep::text
