#include "store/read_at.hpp"

#include <unistd.h>

#include <cerrno>

namespace lockstep::store {

void read_at(const File& file, Index offset, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::pread(file.descriptor(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) file.fail("read");
    if (count == 0) throw Damage("it is truncated");
    bytes = bytes.subspan(count);
    offset += count;
  }
}

}  // namespace lockstep::store
