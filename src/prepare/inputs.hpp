#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "core/index.hpp"

namespace lockstep::prepare {

// The files to read, as rank 0 sees them.
class Inputs {
 public:
  // Collective. Throws InputError before any work, so that a slip in the last of many names does not cost
  // hours.
  Inputs(const std::vector<std::string>& names, const comm::Communicator& ranks);

  const std::vector<std::string>& paths() const { return paths_; }
  // A pipe's is 0, and then the total is not known.
  std::vector<Index> sizes() const;
  std::optional<Index> total_bytes() const;
  // On rank 0.
  const std::vector<std::string>& left_out() const { return left_out_; }

  // Collective. Whether this rank, and every other, sees its `files` as rank 0 does. No pipe is shared.
  bool are_shared(Range files, const comm::Communicator& ranks) const;

 private:
  struct Stamp {
    Index size = -1;  // unless it is a regular file
    Index modified = 0;

    bool operator==(const Stamp&) const = default;
  };
  static Stamp stamp_of(const std::string& path);

  std::vector<std::string> paths_;
  std::vector<Stamp> stamps_;
  std::vector<std::string> left_out_;
};

}  // namespace lockstep::prepare
