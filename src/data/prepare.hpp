#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/index.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::data {

enum class Format { text, json_lines };

struct Preparation {
  std::vector<std::string> inputs;
  std::string prefix;
  std::optional<Format> format;  // if absent, each file's extension decides
  std::string json_key = "text";
};

struct Prepared {
  Index tokens = 0;
  Index documents = 0;
  Index skipped = 0;  // empty documents
  std::vector<std::string> warnings;
};

// Writes the inputs' documents, in order, to PREFIX.bin, PREFIX.idx and PREFIX.json. If it throws, an earlier
// dataset of that name is as it was.
Prepared prepare(const Preparation& preparation, const text::Tokenizer& tokenizer);

}  // namespace lockstep::data
