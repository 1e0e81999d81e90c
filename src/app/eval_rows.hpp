#pragma once

#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "data/tokens/draft.hpp"

namespace lockstep::app {

// The file of --per-document or --per-question, or none for an empty path. The root writes it, and it appears
// whole or not at all. All calls are collective.
class RowFile {
 public:
  // Throws InputError if `path` cannot be written, is one of the `inputs`, or holds anything without
  // `overwrite`.
  RowFile(const comm::Communicator& ranks, std::string path, bool overwrite,
          const std::vector<std::string>& inputs);

  void write(const std::function<void(std::ostream&)>& rows);
  void publish();

 private:
  void check_replaceable() const;

  const comm::Communicator& ranks_;
  std::string path_;
  bool overwrite_;
  std::optional<data::Draft> draft_;  // on the root
};

}  // namespace lockstep::app
