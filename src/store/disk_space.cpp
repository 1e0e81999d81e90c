#include "store/disk_space.hpp"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <limits>
#include <system_error>

#include "core/quantity.hpp"

namespace lockstep::store {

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

}  // namespace lockstep::store
