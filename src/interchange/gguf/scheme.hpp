#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "interchange/gguf/architecture.hpp"
#include "text/definition.hpp"

// A GGUF file does not describe a tokenizer's steps. It names one of the ways that llama.cpp has built in.
namespace lockstep::interchange::gguf {

inline constexpr std::string_view kSpaceSign = "\u2581";

struct Scheme {
  enum class Prefix { none, first, each };  // a space before the text, or also after each added token

  // The value of tokenizer.ggml.pre for a BPE with a list of merges. Without one it is SentencePiece's, which
  // joins the two neighbours that make the token of the highest score.
  std::string pre;
  std::vector<float> scores;  // by id
  Prefix prefix = Prefix::none;
  bool has_plain_spaces = false;  // in its tokens, where llama.cpp wants kSpaceSign
};

// The one that gives the tokenizer's ids. Throws InputError if there is none.
Scheme find_scheme(const text::Definition& tokenizer, Caveats& caveats);

// In their order, without those that a later copy overrides.
std::vector<text::Merge> effective_merges(const text::Definition& tokenizer);

// `what` follows "with".
[[noreturn]] void refuse_tokenizer(std::string_view what);

}  // namespace lockstep::interchange::gguf
