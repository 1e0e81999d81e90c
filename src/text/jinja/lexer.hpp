#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep::text::jinja {

struct Token {
  enum class Kind { text, begin_output, begin_statement, end_tag, name, string, whole, real, symbol, end };

  Kind kind;
  std::string value;  // of a string, without its quotes and escapes
  int line;
};

// With trim_blocks and lstrip_blocks. The last token is the end. An InputError names the line.
std::vector<Token> tokens_of(std::string_view source);

}  // namespace lockstep::text::jinja
