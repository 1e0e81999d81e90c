#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>

#include "aio/settings.hpp"
#include "core/file.hpp"

namespace lockstep::aio {

// Whole pages of a file, and as many of memory.
struct Request {
  enum class Direction { read, write };

  Direction direction = Direction::read;
  Index offset = 0;
  std::span<std::byte> memory;

  Index size() const { return std::ssize(memory); }
  Request part(Range bytes) const {
    return {direction, offset + bytes.begin, memory.subspan(bytes.begin, bytes.size())};
  }
};

// A file without a name: its space returns to the file system when the process ends, however it ends. Any
// thread may use it. Failures throw std::system_error.
class ScratchFile {
 public:
  // Reserves `bytes`, which read as zeros.
  ScratchFile(const std::filesystem::path& directory, Index bytes, bool direct);

  bool is_direct() const { return direct_.has_value(); }
  // For requests.
  int descriptor() const { return (direct_ ? *direct_ : cached_).descriptor(); }
  void carry_out(const Request& request) const { transfer(descriptor(), request); }

  // Any bytes, through the page cache. Call `flush` between a write and the next request.
  void read(Index offset, std::span<std::byte> to) const;
  void write(Index offset, std::span<const std::byte> from) const { cached_.write_at(offset, from); }
  void flush() const;

 private:
  void transfer(int descriptor, Request request) const;

  File cached_;
  std::optional<File> direct_;
};

// Whether the directory's files would be kept in memory, as in /dev/shm.
bool is_in_memory(const std::filesystem::path& directory);

}  // namespace lockstep::aio
