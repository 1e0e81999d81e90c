#pragma once

#include <filesystem>
#include <list>
#include <mutex>

// A signal ends most commands at once, without unwinding. This is how they leave nothing half done.
namespace lockstep {

// While it lives, an interruption removes the file or directory.
class RemoveIfInterrupted {
 public:
  explicit RemoveIfInterrupted(std::filesystem::path path);
  RemoveIfInterrupted(const RemoveIfInterrupted&) = delete;
  RemoveIfInterrupted& operator=(const RemoveIfInterrupted&) = delete;
  ~RemoveIfInterrupted();

 private:
  std::list<std::filesystem::path>::iterator entry_;
};

// An interruption waits while the lock is held, as for renames that belong together. If one has begun, this
// never returns.
[[nodiscard]] std::unique_lock<std::recursive_mutex> defer_interruption();

// Removes the files. The caller must then end the process.
void begin_interruption();
bool is_interrupted();

}  // namespace lockstep
