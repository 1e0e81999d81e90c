#include "aio/scratch_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <string>
#include <system_error>

#include "core/file.hpp"

namespace lockstep::aio {
namespace {

File create_nameless(const std::filesystem::path& directory) {
  try {
    return {directory, O_TMPFILE | O_RDWR};
  } catch (const std::system_error&) {
    // Network file systems need a name, which the file has only while it is empty.
    std::string name = directory / "lockstep-XXXXXX";
    const int descriptor = ::mkstemp(name.data());
    if (descriptor < 0) {
      const int code = errno;
      throw std::system_error(code, std::generic_category(), "cannot create a file in " + directory.string());
    }
    ::close(descriptor);
    File file(name, O_RDWR);
    ::unlink(name.c_str());
    return file;
  }
}

// Some file systems refuse the flag, and some only its first use.
std::optional<File> open_directly(const File& file) {
  try {
    File direct(fmt::format("/proc/self/fd/{}", file.descriptor()), O_RDWR | O_DIRECT);
    alignas(kPage) const std::array<std::byte, kPage> zeros{};
    direct.write_at(0, zeros);
    return direct;
  } catch (const std::system_error&) {
    return std::nullopt;
  }
}

}  // namespace

ScratchFile::ScratchFile(const std::filesystem::path& directory, Index bytes, bool direct)
    : cached_(create_nameless(directory)) {
  if (bytes == 0) return;
  reserve(cached_, bytes);
  // A file system that cannot reserve has left it empty.
  if (::ftruncate(cached_.descriptor(), bytes) != 0) cached_.fail("extend");
  if (direct) direct_ = open_directly(cached_);
}

void ScratchFile::read(Index offset, std::span<std::byte> to) const {
  transfer(cached_.descriptor(), {Request::Direction::read, offset, to});
}

void ScratchFile::flush() const {
  cached_.sync();
  ::posix_fadvise(cached_.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
}

void ScratchFile::transfer(int descriptor, Request request) const {
  const bool reads = request.direction == Request::Direction::read;
  while (request.size() > 0) {
    const ssize_t count = reads ? ::pread(descriptor, request.memory.data(), request.size(), request.offset)
                                : ::pwrite(descriptor, request.memory.data(), request.size(), request.offset);
    if (count < 0 && errno == EINTR) continue;
    if (count == 0) errno = ENODATA;  // it has been cut short
    if (count <= 0) cached_.fail(reads ? "read" : "write");
    request = request.part({count, request.size()});
  }
}

std::unique_ptr<Queue> make_queue(const ScratchFile& file, const Settings& settings) {
  Settings rounded = settings;
  rounded.block_bytes = round_up(settings.block_bytes, kPage);
  try {
    if (settings.engine != Engine::threads) return make_uring_queue(file, rounded);
  } catch (const std::system_error&) {
    if (settings.engine == Engine::io_uring) throw;
  }
  return make_thread_queue(file, rounded);
}

bool is_in_memory(const std::filesystem::path& directory) {
  struct statfs system {};
  return ::statfs(directory.c_str(), &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

}  // namespace lockstep::aio
