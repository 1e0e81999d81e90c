#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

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

// Carries out requests on one file while its owner, one thread, does other work. They may finish in any
// order. Destruction waits for those that the disk has begun.
class Queue {
 public:
  // Requests in flight are known by their slots, from 0 to this.
  static constexpr Index kSlots = 32;

  virtual ~Queue() = default;

  virtual std::string_view name() const = 0;

  // The slot must be free. It, the memory and that part of the file belong to the queue until `wait`.
  virtual void start(Index slot, const Request& request) = 0;
  // Frees the slot, if it is not. Throws std::system_error if its request has failed.
  virtual void wait(Index slot) = 0;
};

// `file` must outlive the result. Throws std::system_error if the settings insist on an engine that cannot
// be had.
std::unique_ptr<Queue> make_queue(const ScratchFile& file, const Settings& settings);

// What it chooses from, for a block size of whole pages. The first throws std::system_error if the build
// lacks it, or the site has switched it off.
std::unique_ptr<Queue> make_uring_queue(const ScratchFile& file, const Settings& settings);
std::unique_ptr<Queue> make_thread_queue(const ScratchFile& file, const Settings& settings);

// Whether the directory's files would be kept in memory, as in /dev/shm.
bool is_in_memory(const std::filesystem::path& directory);

}  // namespace lockstep::aio
