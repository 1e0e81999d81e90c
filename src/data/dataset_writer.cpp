#include "data/dataset_writer.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <utility>

#include "core/error.hpp"
#include "data/dataset.hpp"
#include "data/mapped_file.hpp"

namespace lockstep::data {
namespace {

// An empty file that is ours alone. What a killed process left under that name is reused.
File create_exclusively(const std::filesystem::path& path) try {
  if (path.has_parent_path()) std::filesystem::create_directories(path.parent_path());
  File file(path, O_WRONLY | O_CREAT);
  // Any other failure means a file system without locks, where we must do without.
  if (::flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw InputError(
        fmt::format("another process is writing {}; wait for it, or choose another --output", path.string()));
  }
  std::filesystem::resize_file(path, 0);
  return file;
} catch (const std::system_error& error) {
  throw InputError(
      fmt::format("cannot create {}: {}; choose another --output", path.string(), error.code().message()));
}

// Megatron's rule, so that the same ids give the same files.
TokenType type_for(Index vocabulary) { return vocabulary < 65500 ? TokenType::uint16 : TokenType::int32; }

}  // namespace

DatasetWriter::Draft::Draft(std::string path)
    : path_(std::move(path)), file_(create_exclusively(path_ + ".partial")) {}

DatasetWriter::Draft::~Draft() {
  if (!published_) ::unlink(file_.path().c_str());
}

void DatasetWriter::Draft::append(std::span<const std::byte> bytes) {
  constexpr std::size_t kBytesPerWrite = 4 << 20;
  buffer_.insert(buffer_.end(), bytes.begin(), bytes.end());
  if (buffer_.size() >= kBytesPerWrite) flush();
}

const File& DatasetWriter::Draft::flush() {
  file_.write_at(written_, buffer_);
  written_ += std::ssize(buffer_);
  buffer_.clear();
  return file_;
}

void DatasetWriter::Draft::append(Draft& set_aside) {
  const MappedFile file(set_aside.flush().path());
  constexpr Index kPiece = 1 << 20;
  for (Index at = 0; at < file.size(); at += kPiece)
    append(std::as_bytes(std::span(file.bytes().substr(at, kPiece))));
}

void DatasetWriter::Draft::publish() {
  rename_durably(file_.path(), path_);
  published_ = true;
}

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
    const Index count = std::min(std::ssize(ids), longest_entry_ - (tokens() - entry_start_));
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

void DatasetWriter::complete_index() {
  const MappedFile lengths(index_.flush().path());
  Index offset = 0;
  for (Index entry = 0; entry < entries_; ++entry) {
    index_.append_value(offset);
    offset += lengths.load<std::int32_t>(Index{sizeof(IndexHeader)} + 4 * entry) * bytes_per_token(type_);
  }
  index_.append(boundaries_);

  const IndexHeader header{.type = type_, .entries = entries_, .boundaries = documents_ + 1};
  index_.flush().write_at(0, std::as_bytes(std::span(&header, 1)));
}

void DatasetWriter::complete_checksums() {
  checksums_.append(bin_blocks_.finish());
  if (mask_checksums_) checksums_.append(*mask_checksums_);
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
