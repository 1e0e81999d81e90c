#include <algorithm>
#include <array>
#include <condition_variable>
#include <exception>
#include <future>
#include <mutex>
#include <utility>
#include <vector>

#include "aio/scratch_file.hpp"
#include "core/background.hpp"

namespace lockstep::aio {
namespace {

// `depth` threads, each of which takes the next block of the oldest request and sleeps in a plain call.
class ThreadQueue final : public Queue {
 public:
  ThreadQueue(const ScratchFile& file, const Settings& settings)
      : file_(file), block_bytes_(settings.block_bytes) {
    try {
      for (Index thread = 0; thread < settings.depth; ++thread)
        threads_.push_back(in_background([this] { serve(); }));
    } catch (const std::exception&) {
      close();
      throw;
    }
  }
  ThreadQueue(const ThreadQueue&) = delete;
  ~ThreadQueue() override { close(); }

  std::string_view name() const override { return "threads"; }

  void start(Index slot, const Request& request) override {
    const std::scoped_lock lock(mutex_);
    slots_[slot] = {.untaken = request, .bytes_left = request.size(), .number = started_++};
    has_work_.notify_all();
  }

  void wait(Index slot) override {
    std::unique_lock lock(mutex_);
    has_ended_.wait(lock, [&] { return slots_[slot].bytes_left == 0; });
    if (slots_[slot].error) std::rethrow_exception(std::exchange(slots_[slot].error, nullptr));
  }

 private:
  struct Slot {
    Request untaken;
    Index bytes_left = 0;
    Index number = 0;
    std::exception_ptr error;
  };

  Slot* oldest_untaken() {
    Slot* oldest = nullptr;
    for (Slot& slot : slots_) {
      if (slot.untaken.size() > 0 && (oldest == nullptr || slot.number < oldest->number)) oldest = &slot;
    }
    return oldest;
  }

  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      has_work_.wait(lock, [&] { return is_closed_ || oldest_untaken() != nullptr; });
      if (is_closed_) return;
      Slot& slot = *oldest_untaken();
      const Request block = slot.untaken.part({0, std::min(block_bytes_, slot.untaken.size())});
      slot.untaken = slot.untaken.part({block.size(), slot.untaken.size()});
      lock.unlock();
      std::exception_ptr error;
      try {
        file_.carry_out(block);
      } catch (const std::exception&) {
        error = std::current_exception();
      }
      lock.lock();
      if (error) slot.error = error;
      slot.bytes_left -= block.size();
      if (slot.bytes_left == 0) has_ended_.notify_one();
    }
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    has_work_.notify_all();
  }

  const ScratchFile& file_;
  Index block_bytes_;
  std::mutex mutex_;
  std::condition_variable has_work_, has_ended_;
  std::array<Slot, kSlots> slots_;
  Index started_ = 0;
  bool is_closed_ = false;
  std::vector<std::future<void>> threads_;  // last, since destroying them joins them
};

}  // namespace

std::unique_ptr<Queue> make_thread_queue(const ScratchFile& file, const Settings& settings) {
  return std::make_unique<ThreadQueue>(file, settings);
}

}  // namespace lockstep::aio
