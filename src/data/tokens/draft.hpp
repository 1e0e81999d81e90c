#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/file.hpp"
#include "core/index.hpp"
#include "core/interruption.hpp"

namespace lockstep::data {

// Writes a file in order from an offset on, through a buffer.
class BufferedFile {
 public:
  explicit BufferedFile(File file, Index offset = 0) : file_(std::move(file)), written_(offset) {}

  const std::filesystem::path& path() const { return file_.path(); }

  void append(std::span<const std::byte> bytes);
  template <class T>
  void append_value(T value) {
    append(std::as_bytes(std::span(&value, 1)));
  }
  void append(const std::vector<std::uint32_t>& values) { append(std::as_bytes(std::span(values))); }
  // All of another file but its first `skipped` bytes.
  void append_file(const std::filesystem::path& other, Index skipped = 0);
  // Returns the file, with all that was appended in it.
  const File& flush();

 private:
  File file_;
  std::vector<std::byte> buffer_;
  Index written_;
};

// PATH.partial, which is removed unless it is published as PATH.
class Draft : public BufferedFile {
 public:
  // Throws InputError if it cannot be created, or if another process is writing it.
  explicit Draft(std::string final_path) : Draft(std::move(final_path), defer_interruption()) {}
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  static std::string path_for(const std::string& final_path) { return final_path + ".partial"; }

  void publish();

 private:
  // No interruption comes between making the file and noting that it must be removed.
  Draft(std::string final_path, const std::unique_lock<std::recursive_mutex>& deferred);

  std::string final_path_;
  RemoveIfInterrupted unfinished_{path()};
  bool published_ = false;
};

// Calls `use` with consecutive pieces of those bytes. All but the last have a multiple of 8.
void read_in_pieces(const std::filesystem::path& path, Range bytes,
                    const std::function<void(std::span<const std::byte>)>& use);

// Calls `use` with each value of such a piece.
template <class Value, class Use>
void for_each_value(std::span<const std::byte> piece, Use use) {
  for (std::size_t at = 0; at < piece.size(); at += sizeof(Value)) {
    Value value;
    std::memcpy(&value, &piece[at], sizeof(Value));
    use(value);
  }
}

}  // namespace lockstep::data
