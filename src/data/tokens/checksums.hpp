#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/index.hpp"
#include "data/mapped_file.hpp"

// PREFIX.sums, with which a run checks a dataset's bytes as it reads them, and no others.
namespace lockstep::data {

// What a dataset holds, whatever its files' names and the type of its ids.
struct Content {
  Index tokens = 0;
  std::uint64_t ids = 0;   // Dataset::checksum of them all
  std::uint64_t mask = 0;  // Dataset::mask_checksum, likewise

  std::string text() const;
};

// About a sample: larger blocks would make a run read more than it trains on.
constexpr Index kChecksumBlock = 8192;

// The start of PREFIX.sums. The CRC-32 of each block of PREFIX.bin follows, and then those of PREFIX.mask.
struct ChecksumsHeader {
  std::array<char, 16> magic{"lockstep sums 1"};
  Content content;
  Index bin_bytes = 0;
  Index mask_bytes = 0;

  Index blocks() const { return ceil_div(bin_bytes, kChecksumBlock) + ceil_div(mask_bytes, kChecksumBlock); }
};

// The checksums of a file's blocks, from its bytes in pieces of any length.
class BlockChecksums {
 public:
  // Returns those of the blocks that `bytes` complete.
  std::vector<std::uint32_t> add(std::span<const std::byte> bytes);
  // That of a last, short block, if there is one.
  std::vector<std::uint32_t> finish() const;

 private:
  std::uint32_t crc_ = 0;
  Index filled_ = 0;
};

class ChecksumsFile {
 public:
  // Whether `path` exists and is one, and whole.
  static bool is_at(const std::string& path);
  explicit ChecksumsFile(std::string path);

  const ChecksumsHeader& header() const { return header_; }
  // Throw InputError unless the blocks that hold these bytes are as they were. Not thread-safe.
  void verify_bin(const MappedFile& bin, Range bytes) const { verify(bin, header_.bin_bytes, 0, bytes); }
  void verify_mask(const MappedFile& mask, Range bytes) const {
    verify(mask, header_.mask_bytes, ceil_div(header_.bin_bytes, kChecksumBlock), bytes);
  }

 private:
  void verify(const MappedFile& file, Index length, Index first_checksum, Range bytes) const;

  MappedFile file_;
  ChecksumsHeader header_;
  // Recently verified blocks, since a sample reads each of its own several times.
  mutable std::array<Index, 509> verified_{};
};

}  // namespace lockstep::data
