#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <limits>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "core/index.hpp"

namespace lockstep::text::jinja {

// The renderer puts the template's line before the message.
template <class... Values>
[[noreturn]] void fail(fmt::format_string<Values...> format, Values&&... values) {
  throw InputError(fmt::format(format, std::forward<Values>(values)...));
}

struct Limits {
  Index steps;  // one is an operation, an item of a list, or 16 bytes of a string
  Index bytes;  // held at once, the output among them
};

// Holds the calling thread to limits while it lives. It is not passed around, so that every string and list
// can be counted where it is allocated.
class Budget {
 public:
  explicit Budget(Limits limits) { remaining = limits; }
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget() { remaining = kUnlimited; }

  static void spend(Index steps) {
    remaining.steps -= steps;
    if (remaining.steps < 0) fail("it takes too many steps for a chat of this size");
  }
  static void scan(std::size_t bytes) { spend(static_cast<Index>(bytes / 16) + 1); }

  static void hold(std::size_t bytes) {
    if (std::cmp_greater(bytes, remaining.bytes)) fail("it takes too much memory for a chat of this size");
    scan(bytes);
    remaining.bytes -= static_cast<Index>(bytes);
  }
  static void release(std::size_t bytes) { remaining.bytes += static_cast<Index>(bytes); }

 private:
  static constexpr Limits kUnlimited = {std::numeric_limits<Index>::max() / 2,
                                        std::numeric_limits<Index>::max() / 2};
  static constinit inline thread_local Limits remaining = kUnlimited;
};

template <class T>
struct CountingAllocator {
  using value_type = T;

  CountingAllocator() = default;
  template <class Other>
  CountingAllocator(const CountingAllocator<Other>&) {}

  T* allocate(std::size_t count) {
    Budget::hold(count * sizeof(T));
    return std::allocator<T>().allocate(count);
  }
  void deallocate(T* memory, std::size_t count) {
    Budget::release(count * sizeof(T));
    std::allocator<T>().deallocate(memory, count);
  }
  bool operator==(const CountingAllocator&) const = default;
};

template <class T>
using Vector = std::vector<T, CountingAllocator<T>>;

template <class T>
std::shared_ptr<T> share(T value) {
  return std::allocate_shared<T>(CountingAllocator<T>(), std::move(value));
}

}  // namespace lockstep::text::jinja
