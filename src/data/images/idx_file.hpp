#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "core/index.hpp"
#include "text/byte_stream.hpp"

namespace lockstep::data {

// An array of bytes in MNIST's format, compressed or not: two zeros, a type, a rank, that many extents as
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
  void check_magic(int rank);
  [[noreturn]] void refuse_size(const std::string& found) const;

  Index stored_bytes_;  // first: it refuses a pipe, whose opening would wait for a writer
  text::ByteStream file_;
  std::vector<Index> extents_;
};

}  // namespace lockstep::data
