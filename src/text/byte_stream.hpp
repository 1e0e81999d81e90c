#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "core/index.hpp"

namespace lockstep::text {

// The compression that a file with this beginning has: "gzip", "zstd", "xz", "bzip2", or empty.
std::string_view compression_of(std::string_view start);

// Reads a file or a pipe from its start, and unpacks it if it is compressed. Errors are InputError, and a
// compressed file that is cut short or damaged is one.
class ByteStream {
 public:
  explicit ByteStream(std::string path);
  ByteStream(ByteStream&&) noexcept;
  ~ByteStream();

  const std::string& path() const;
  bool is_compressed() const { return unpacker_ != nullptr; }
  // Before unpacking.
  Index stored_bytes_read() const;

  // Returns how many bytes there were, which is fewer than `count` only at the end.
  Index read(void* to, Index count);
  std::string read(Index count);

 private:
  class Stored;
  class Unpacker;
  class ZlibUnpacker;
  class LibarchiveUnpacker;

  std::unique_ptr<Stored> stored_;
  std::unique_ptr<Unpacker> unpacker_;
};

}  // namespace lockstep::text
