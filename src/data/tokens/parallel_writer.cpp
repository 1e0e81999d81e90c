#include "data/tokens/parallel_writer.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <system_error>
#include <utility>

#include "data/tokens/dataset.hpp"

namespace lockstep::data {
namespace {

// Shares begin on multiples of this many tokens, so that no two ranks write one page or one block of
// checksums.
constexpr Index kShareGrain = 1 << 16;

}  // namespace

ParallelWriter::ParallelWriter(std::string prefix, const text::Tokenizer& tokenizer,
                               const comm::Communicator& ranks)
    : prefix_(std::move(prefix)),
      tokenizer_(tokenizer),
      ranks_(ranks),
      directory_(Draft::path_for(prefix_ + ".parts")) {
  ranks_.on_root("rank 0 to create the dataset", [&] {
    whole_.emplace(prefix_, tokenizer_);
    std::filesystem::remove_all(directory_);  // what a killed job left: no other holds the dataset's lock
    unfinished_.emplace(directory_);
  });
}

ParallelWriter::~ParallelWriter() {
  part_.reset();
  std::error_code ignored;
  if (whole_) std::filesystem::remove_all(directory_, ignored);
}

bool ParallelWriter::is_directory_shared() {
  std::string mark;
  ranks_.on_root("rank 0 to create the dataset", [&] {
    mark = directory_ / ("mark-" + std::to_string(std::random_device()()));
    const auto deferred = defer_interruption();
    std::filesystem::create_directories(mark);
  });
  mark = ranks_.broadcast(mark, 0, "rank 0 to create the dataset");
  return ranks_.max(::access(mark.c_str(), W_OK) == 0 ? 0 : 1, "the others to find the output") == 0;
}

void ParallelWriter::begin(bool has_part, bool has_mask, bool has_pairs) {
  has_mask_ = has_mask;
  has_parts_ = ranks_.any(has_part && !ranks_.is_root(), "the others' parts");
  ranks_.agree("the others to create their parts", [&] {
    if (has_parts_ && has_part) {
      // This rank may make the directory again after a signal has had rank 0 remove it.
      if (!unfinished_) unfinished_.emplace(directory_);
      part_.emplace(part_prefix(ranks_.rank()), tokenizer_);
    }
    if (whole_ && has_mask_) whole_->append_mask({});
    if (whole_) whole_->manifest_.pairs = has_pairs;
  });
}

DatasetWriter& ParallelWriter::part() { return part_ ? *part_ : whole_.value(); }

// Its checksums go to files beside the parts.
Content ParallelWriter::copy_share(const std::vector<Size>& parts, Range tokens) const {
  const auto copy = [&]<class Value>(Value, const std::string& extension) {
    constexpr Index kBytes = sizeof(Value);
    BufferedFile whole(File(Draft::path_for(prefix_ + extension), O_WRONLY), tokens.begin * kBytes);
    BufferedFile sums(File(part_prefix(ranks_.rank()) + extension + "-share-sums", O_WRONLY | O_CREAT));
    BlockChecksums blocks;
    std::uint64_t checksum = 0;
    Index position = tokens.begin;
    Index first = 0;  // of the part
    for (int rank = 0; rank < ranks_.size(); first += parts[rank++].tokens) {
      const Index end = std::min(tokens.end, first + parts[rank].tokens);
      if (end <= position) continue;
      read_in_pieces(
          Draft::path_for(part_prefix(rank) + extension),
          {(position - first) * kBytes, (end - first) * kBytes}, [&](std::span<const std::byte> piece) {
            whole.append(piece);
            sums.append(blocks.add(piece));
            for_each_value<Value>(piece, [&](Value value) { checksum += checksum_term(position++, value); });
          });
    }
    sums.append(blocks.finish());
    whole.flush().sync();
    sums.flush().sync();
    return checksum;
  };
  const bool is_narrow = DatasetWriter::type_for(tokenizer_.vocabulary()) == TokenType::uint16;
  return {.tokens = tokens.size(),
          .ids = is_narrow ? copy(std::uint16_t{}, ".bin") : copy(std::int32_t{}, ".bin"),
          .mask = has_mask_ ? copy(std::uint8_t{}, ".mask") : 0};
}

void ParallelWriter::take_share(int rank, const Content& share) {
  DatasetWriter& whole = whole_.value();
  whole.manifest_.tokens += share.tokens;
  whole.manifest_.checksum += share.ids;
  whole.checksums_.append_file(part_prefix(rank) + ".bin-share-sums");
  if (!whole.mask_checksums_) return;
  whole.mask_bytes_ += share.tokens;
  whole.mask_checksum_ += share.mask;
  whole.mask_checksums_->append_file(part_prefix(rank) + ".mask-share-sums");
}

void ParallelWriter::take_index(int rank, const Size& part) {
  DatasetWriter& whole = whole_.value();
  constexpr Index kBoundary = sizeof(Index);
  whole.index_.append_file(Draft::path_for(part_prefix(rank) + ".idx"), sizeof(IndexHeader));
  read_in_pieces(Draft::path_for(part_prefix(rank) + ".boundaries"),
                 {kBoundary, kBoundary * (1 + part.documents)}, [&](std::span<const std::byte> piece) {
                   for_each_value<Index>(
                       piece, [&](Index entry) { whole.boundaries_.append_value(whole.entries_ + entry); });
                 });
  whole.entries_ += part.entries;
  whole.documents_ += part.documents;
}

void ParallelWriter::commit(Index left_out) {
  if (whole_) whole_->manifest_.left_out = left_out;
  if (!has_parts_) return ranks_.on_root("rank 0 to complete the dataset", [&] { part().commit(); });

  ranks_.agree("the others to complete their parts", [&] {
    if (part_) part_->sync();
  });
  const std::vector<Size> parts = ranks_.all_gather(
      part_ ? Size{part_->tokens(), part_->entries_, part_->documents()} : Size{}, "the parts' sizes");
  Index tokens = 0;
  for (const Size& size : parts) tokens += size.tokens;

  Content share;
  ranks_.agree("the others to join the parts", [&] {
    const Range mine = share_of(tokens, ranks_.size(), ranks_.rank(), kShareGrain);
    if (!mine.empty()) share = copy_share(parts, mine);
  });
  const std::vector<Content> shares = ranks_.all_gather(share, "the shares' checksums");
  ranks_.on_root("rank 0 to complete the dataset", [&] {
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (shares[rank].tokens > 0) take_share(rank, shares[rank]);
      if (parts[rank].documents > 0) take_index(rank, parts[rank]);
    }
    whole_.value().commit();
  });
  // NFS cannot remove a directory while another host has a file of it open.
  part_.reset();
  ranks_.barrier("the others to remove their parts");
}

}  // namespace lockstep::data
