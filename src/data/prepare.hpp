#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "core/index.hpp"

namespace lockstep::data {

enum class Format { text, json_lines, chat };

struct Progress {
  Index bytes = 0;  // read from the files
  std::optional<Index> total_bytes;
  Index tokens = 0;
};

struct Preparation {
  std::vector<std::string> inputs;
  std::string prefix;
  std::string tokenizer = "bytes";
  // If absent, each file's extension decides. Unless it is `chat`, the first record tells if all are chats.
  std::optional<Format> format;
  std::string json_key = "text";
  bool end_of_document = true;
  bool keep_empty = false;
  bool overwrite = false;  // files under the prefix that are not of a dataset that we wrote
  int threads = 1;
  std::function<void(const Progress&)> show_progress;  // called on rank 0, often
};

struct Prepared {
  // Of chats; the last three are lengths in tokens.
  struct Examples {
    Index response_tokens = 0;
    Index median = 0;
    Index percentile_99 = 0;
    Index longest = 0;
  };

  Index tokens = 0;
  Index documents = 0;
  Index skipped = 0;  // empty documents
  std::optional<Examples> examples;
  std::vector<std::string> warnings;
};

// Collective. Writes the inputs' documents, in order, to PREFIX.bin, PREFIX.idx and PREFIX.json, and for
// chats to PREFIX.mask. Only rank 0 needs the files, and only its result is filled in. If it throws, an
// earlier dataset of that name is as it was.
Prepared prepare(const Preparation& preparation, const comm::Communicator& ranks);

}  // namespace lockstep::data
