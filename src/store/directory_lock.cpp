#include "store/directory_lock.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <thread>
#include <tuple>

#include "core/error.hpp"
#include "core/host.hpp"
#include "store/background.hpp"
#include "store/run_files.hpp"

namespace lockstep::store {
namespace {

enum class KernelLock { held, busy, unsupported };

// Not flock, which GPFS keeps to one node. This kind belongs to the descriptor, so reading the file through
// another does not release it.
KernelLock try_lock(const File& file) {
  struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
  if (::fcntl(file.descriptor(), F_OFD_SETLK, &whole) == 0) return KernelLock::held;
  return errno == EAGAIN || errno == EACCES ? KernelLock::busy : KernelLock::unsupported;
}

std::string on_this_host() { return fmt::format(" on {}\n", host_name()); }

// The file's content: who holds it, and a count that shows that they still do. It is empty when nobody does.
std::string claim(Index beats) {
  return fmt::format("process {}{}{:012}\n", ::getpid(), on_this_host(), beats);
}

void write_claim(const File& file, Index beats) {
  const std::string text = claim(beats);
  file.write_at(0, std::as_bytes(std::span(text)));
  ::fdatasync(file.descriptor());
}

[[noreturn]] void refuse(const File& file, const std::string& other_claim) {
  const std::string holder = other_claim.substr(0, other_claim.find('\n'));
  throw SettingError(
      "run.dir", fmt::format("is in use by another job ({}); wait for it to end, or choose another directory",
                             holder.empty() ? "which holds " + file.path().string() : holder));
}

KernelLock wait_until_free(const File& file, std::chrono::milliseconds beat) {
  const auto deadline = std::chrono::steady_clock::now() + 10 * beat;
  std::string seen = read_file(file.path());
  // A job that was just killed may get one more beat out.
  for (int beats = 0; beats < 2; std::this_thread::sleep_for(beat / 20)) {
    const KernelLock lock = try_lock(file);
    const std::string current = read_file(file.path());
    if (current != seen && !current.empty()) ++beats;
    seen = current;

    const bool timed_out = std::chrono::steady_clock::now() > deadline;
    const bool died_here = lock == KernelLock::held && seen.find(on_this_host()) != std::string::npos;
    if (lock != KernelLock::busy && (seen.empty() || died_here || timed_out)) return lock;
    if (timed_out) break;
  }
  refuse(file, seen);
}

void clear(const File& file) { std::ignore = ::ftruncate(file.descriptor(), 0); }

}  // namespace

DirectoryLock::DirectoryLock(const std::filesystem::path& directory, std::chrono::milliseconds beat)
    : file_(directory / kLockFile, O_RDWR | O_CREAT) {
  const KernelLock lock = wait_until_free(file_, beat);
  clear(file_);
  write_claim(file_, 0);
  if (lock == KernelLock::unsupported) {
    // Of jobs that start together, the last to write goes on.
    std::this_thread::sleep_for(beat);
    const std::string current = read_file(file_.path());
    if (!current.starts_with(claim(0))) refuse(file_, current);
  }

  heartbeat_ = in_background([this, beat, released = release_.get_future()] {
    for (Index beats = 1; released.wait_for(beat) == std::future_status::timeout; ++beats) {
      try {
        write_claim(file_, beats);
      } catch (const std::system_error&) {
        continue;  // The file system may be back for the next one.
      }
    }
  });
}

DirectoryLock::~DirectoryLock() {
  release_.set_value();
  heartbeat_.wait();
  clear(file_);
}

}  // namespace lockstep::store
