#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/index.hpp"
#include "core/random.hpp"
#include "data/mapped_file.hpp"
#include "data/tokens/checksums.hpp"
#include "data/tokens/index_file.hpp"
#include "data/tokens/manifest.hpp"

namespace lockstep::data {

// A checksum is the sum of its tokens' terms, so its parts can be taken in any order.
constexpr std::uint64_t checksum_term(Index position, Index id) { return RandomKey(position).at(id).bits(); }

inline constexpr std::array<std::string_view, 5> kDatasetExtensions = {".bin", ".idx", ".json", ".mask",
                                                                       ".sums"};

// `path` without the extension of one of a dataset's files, if it has one and is not itself a prefix.
std::string prefix_of(const std::string& path);

// PREFIX.bin and PREFIX.idx as a single sequence of ids, with PREFIX.json, .mask and .sums where they exist.
// Opening it takes constant time and writes nothing. Errors are InputError.
class Dataset {
 public:
  explicit Dataset(const std::string& prefix);

  const IndexFile& index() const { return index_; }
  const MappedFile& bin() const { return bin_; }
  const std::optional<Manifest>& manifest() const { return manifest_; }
  Index tokens() const { return index_.tokens(); }

  // What PREFIX.sums says. Whatever is read from such a dataset is checked against that file.
  std::optional<Content> recorded_content() const;
  // Changes whenever one of the files is written or replaced.
  std::string stamp() const;

  // Fills `ids` from token `first` on. An id outside [0, vocabulary) is an error.
  void read(Index first, std::span<std::int32_t> ids, Index vocabulary) const;

  // Of the ids' values, whatever type they are stored in.
  std::uint64_t checksum(Range positions) const;
  // Throws unless `sum`, that of all ids, is the one that PREFIX.json records, if there is such a file.
  void verify_checksum(std::uint64_t sum) const;

  // Instruction data has a loss mask: a byte for each token, which is 1 if it is to be predicted.
  bool has_mask() const { return mask_.has_value(); }
  const std::optional<MappedFile>& mask() const { return mask_; }
  // Preference data has one too, and each of its examples is two entries: the chosen and the rejected.
  bool has_pairs() const { return manifest_ && manifest_->pairs; }
  Index entries_per_example() const { return has_pairs() ? 2 : 1; }
  // A byte other than 0 or 1 is an error.
  bool is_predicted(Index position) const;
  // 0 without a mask.
  std::uint64_t mask_checksum(Range positions) const;

  // For the user, if the index leaves out some of the tokens.
  std::optional<std::string> defect() const;

 private:
  void open_mask(const std::string& path);
  void open_checksums(const std::string& path);
  [[noreturn]] void refuse_id(Index position, Index id, Index vocabulary) const;

  IndexFile index_;
  MappedFile bin_;
  std::optional<Manifest> manifest_;
  std::optional<MappedFile> mask_;
  std::optional<ChecksumsFile> checksums_;
};

// Verifies the whole index and every id, and returns lines for a person, with no newline after the last.
// `prefix` may also be the name of one of the files. Throws InputError if the dataset is damaged.
std::string describe_dataset(const std::string& prefix);

}  // namespace lockstep::data
