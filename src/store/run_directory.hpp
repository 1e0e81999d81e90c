#pragma once

#include <chrono>
#include <filesystem>
#include <future>
#include <optional>
#include <string_view>

#include "comm/communicator.hpp"
#include "core/file.hpp"

namespace lockstep::store {

// One process's sole right to a directory, which ends with the process. It is a kernel lock on a file. Since
// some file systems have no locks, or keep them to one node, the holder also keeps rewriting the file.
class DirectoryLock {
 public:
  // Throws InputError, and changes nothing, if the holder is alive. The holder shows that once per `beat`;
  // where the kernel cannot tell, one that has missed ten is taken for dead.
  explicit DirectoryLock(const std::filesystem::path& directory,
                         std::chrono::milliseconds beat = std::chrono::seconds(1));
  DirectoryLock(const DirectoryLock&) = delete;
  DirectoryLock& operator=(const DirectoryLock&) = delete;
  ~DirectoryLock();

 private:
  File file_;
  std::promise<void> release_;
  std::future<void> heartbeat_;
};

enum class Status { running, paused, stopped, finished, failed };

// The content of a status file.
std::string_view line_of(Status status);
// It does what it can, and needs no free space.
void mark_failed(const std::filesystem::path& status) noexcept;

// Makes `to` a hard link, or on another file system a copy, in place of any file of that name.
void link_or_copy(const std::filesystem::path& from, const std::filesystem::path& to);

// run.dir, held by this job alone. The root writes; all calls but the marks are collective, and throw on
// all ranks together.
class RunDirectory {
 public:
  // Creates and locks it. Throws SettingError if it cannot be written, if another job has it, or if it is
  // no run and a run would harm what it holds.
  RunDirectory(const comm::Communicator& ranks, std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }

  // For a job that does not go on from a checkpoint in this directory: moves what an earlier run has recorded
  // here into a new folder, and returns that.
  std::optional<std::filesystem::path> set_earlier_run_aside();

  void set_status(Status status);
  void write_input(std::string_view text);
  void write_summary(std::string_view json);

  // For any rank's error path.
  void mark_failed() noexcept;
  // Likewise, and tells a job script that another try may succeed.
  void mark_hung() noexcept;

 private:
  void replace(std::string_view name, std::string_view content);

  const comm::Communicator& ranks_;
  std::filesystem::path path_;
  std::filesystem::path status_path_, hung_path_;  // kept, so that the marks allocate nothing
  std::optional<DirectoryLock> lock_;              // on the root
};

}  // namespace lockstep::store
