#include "store/run_directory.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <string>
#include <system_error>
#include <thread>
#include <tuple>

#include "core/background.hpp"
#include "core/error.hpp"
#include "core/host.hpp"
#include "store/run_files.hpp"
#include "store/safetensors.hpp"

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

constexpr std::string_view kAwaitedDirectory = "the run directory";

void create_writable(const std::filesystem::path& directory) {
  std::filesystem::create_directories(directory);
  if (::access(directory.c_str(), R_OK | W_OK | X_OK) != 0)
    throw std::system_error(errno, std::generic_category());
}

// A run would replace such a file, or hide the model that it belongs to.
void refuse_others_files(const std::filesystem::path& directory) {
  constexpr std::array<std::string_view, 12> kNames = {kHungFile,
                                                       kFingerprintsFile,
                                                       kReferenceFile,
                                                       kInputFile,
                                                       kMetricsFile,
                                                       kValidationFile,
                                                       kExpertsFile,
                                                       kAttemptsFile,
                                                       kSummaryFile,
                                                       kStatusFile,
                                                       safetensors::kWeightsFile,
                                                       safetensors::kShardIndexFile};
  const auto holds = [&](std::string_view name) { return std::filesystem::exists(directory / name); };
  const auto* const found = std::ranges::find_if(kNames, holds);
  // The lock is a run's first file, and stays. A run that was copied may have lost it.
  if (found == kNames.end() || holds(kLockFile) || !checkpoint_steps(directory).empty()) return;
  throw SettingError(
      "run.dir", fmt::format("is no run, and holds a file of its own, {}; choose a new or an empty directory",
                             (directory / *found).string()));
}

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

std::string_view line_of(Status status) {
  constexpr std::array kLines = {"running\n", "paused\n", "stopped\n", "finished\n", "failed\n"};
  return kLines[static_cast<std::size_t>(status)];
}

void mark_failed(const std::filesystem::path& status) noexcept {
  // In place, in the block that the file already has.
  const int file = ::open(status.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  if (file < 0) return;
  const std::string_view line = line_of(Status::failed);
  // Where even that write fails, an empty file is still no reason to resubmit.
  std::ignore = ::ftruncate(file, std::max<ssize_t>(::write(file, line.data(), line.size()), 0));
  ::close(file);
}

void link_or_copy(const std::filesystem::path& from, const std::filesystem::path& to) {
  std::filesystem::remove(to);
  std::error_code no_link;
  std::filesystem::create_hard_link(std::filesystem::canonical(from), to, no_link);
  if (!no_link) return;
  std::filesystem::copy_file(from, to);
  File(to, O_RDONLY).sync();
}

RunDirectory::RunDirectory(const comm::Communicator& ranks, std::filesystem::path path)
    : ranks_(ranks),
      path_(std::move(path)),
      status_path_(path_ / kStatusFile),
      hung_path_(path_ / kHungFile) {
  ranks_.on_root(kAwaitedDirectory, [&] {
    try {
      create_writable(path_);
      refuse_others_files(path_);
      lock_.emplace(path_);
      std::filesystem::remove(hung_path_);
      create_writable(path_ / kCheckpointsFolder);
    } catch (const std::system_error& error) {
      throw SettingError("run.dir",
                         fmt::format("cannot be written ({}: {}); choose a writable directory with "
                                     "free space",
                                     path_.string(), error.code().message()));
    }
  });
  ranks_.agree(kAwaitedDirectory, [&] {
    if (std::filesystem::exists(path_ / kLockFile)) return;
    throw SettingError(
        "run.dir",
        fmt::format("is not visible to rank {}; choose a file system that all nodes share", ranks_.rank()));
  });
}

std::optional<std::filesystem::path> RunDirectory::set_earlier_run_aside() {
  namespace fs = std::filesystem;
  std::optional<fs::path> folder;
  ranks_.on_root(kAwaitedDirectory, [&] {
    if (!fs::exists(path_ / kMetricsFile)) return;
    for (int number = 1; !folder || !fs::create_directory(*folder); ++number)
      folder = path_ / fmt::format("{}{}", kEarlierPrefix, number);
    // The metrics go last, so that the next job takes over from one that is killed here.
    for (const std::string_view name : {kInputFile, kAttemptsFile, kExpertsFile, kFingerprintsFile,
                                        kSummaryFile, kTensorBoardFolder, kValidationFile, kMetricsFile}) {
      if (fs::exists(path_ / name)) fs::rename(path_ / name, *folder / name);
    }
  });
  return folder;
}

void RunDirectory::set_status(Status status) { replace(kStatusFile, line_of(status)); }

void RunDirectory::write_input(std::string_view text) { replace(kInputFile, text); }

void RunDirectory::write_summary(std::string_view json) { replace(kSummaryFile, json); }

void RunDirectory::mark_failed() noexcept { store::mark_failed(status_path_); }

void RunDirectory::mark_hung() noexcept {
  if (const int file = ::open(hung_path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666); file >= 0)
    ::close(file);
  mark_failed();
}

void RunDirectory::replace(std::string_view name, std::string_view content) {
  ranks_.on_root(kAwaitedDirectory, [&] { replace_file(path_ / name, content); });
}

}  // namespace lockstep::store
