#include "data/tokens/checksums.hpp"

#include <fmt/core.h>
#include <zlib.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "core/error.hpp"
#include "data/tokens/index_file.hpp"

namespace lockstep::data {
namespace {

constexpr Index kFirstChecksum = sizeof(ChecksumsHeader);

std::uint32_t crc_of(std::uint32_t before, const void* bytes, Index count) {
  return static_cast<std::uint32_t>(::crc32_z(before, static_cast<const Bytef*>(bytes), count));
}

}  // namespace

std::string Content::text() const {
  return fmt::format("{}-{:016x}{}", tokens, ids, mask == 0 ? "" : fmt::format("-{:016x}", mask));
}

std::vector<std::uint32_t> BlockChecksums::add(std::span<const std::byte> bytes) {
  std::vector<std::uint32_t> completed;
  while (!bytes.empty()) {
    const Index count = std::min(std::ssize(bytes), kChecksumBlock - filled_);
    crc_ = crc_of(crc_, bytes.data(), count);
    bytes = bytes.subspan(count);
    filled_ = (filled_ + count) % kChecksumBlock;
    if (filled_ == 0) completed.push_back(std::exchange(crc_, 0));
  }
  return completed;
}

std::vector<std::uint32_t> BlockChecksums::finish() const {
  return std::vector<std::uint32_t>(filled_ > 0 ? 1 : 0, crc_);
}

bool ChecksumsFile::is_at(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  const MappedFile file(path);
  if (file.size() < kFirstChecksum) return false;
  const auto header = file.load<ChecksumsHeader>(0);
  const auto is_size = [&](Index bytes) { return bytes >= 0 && bytes / kChecksumBlock < file.size(); };
  return header.magic == ChecksumsHeader().magic && is_size(header.bin_bytes) && is_size(header.mask_bytes) &&
         file.size() == kFirstChecksum + 4 * header.blocks();
}

ChecksumsFile::ChecksumsFile(std::string path)
    : file_(std::move(path)), header_(file_.load<ChecksumsHeader>(0)) {
  verified_.fill(-1);
}

void ChecksumsFile::verify(const MappedFile& file, Index length, Index first_checksum, Range bytes) const {
  for (Index block = bytes.begin / kChecksumBlock; block < ceil_div(bytes.end, kChecksumBlock); ++block) {
    const Index number = first_checksum + block;
    Index& verified = verified_[number % verified_.size()];
    if (verified == number) continue;
    const Range place = piece_of(length, kChecksumBlock, block);
    if (crc_of(0, file.bytes().data() + place.begin, place.size()) !=
        file_.load<std::uint32_t>(kFirstChecksum + 4 * number)) {
      throw InputError(fmt::format(
          "{} is damaged: bytes {} to {} do not match their checksum; {}. If you changed it, delete {}",
          file.path(), place.begin, place.end, kRestore, file_.path()));
    }
    verified = number;
  }
}

}  // namespace lockstep::data
