#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "comm/communicator.hpp"
#include "store/directory_lock.hpp"

namespace lockstep::store {

enum class Status { running, paused, stopped, finished, failed };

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

  // For any rank's error path. It does what it can, and needs no free space.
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
