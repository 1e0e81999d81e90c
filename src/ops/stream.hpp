#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "core/view.hpp"

// Work that runs beside the host. On a CPU, kernels are done when their call returns, while every other
// stream puts its work off until an event asks for it: a missing wait spoils the result there too.
namespace lockstep::ops {

class Event;

// Carries out what it is given, in that order. No call waits.
class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  ~Stream();

  // The one that all kernels are launched on.
  static const Stream& of_kernels();

  // What is given from now on waits for the event, as it was last recorded.
  void wait(const Event& event) const;

  // The host's side must be pinned, and be left alone until an event says that the copy is done.
  void copy_to_host(Vector<const std::byte> from, std::span<std::byte> host) const;
  void copy_to_device(std::span<const std::byte> host, Memory to) const;

  // A cudaStream_t, for the libraries.
  void* handle() const { return handle_; }

 private:
  explicit Stream(void* borrowed) : handle_(borrowed), owned_(false) {}

  void* handle_ = nullptr;
  bool owned_ = true;
};

// A point in a stream.
class Event {
 public:
  Event();
  Event(const Event&) = delete;
  ~Event();

  void record(const Stream& stream);
  // Whether all that the stream had been given is done. Throws if the device has failed.
  bool done() const;

 private:
  friend Stream;

  void* handle_ = nullptr;
};

void wait_for_kernels();

void* allocate_pinned(std::size_t bytes);
void free_pinned(void* memory) noexcept;

// Host memory that a device can reach by itself.
template <class T>
struct PinnedAllocator {
  using value_type = T;  // NOLINT(readability-identifier-naming): the library's name

  T* allocate(std::size_t count) { return static_cast<T*>(allocate_pinned(count * sizeof(T))); }
  void deallocate(T* memory, std::size_t /*count*/) noexcept { free_pinned(memory); }
  bool operator==(const PinnedAllocator&) const = default;
};

template <class T>
using PinnedVector = std::vector<T, PinnedAllocator<T>>;

}  // namespace lockstep::ops
