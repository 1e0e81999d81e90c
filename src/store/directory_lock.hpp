#pragma once

#include <chrono>
#include <filesystem>
#include <future>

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

}  // namespace lockstep::store
