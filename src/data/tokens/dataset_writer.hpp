#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/index.hpp"
#include "data/tokens/checksums.hpp"
#include "data/tokens/draft.hpp"
#include "data/tokens/index_file.hpp"
#include "data/tokens/manifest.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::data {

// Writes a dataset of any size in constant memory. Its files get their names only in commit(); without it,
// nothing is left behind and an earlier dataset stays as it was.
class DatasetWriter {
 public:
  static constexpr Index kLongestEntry = std::numeric_limits<std::int32_t>::max();

  // Throws InputError if the files cannot be created, or if another process is writing them.
  DatasetWriter(const std::string& prefix, const text::Tokenizer& tokenizer,
                Index longest_entry = kLongestEntry);

  // Adds to the current entry, and starts another when it is full.
  void append(std::span<const std::int32_t> ids);
  // Does nothing to an empty entry.
  void end_entry();
  // Adds the end-of-document id, if asked. Does nothing to an empty document, and returns false.
  bool end_document(bool with_id = true);
  // One without entries, between two others.
  void add_empty_document() { add_boundary(); }
  // To PREFIX.mask, which must get a byte for each token if it gets any.
  void append_mask(std::span<const std::uint8_t> mask);

  Index tokens() const { return manifest_.tokens; }
  Index documents() const { return documents_; }

  void commit();

 private:
  friend class ParallelWriter;

  // Megatron's rule, so that the same ids give the same files.
  static TokenType type_for(Index vocabulary) {
    return vocabulary < 65500 ? TokenType::uint16 : TokenType::int32;
  }

  // Lets other hosts read the drafts of the ids, the mask, the lengths and the boundaries.
  void sync();
  void append_to_entry(std::span<const std::int32_t> ids);
  void add_boundary();
  void complete_index();
  void complete_checksums();

  std::string prefix_;
  std::int32_t end_of_document_;
  Index longest_entry_;
  Manifest manifest_;
  TokenType type_;
  Draft bin_;
  Draft index_;       // the header and the lengths, until complete_index()
  Draft boundaries_;  // set aside, because they come last in the index
  std::optional<Draft> mask_;
  Draft checksums_;                      // the header and those of the .bin, until complete_checksums()
  std::optional<Draft> mask_checksums_;  // set aside, likewise
  BlockChecksums bin_blocks_, mask_blocks_;
  Index mask_bytes_ = 0;
  std::uint64_t mask_checksum_ = 0;
  std::vector<std::byte> narrowed_;

  Index entries_ = 0;
  Index documents_ = 0;
  Index entry_start_ = 0;  // in tokens
  Index document_start_ = 0;
};

}  // namespace lockstep::data
