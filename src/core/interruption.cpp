#include "core/interruption.hpp"

#include <atomic>
#include <system_error>
#include <utility>

namespace lockstep {
namespace {

std::recursive_mutex interruption_mutex;
std::list<std::filesystem::path> unfinished_paths;
std::atomic<bool> interrupted = false;

}  // namespace

RemoveIfInterrupted::RemoveIfInterrupted(std::filesystem::path path) {
  const auto deferred = defer_interruption();
  entry_ = unfinished_paths.insert(unfinished_paths.end(), std::move(path));
}

RemoveIfInterrupted::~RemoveIfInterrupted() {
  const auto deferred = defer_interruption();
  unfinished_paths.erase(entry_);
}

std::unique_lock<std::recursive_mutex> defer_interruption() { return std::unique_lock(interruption_mutex); }

void begin_interruption() {
  interruption_mutex.lock();
  interrupted = true;
  for (const std::filesystem::path& path : unfinished_paths) {
    // The command is still at work, and may add a file to a directory meanwhile.
    constexpr int kTries = 5;
    std::error_code ignored;
    for (int tries = 0; tries < kTries; ++tries) std::filesystem::remove_all(path, ignored);
  }
}

bool is_interrupted() { return interrupted; }

}  // namespace lockstep
