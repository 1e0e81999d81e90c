#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "core/index.hpp"
#include "prepare/findings.hpp"
#include "prepare/settings.hpp"
#include "records/record.hpp"

namespace lockstep::prepare {

struct Progress {
  Index bytes = 0;  // read from the files
  std::optional<Index> total_bytes;
  Index tokens = 0;
};
using ShowProgress = std::function<void(const Progress&)>;

struct Prepared {
  records::Kind kind = records::Kind::documents;
  Findings findings;
  Index readers = 1;                  // the ranks that read files
  std::vector<std::string> left_out;  // files of the directories that are not data
  bool got_a_template = false;        // the tokenizer, which had none
};

// Collective. Writes the inputs' documents, chats or pairs, in order, as a dataset. Only rank 0 must see the
// files, and only its result is whole; it calls `show_progress` often. If it throws, an earlier dataset of
// that name is as it was.
Prepared prepare(const Settings& settings, const comm::Communicator& ranks,
                 const ShowProgress& show_progress = {});

}  // namespace lockstep::prepare
