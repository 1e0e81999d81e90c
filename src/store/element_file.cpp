#include "store/element_file.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <cstdint>
#include <system_error>

namespace lockstep::store {
namespace {

// The largest page size in use, so that no cached page has bytes that are also written directly.
constexpr Index kBlock = Index{64} << 10;
constexpr Index kBufferBytes = Index{4} << 20;

bool is_on_nfs(const File& file) {
  struct statfs system {};
  return ::fstatfs(file.descriptor(), &system) == 0 && system.f_type == NFS_SUPER_MAGIC;
}

}  // namespace

bool writes_directly(Range bytes, bool hurry, bool on_nfs) {
  const bool is_whole_blocks = bytes.begin % kBlock == 0 && bytes.end % kBlock == 0;
  return is_whole_blocks ? !hurry : on_nfs;
}

ElementFile::ElementFile(const std::filesystem::path& path)
    : cached_(path, O_WRONLY), on_nfs_(is_on_nfs(cached_)), memory_(kBufferBytes + kBlock) {
  const auto address = static_cast<Index>(reinterpret_cast<std::uintptr_t>(memory_.data()));
  buffer_ = memory_.data() + (round_up(address, kBlock) - address);
  try {
    direct_.emplace(path, O_WRONLY | O_DIRECT);
  } catch (const std::system_error&) {
    direct_.reset();
  }
}

// A run of whole blocks, or else the odd part before the next block or after the last.
std::span<std::byte> ElementFile::room_at(Index offset, Index count, Index element_bytes) {
  Index bytes = std::min(count * element_bytes, kBufferBytes);
  if (offset % kBlock != 0) {
    bytes = std::min(bytes, round_up(offset, kBlock) - offset);
  } else if (bytes >= kBlock) {
    bytes -= bytes % kBlock;
  }
  return {buffer_, static_cast<std::size_t>(round_up(bytes, element_bytes))};
}

void ElementFile::write(Index offset, std::span<const std::byte> bytes, bool hurry) {
  if (direct_ && writes_directly({offset, offset + std::ssize(bytes)}, hurry, on_nfs_)) {
    try {
      return direct_->write_at(offset, bytes);
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::invalid_argument) throw;
      direct_.reset();
    }
  }
  cached_.write_at(offset, bytes);
}

}  // namespace lockstep::store
