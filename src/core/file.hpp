#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "core/index.hpp"

namespace lockstep {

// An open file descriptor. Failures throw std::system_error: "cannot write PATH: No space left on device".
class File {
 public:
  File(std::filesystem::path path, int open_flags);
  File(File&& other) noexcept
      : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(path_, other.path_);
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }

  void write_at(Index offset, std::span<const std::byte> bytes) const;
  void sync() const;

  // Throws for the current errno.
  [[noreturn]] void fail(std::string_view verb) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

// All of it, or its beginning. It may be a pipe.
std::string read_file(const std::filesystem::path& path, std::size_t most_bytes = std::string::npos);

// Renames, and makes the new name survive a crash. The content must have been synced.
void rename_durably(const std::filesystem::path& from, const std::filesystem::path& to);

// After a crash, `path` holds the old content or the new, never a part.
void replace_file(const std::filesystem::path& path, std::string_view content);

// nullopt where the file system does not say.
std::optional<Index> free_bytes(const std::filesystem::path& directory);

// What `ulimit -f` allows.
Index largest_file_bytes();

// Claims the file's first `bytes`, so that a full disk or quota shows now. Throws std::system_error.
void reserve(const File& file, Index bytes);

}  // namespace lockstep
