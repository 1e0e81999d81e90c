#include "data/tokens/dataset_writer.hpp"

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "data/tokens/dataset.hpp"

namespace lockstep::data {

DatasetWriter::DatasetWriter(const std::string& prefix, const text::Tokenizer& tokenizer, Index longest_entry)
    : prefix_(prefix),
      end_of_document_(tokenizer.end_of_document()),
      longest_entry_(longest_entry),
      manifest_{.vocabulary = tokenizer.vocabulary(), .tokenizer = tokenizer.json()},
      type_(type_for(tokenizer.vocabulary())),
      bin_(prefix + ".bin"),
      index_(prefix + ".idx"),
      boundaries_(prefix + ".boundaries"),
      checksums_(prefix + ".sums") {
  checksums_.append_value(ChecksumsHeader{});
  index_.append_value(IndexHeader{});
  boundaries_.append_value(Index{0});
}

void DatasetWriter::append(std::span<const std::int32_t> ids) {
  while (!ids.empty()) {
    if (tokens() - entry_start_ == longest_entry_) end_entry();
    constexpr Index kMostAtOnce = 1 << 20;  // they are copied
    const Index count = std::min({std::ssize(ids), longest_entry_ - (tokens() - entry_start_), kMostAtOnce});
    append_to_entry(ids.first(count));
    ids = ids.subspan(count);
  }
}

void DatasetWriter::append_to_entry(std::span<const std::int32_t> ids) {
  with_token_type(type_, [&]<class Token>(Token) {
    narrowed_.resize(ids.size() * sizeof(Token));
    for (std::size_t at = 0; at < ids.size(); ++at) {
      const auto token = static_cast<Token>(ids[at]);
      std::memcpy(&narrowed_[at * sizeof(Token)], &token, sizeof(Token));
    }
  });
  bin_.append(narrowed_);
  checksums_.append(bin_blocks_.add(narrowed_));
  std::uint64_t checksum = 0;
  for (Index position = tokens(); const std::int32_t id : ids) checksum += checksum_term(position++, id);
  manifest_.checksum += checksum;
  manifest_.tokens += std::ssize(ids);
}

void DatasetWriter::end_entry() {
  if (tokens() == entry_start_) return;
  index_.append_value(static_cast<std::int32_t>(tokens() - entry_start_));
  entry_start_ = tokens();
  ++entries_;
}

bool DatasetWriter::end_document(bool with_id) {
  if (tokens() == document_start_) return false;
  if (with_id) append({&end_of_document_, 1});
  end_entry();
  document_start_ = tokens();
  add_boundary();
  return true;
}

void DatasetWriter::add_boundary() {
  boundaries_.append_value(entries_);
  ++documents_;
}

void DatasetWriter::append_mask(std::span<const std::uint8_t> mask) {
  if (!mask_) mask_.emplace(prefix_ + ".mask");
  if (!mask_checksums_) mask_checksums_.emplace(prefix_ + ".mask-sums");
  mask_->append(std::as_bytes(mask));
  mask_checksums_->append(mask_blocks_.add(std::as_bytes(mask)));
  for (const std::uint8_t byte : mask) mask_checksum_ += checksum_term(mask_bytes_++, byte);
  manifest_.loss_mask = true;
}

void DatasetWriter::sync() {
  for (Draft* draft : {&bin_, &index_, &boundaries_}) draft->flush().sync();
  if (mask_) mask_->flush().sync();
}

void DatasetWriter::complete_index() {
  constexpr Index kLengths = sizeof(IndexHeader);
  Index offset = 0;
  read_in_pieces(index_.flush().path(), {kLengths, kLengths + 4 * entries_},
                 [&](std::span<const std::byte> piece) {
                   for_each_value<std::int32_t>(piece, [&](Index length) {
                     index_.append_value(offset);
                     offset += length * bytes_per_token(type_);
                   });
                 });
  index_.append_file(boundaries_.flush().path());

  const IndexHeader header{.type = type_, .entries = entries_, .boundaries = documents_ + 1};
  index_.flush().write_at(0, std::as_bytes(std::span(&header, 1)));
}

void DatasetWriter::complete_checksums() {
  checksums_.append(bin_blocks_.finish());
  if (mask_checksums_) checksums_.append_file(mask_checksums_->flush().path());
  checksums_.append(mask_blocks_.finish());
  const ChecksumsHeader header{.content = {tokens(), manifest_.checksum, mask_checksum_},
                               .bin_bytes = tokens() * bytes_per_token(type_),
                               .mask_bytes = mask_bytes_};
  checksums_.flush().write_at(0, std::as_bytes(std::span(&header, 1)));
}

void DatasetWriter::commit() {
  complete_index();
  complete_checksums();
  Draft manifest(prefix_ + ".json");
  const std::string json = to_json(manifest_);
  manifest.append(std::as_bytes(std::span(json)));
  std::vector<Draft*> drafts = {&manifest, &checksums_, &bin_, &index_};
  if (mask_) drafts.insert(drafts.begin(), &*mask_);
  for (Draft* draft : drafts) draft->flush().sync();

  // Several renames are not one. The index goes first and returns last, so a crash between them leaves a
  // dataset that does not open, rather than a mixture of two that does.
  const auto deferred = defer_interruption();
  std::filesystem::remove(prefix_ + ".idx");
  std::filesystem::remove(prefix_ + ".mask");
  for (Draft* draft : drafts) draft->publish();
}

}  // namespace lockstep::data
