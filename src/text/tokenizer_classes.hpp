#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "text/description.hpp"
#include "text/sentencepiece.hpp"

// transformers loads a tokenizer through a class, and some classes put their own steps in place of the
// file's. What they do is written into the description, so that datasets and exports need no class.
namespace lockstep::text {

// The one that AutoTokenizer takes for tokenizer_config.json and config.json, without "Fast" at its end.
// Empty for the class that follows tokenizer.json.
std::string class_of_tokenizer(const nlohmann::json& config, const nlohmann::json& model);

// Changes the description's tokenizer and its config.
void follow_class(const std::string& name, Description& description);

// Makes a description's tokenizer from a tokenizer.model, as the class would before follow_class(), and
// completes its config. Throws InputError for what is not supported, naming it.
void convert_sentencepiece(const SentencePieces& model, const std::string& name, Description& description);

// Only without a tokenizer.json do add_bos_token and add_eos_token count. The added tokens must be complete.
void add_template_from_config(Description& description);

}  // namespace lockstep::text
