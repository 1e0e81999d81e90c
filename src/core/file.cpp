#include "core/file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <limits>
#include <system_error>

#include "core/interruption.hpp"
#include "core/quantity.hpp"

namespace lockstep {

File::File(std::filesystem::path path, int open_flags)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), open_flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail((open_flags & O_CREAT) != 0 ? "create" : "open");
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void File::write_at(Index offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = ::pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail("write");
    bytes = bytes.subspan(written);
    offset += written;
  }
}

void File::sync() const {
  // Some network file systems cannot sync a directory, and answer EINVAL.
  if (::fsync(descriptor_) != 0 && errno != EINVAL) fail("write");
}

void File::fail(std::string_view verb) const {
  const int code = errno;
  throw std::system_error(code, std::generic_category(), fmt::format("cannot {} {}", verb, path_.string()));
}

std::string read_file(const std::filesystem::path& path, std::size_t most_bytes) {
  const File file(path, O_RDONLY);
  std::string content;
  std::array<char, 65536> buffer{};
  while (const ssize_t count =
             ::read(file.descriptor(), buffer.data(), std::min(buffer.size(), most_bytes - content.size()))) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) file.fail("read");
    content.append(buffer.data(), count);
  }
  return content;
}

void rename_durably(const std::filesystem::path& from, const std::filesystem::path& to) {
  std::filesystem::rename(from, to);
  File(to.has_parent_path() ? to.parent_path() : ".", O_RDONLY | O_DIRECTORY).sync();
}

void replace_file(const std::filesystem::path& path, std::string_view content) {
  const std::filesystem::path partial = path.string() + ".partial";
  const auto deferred = defer_interruption();
  try {
    const File file(partial, O_WRONLY | O_CREAT | O_TRUNC);
    file.write_at(0, std::as_bytes(std::span(content)));
    file.sync();
  } catch (const std::system_error&) {
    std::remove(partial.c_str());
    throw;
  }
  rename_durably(partial, path);
}

std::optional<Index> free_bytes(const std::filesystem::path& directory) {
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space(directory, error);
  if (error || space.capacity == 0) return std::nullopt;
  return static_cast<Index>(std::min<std::uintmax_t>(space.available, std::numeric_limits<Index>::max()));
}

Index largest_file_bytes() {
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  return static_cast<Index>(std::min<rlim_t>(limit.rlim_cur, std::numeric_limits<Index>::max()));
}

void reserve(const File& file, Index bytes) {
  const auto fail = [&](int code) {
    throw std::system_error(code, std::generic_category(),
                            "cannot reserve " + format_bytes(bytes) + " for " + file.path().string());
  };
  // Here, since a file system that cannot reserve would not tell.
  if (bytes > largest_file_bytes()) fail(EFBIG);

  // Not posix_fallocate: where a file system cannot reserve, that writes to every block.
  while (::fallocate(file.descriptor(), 0, 0, bytes) != 0) {
    if (errno == EINTR) continue;
    if (errno == ENOSPC || errno == EDQUOT || errno == EFBIG) fail(errno);
    if (free_bytes(file.path()).value_or(bytes) < bytes) fail(ENOSPC);
    return;
  }
}

}  // namespace lockstep
