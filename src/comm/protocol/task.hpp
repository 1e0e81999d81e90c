#pragma once

#include <coroutine>
#include <cstddef>
#include <memory_resource>
#include <utility>

namespace lockstep::comm {

// One rank's part in a collective, written as straight-line code that gives way where it would have to wait:
//   while (!ready()) co_await kYield;
class Task {
 public:
  struct promise_type {  // NOLINT(readability-identifier-naming): the language's name
    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() const noexcept { return {}; }
    std::suspend_always final_suspend() const noexcept { return {}; }
    void return_void() const {}
    void unhandled_exception() const { throw; }

    // Frames are used again, so that a step allocates nothing.
    static void* operator new(std::size_t bytes) { return frames().allocate(bytes); }
    static void operator delete(void* frame, std::size_t bytes) { frames().deallocate(frame, bytes); }
  };

  // The default one has ended.
  Task() = default;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  bool has_ended() const { return !handle_ || handle_.done(); }
  // Runs it as far as it can go, and tells whether that was to the end.
  bool advance() {
    if (!has_ended()) handle_.resume();
    return has_ended();
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;

  explicit Task(Handle handle) : handle_(handle) {}

  static std::pmr::memory_resource& frames() {
    thread_local std::pmr::unsynchronized_pool_resource pool;
    return pool;
  }

  Handle handle_;
};

inline constexpr std::suspend_always kYield;

}  // namespace lockstep::comm
