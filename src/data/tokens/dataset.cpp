#include "data/tokens/dataset.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <limits>

#include "core/error.hpp"
#include "core/quantity.hpp"

namespace lockstep::data {
namespace {

// A file that we may not look at is not missing: opening it will say what is wrong.
bool is_missing(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::status(path, ignored).type() == std::filesystem::file_type::not_found;
}

// What the user most likely meant by a prefix that has no files.
std::string advice_for(const std::string& prefix) {
  for (const std::string& meant : {prefix_of(prefix), prefix + "_text_document"}) {
    if (!is_missing(meant + ".idx")) return fmt::format("give the files' prefix, {}", meant);
  }
  std::error_code ignored;
  if (std::filesystem::is_regular_file(prefix, ignored)) {
    return fmt::format("if {0} is text, run `lockstep prepare {0} --output PREFIX` and give PREFIX", prefix);
  }
  return "check the path, or make a dataset with `lockstep prepare`";
}

const std::string& with_both_files(const std::string& prefix) {
  const bool no_bin = is_missing(prefix + ".bin");
  const bool no_index = is_missing(prefix + ".idx");
  if (no_bin && no_index) {
    throw InputError(fmt::format("{0}.bin and {0}.idx do not exist; {1}", prefix, advice_for(prefix)));
  }
  if (no_bin || no_index) {
    throw InputError(fmt::format("{}.{} does not exist, and a dataset needs both .bin and .idx; {}", prefix,
                                 no_bin ? "bin" : "idx", kRestore));
  }
  return prefix;
}

// Calls visit(position, id) in order.
template <class Visit>
void for_each_id(const MappedFile& bin, TokenType type, Range positions, Visit visit) {
  with_token_type(type, [&]<class Token>(Token) {
    for (Index position = positions.begin; position < positions.end; ++position) {
      visit(position, bin.load<Token>(position * Index{sizeof(Token)}));
    }
  });
}

}  // namespace

std::string prefix_of(const std::string& path) {
  std::filesystem::path prefix = path;
  const std::string extension = prefix.extension();
  const bool names_a_file = std::ranges::count(kDatasetExtensions, extension) > 0;
  if (names_a_file && is_missing(path + ".idx")) prefix.replace_extension();
  return prefix;
}

Dataset::Dataset(const std::string& prefix)
    : index_(with_both_files(prefix) + ".idx"),
      bin_(prefix + ".bin"),
      manifest_(read_manifest(prefix + ".json")) {
  // A longer file is no error: some versions of Megatron-DeepSpeed leave tokens out of the index.
  if (const Index needed = tokens() * bytes_per_token(index_.type()); bin_.size() < needed) {
    throw InputError(
        fmt::format("{} has {} bytes where {} calls for {}: it is truncated, or from another dataset; {}",
                    bin_.path(), bin_.size(), index_.path(), needed, kRestore));
  }
  if (manifest_ && manifest_->tokens != tokens()) {
    throw InputError(
        fmt::format("{}.json describes {} tokens but {} has {}; delete it if it is left from an earlier "
                    "dataset, or else {}",
                    prefix, manifest_->tokens, index_.path(), tokens(), kRestore));
  }
  if (has_pairs() && index_.entries() != 2 * index_.documents()) {
    throw InputError(fmt::format("{}.json describes pairs, but {} has {} entries in {} documents; {}", prefix,
                                 index_.path(), index_.entries(), index_.documents(), kRestore));
  }
  if ((manifest_ && manifest_->loss_mask) || has_pairs() || !is_missing(prefix + ".mask"))
    open_mask(prefix + ".mask");
  open_checksums(prefix + ".sums");
}

// One that is left from other files is of no use, and the dataset is then read whole, as any without it.
void Dataset::open_checksums(const std::string& path) {
  if (!ChecksumsFile::is_at(path)) return;
  const ChecksumsHeader& header = checksums_.emplace(path).header();
  const bool fits = header.content.tokens == tokens() &&
                    header.bin_bytes == tokens() * bytes_per_token(index_.type()) &&
                    header.mask_bytes == (mask_ ? tokens() : 0) &&
                    (!manifest_ || header.content.ids == manifest_->checksum);
  if (!fits) checksums_.reset();
}

std::optional<Content> Dataset::recorded_content() const {
  if (!checksums_) return std::nullopt;
  return checksums_->header().content;
}

std::string Dataset::stamp() const {
  return fmt::format("{} {}{}", bin_.stamp(), index_.file().stamp(), mask_ ? " " + mask_->stamp() : "");
}

void Dataset::open_mask(const std::string& path) {
  if (is_missing(path)) {
    throw InputError(fmt::format("{} does not exist, and this dataset has a loss mask; {}", path, kRestore));
  }
  mask_.emplace(path);
  if (mask_->size() != tokens()) {
    throw InputError(fmt::format("{} has {} bytes where {} calls for {}, one for each token; {}", path,
                                 mask_->size(), index_.path(), tokens(), kRestore));
  }
}

bool Dataset::is_predicted(Index position) const {
  if (checksums_) checksums_->verify_mask(*mask_, {position, position + 1});
  const auto byte = mask_->load<std::uint8_t>(position);
  if (byte > 1) {
    throw InputError(
        fmt::format("{} is damaged: byte {} is {}, not 0 or 1; {}", mask_->path(), position, byte, kRestore));
  }
  return byte == 1;
}

std::uint64_t Dataset::mask_checksum(Range positions) const {
  std::uint64_t sum = 0;
  for (Index position = positions.begin; mask_ && position < positions.end; ++position)
    sum += checksum_term(position, mask_->load<std::uint8_t>(position));
  return sum;
}

std::optional<std::string> Dataset::defect() const {
  const Index unread = bin_.size() / bytes_per_token(index_.type()) - tokens();
  if (unread == 0) return std::nullopt;
  const std::string fact =
      fmt::format("{} leaves out the last {} of {}", index_.path(), counted(unread, "token"), bin_.path());
  if (unread > index_.documents()) return fact + "; they are not read";
  return fact +
         ". That is the --append-eod defect of Megatron-DeepSpeed's preprocess_data.py, which does not count "
         "the end-of-document ids, so that the entries drift by a token for each document. The dataset is "
         "read as Megatron-DeepSpeed reads it; `lockstep prepare` writes a correct one";
}

void Dataset::read(Index first, std::span<std::int32_t> ids, Index vocabulary) const {
  if (const Index width = bytes_per_token(index_.type()); checksums_)
    checksums_->verify_bin(bin_, {first * width, (first + std::ssize(ids)) * width});
  for_each_id(bin_, index_.type(), {first, first + std::ssize(ids)}, [&](Index position, Index id) {
    if (id < 0 || id >= vocabulary) refuse_id(position, id, vocabulary);
    ids[position - first] = static_cast<std::int32_t>(id);
  });
}

std::uint64_t Dataset::checksum(Range positions) const {
  std::uint64_t sum = 0;
  for_each_id(bin_, index_.type(), positions,
              [&](Index position, Index id) { sum += checksum_term(position, id); });
  return sum;
}

void Dataset::verify_checksum(std::uint64_t sum) const {
  if (!manifest_ || sum == manifest_->checksum) return;
  throw InputError(fmt::format("{} is damaged: its checksum is {:016x} and was {:016x} when prepared; {}",
                               bin_.path(), sum, manifest_->checksum, kRestore));
}

void Dataset::refuse_id(Index position, Index id, Index vocabulary) const {
  const std::string place = fmt::format("{}: token {} has the id {}", bin_.path(), position, id);
  const Index possible = manifest_ ? manifest_->vocabulary : std::numeric_limits<std::int32_t>::max();
  if (id < 0 || id >= possible) {
    throw InputError(fmt::format("{}, which its tokenizer cannot have given; {}", place, kRestore));
  }
  throw InputError(fmt::format(
      "{}, beyond the vocabulary of {}; use data made with the model's tokenizer, or for a new model set "
      "model.vocabulary to the tokenizer's size, at least {}",
      place, vocabulary, manifest_ ? possible : id + 1));
}

}  // namespace lockstep::data
