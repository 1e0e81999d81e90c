#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "core/interruption.hpp"
#include "data/tokens/dataset_writer.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::data {

// A dataset that several ranks write at once: each a part, in the order of the ranks. No part's place is
// known until those before it are whole, so they are written to PREFIX.parts.partial/ first, and then all
// ranks copy them into the files that one DatasetWriter would have made. Everything but part() is collective.
class ParallelWriter {
 public:
  // Keeps references.
  ParallelWriter(std::string prefix, const text::Tokenizer& tokenizer, const comm::Communicator& ranks);
  ParallelWriter(const ParallelWriter&) = delete;
  ParallelWriter& operator=(const ParallelWriter&) = delete;
  ~ParallelWriter();

  // Whether every rank can write where rank 0 does, as more than one part needs.
  bool is_directory_shared();
  // Rank 0 must have a part.
  void begin(bool has_part, bool has_mask, bool has_pairs = false);
  DatasetWriter& part();
  // `left_out` is the manifest's, and only rank 0's counts.
  void commit(Index left_out);

 private:
  struct Size {
    Index tokens = 0;
    Index entries = 0;
    Index documents = 0;
  };

  std::string part_prefix(int rank) const { return directory_ / std::to_string(rank); }
  Content copy_share(const std::vector<Size>& parts, Range tokens) const;
  void take_share(int rank, const Content& share);
  void take_index(int rank, const Size& part);

  std::string prefix_;
  const text::Tokenizer& tokenizer_;
  const comm::Communicator& ranks_;
  std::filesystem::path directory_;
  std::optional<RemoveIfInterrupted> unfinished_;
  std::optional<DatasetWriter> whole_;  // on rank 0
  std::optional<DatasetWriter> part_;   // unless there is only one
  bool has_parts_ = false;
  bool has_mask_ = false;
};

}  // namespace lockstep::data
