#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "core/stopwatch.hpp"
#include "core/view.hpp"

// Where kernels run, and the memory that they work in.
namespace lockstep::ops {

// Starts Kokkos. One per process, alive while any kernel or Allocation is.
class Device {
 public:
  explicit Device(int threads);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();
};

// The first and the last of these three need a Device.
int thread_count();
std::string backend_version();
// Bytes a second, read and written, of a loop over vectors far larger than the caches. It takes 1 GiB.
double measure_bandwidth();

// The processors of each place to which OpenMP binds threads; none if it does not.
std::vector<std::vector<int>> openmp_places();

// Calls work(thread) once on each of the host's threads. It must not throw.
void on_each_host_thread(const std::function<void(int)>& work);

// Calls work(task) for each task below `tasks`, on the host's threads, and throws what one of them threw.
void run_on_host_threads(const char* label, Index tasks, const std::function<void(Index)>& work);

// Zeroed memory, on huge pages where the system grants them.
class Allocation {
 public:
  Allocation(const char* label, Index bytes);
  Allocation(Allocation&& other) noexcept
      : block_(std::exchange(other.block_, nullptr)), memory_(other.memory_) {}
  Allocation& operator=(Allocation&&) = delete;
  ~Allocation();

  Memory memory() const { return memory_; }

 private:
  void* block_ = nullptr;
  Memory memory_;
};

// Copies within the device's memory, on all threads.
void copy(Vector<const std::byte> from, Memory to);

// These wait for the kernels before them. Any thread may call them.
void copy_bytes_to_host(const void* from, void* host, Index bytes);
void copy_bytes_to_device(const void* host, void* to, Index bytes);

template <class T>
void copy_to_host(Vector<T> from, std::remove_const_t<T>* host) {
  copy_bytes_to_host(from.data, host, from.size * Index{sizeof(T)});
}

template <class T>
void copy_to_device(const T* host, Vector<T> to) {
  copy_bytes_to_device(host, to.data, to.size * Index{sizeof(T)});
}

// Names what is launched while it lives: an NVTX range on a GPU, and a Kokkos Tools region on a CPU. If
// LOCKSTEP_PROFILE is set, it also waits for the device at both ends, and the process prints the times when
// it ends. Only for the main thread.
class Region {
 public:
  // `name` must last as long as the process.
  explicit Region(const char* name);
  Region(const Region&) = delete;
  ~Region();

 private:
  const char* name_;
  Stopwatch watch_;
};

}  // namespace lockstep::ops
