#pragma once

#include <optional>
#include <string>
#include <vector>

#include "records/columns.hpp"
#include "records/source.hpp"

namespace lockstep::prepare {

struct Settings {
  std::vector<std::string> inputs;  // files, pipes and directories
  std::string prefix;
  std::string tokenizer = "bytes";
  std::string chat_template;                    // a file, in place of the tokenizer's
  std::optional<records::Container> container;  // if absent, each file tells
  bool are_chats = false;                       // if not, the first record tells
  std::string encoding;
  records::Columns columns;
  bool skip_bad = false;
  bool end_of_document = true;
  bool keep_empty = false;
  bool overwrite = false;  // files under the prefix that are not of a dataset that we wrote
  int threads = 1;
};

}  // namespace lockstep::prepare
