#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "core/index.hpp"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace lockstep::data {

// An array of bytes in MNIST's format, gzipped or not: two zeros, a type, a rank, that many extents as
// big-endian 32-bit numbers, and the elements. Errors are InputError.
class IdxFile {
 public:
  // Ranks.
  static constexpr int kLabels = 1;
  static constexpr int kImages = 3;

  // Reads the header. No extent is 0, and the file is large enough to hold what they promise.
  IdxFile(const std::filesystem::path& path, int rank);

  const std::vector<Index>& extents() const { return extents_; }

  // All the elements, once.
  void read(std::uint8_t* to, Index count);

 private:
  // Fewer only at the end.
  Index read_bytes(std::uint8_t* to, Index count);
  void check_magic(int rank);
  [[noreturn]] void refuse_size(const std::string& found) const;

  std::string path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;  // zlib hands on what is not gzip
  std::vector<Index> extents_;
};

}  // namespace lockstep::data
