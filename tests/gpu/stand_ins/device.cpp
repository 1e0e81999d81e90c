// The CUDA runtime.
#include "device.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "nvtx3/nvToolsExt.h"
#include "portable/runtime.hpp"

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names, and Kokkos's
namespace Kokkos {
void push_finalize_hook(std::function<void()> hook);
}

namespace lockstep::stand_in {
namespace {

using portable::runtime::captured;
using portable::runtime::Launches;

struct Queue {
  std::deque<std::function<void()>> work;
  Index done = 0;
  Index launches_awaited = 0;

  Index given() const { return done + std::ssize(work); }
  void run_until(Index count) {
    for (; done < count; ++done, work.pop_front()) work.front()();
  }
};

struct Mark {
  std::shared_ptr<Queue> queue;  // none on the stream of the kernels
  Index position = 0;
  Index launches = 0;
  bool hangs = false;
};

// The sizes of some blocks, by their addresses.
struct Blocks : std::map<const std::byte*, Index> {
  bool hold(const void* address, Index bytes) const {
    const auto* const start = static_cast<const std::byte*>(address);
    auto block = upper_bound(start);
    return block != begin() && (--block, start + bytes <= block->first + block->second);
  }
};

// One file, mapped where the program sees it and again where the libraries do. No address is used twice.
struct Device {
  static constexpr Index kAddresses = Index{1} << 38;
  static constexpr Index kPage = 4096;

  std::recursive_mutex mutex;
  int file = memfd_create("device", 0);
  std::byte* guarded = map(PROT_NONE);
  std::byte* open = map(PROT_READ | PROT_WRITE);
  Index used = 0;
  Index free = setting("STAND_IN_MEBIBYTES", 3800) << 20;
  Blocks allocations, pinned;
  Index launches = 0;
  Index fault_at = setting("STAND_IN_FAULT_AT", 0);
  bool has_met_hang = false;
  bool is_aborted = false;
  std::vector<bool> ranges;  // whether each is a kernel's

  std::byte* map(int access) const {
    require(ftruncate(file, kAddresses) == 0, "the stand-in needs a file in memory");
    return static_cast<std::byte*>(mmap(nullptr, kAddresses, access, MAP_SHARED | MAP_NORESERVE, file, 0));
  }
  void guard(bool is_guarded) const {
    mprotect(guarded, used, is_guarded ? PROT_NONE : PROT_READ | PROT_WRITE);
  }
  void zero(const void* address, Index bytes) const {
    fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              static_cast<const std::byte*>(address) - guarded, bytes);
  }
};

// It outlives the program's static objects.
Device& device() {
  static Device& only = *new Device;
  return only;
}

bool has_fault(std::string_view kind) {
  static const char* const fault = std::getenv("STAND_IN_FAULT");
  return fault != nullptr && fault == kind && device().launches >= device().fault_at;
}

bool hangs() { return !device().is_aborted && (has_fault("hang") || has_fault("network")); }
cudaError_t status() { return has_fault("kernel") ? cudaErrorIllegalAddress : cudaSuccess; }
void forbid_in_capture() { require(captured == nullptr, "a capture neither waits nor allocates"); }
void block() {
  forbid_in_capture();
  require(!hangs(), "a call blocks for ever on a device that hangs");
}

cudaStream_t stream_of_kernels() { return reinterpret_cast<cudaStream_t>(&device()); }
bool is_of_kernels(cudaStream_t stream) {
  require(stream != nullptr, "nothing goes to the default stream, which cannot be captured");
  return stream == stream_of_kernels();
}

void count_launch() {
  const std::scoped_lock lock(device().mutex);
  if (captured == nullptr && ++device().launches > device().fault_at + 1024) block();
}

std::shared_ptr<Queue>& queue_of(cudaStream_t stream) {
  return *reinterpret_cast<std::shared_ptr<Queue>*>(stream);
}
Mark& mark_of(cudaEvent_t event) { return *reinterpret_cast<Mark*>(event); }

void finish(cudaStream_t stream) {
  block();
  if (!is_of_kernels(stream)) queue_of(stream)->run_until(queue_of(stream)->given());
}

// As Kokkos's CUDA back end does.
void check_device_at_finalize() {
  Kokkos::push_finalize_hook(
      [] { require(status() == cudaSuccess, "Kokkos::finalize throws after a fault"); });
}

}  // namespace

void require(bool is_kept, std::string_view rule) {
  if (is_kept) return;
  std::fprintf(stderr, "broken rule: %.*s\n", static_cast<int>(rule.size()), rule.data());
  std::_Exit(3);
}

Index setting(const char* name, Index otherwise) {
  const char* const value = std::getenv(name);
  return value == nullptr ? otherwise : std::atoll(value);
}

int capability() { return static_cast<int>(setting("STAND_IN_CAPABILITY", 90)); }

bool has_network_error() { return has_fault("network") && device().has_met_hang; }
void end_hang() { device().is_aborted = true; }

std::byte* reach(const void* address, Index bytes, Index alignment) {
  if (bytes == 0) return nullptr;
  const std::scoped_lock lock(device().mutex);
  require(device().allocations.hold(address, bytes), "an operand lies in one allocation of the device");
  require(reinterpret_cast<std::uintptr_t>(address) % alignment == 0, "an operand is aligned as promised");
  return device().open + (static_cast<const std::byte*>(address) - device().guarded);
}

bool take_memory(Index bytes) {
  if (bytes > device().free) return false;
  device().free -= bytes;
  return true;
}

void launch(cudaStream_t stream, std::function<void()> work) {
  require(is_of_kernels(stream), "a library works on the stream of the kernels");
  count_launch();
  captured == nullptr ? work() : captured->push_back(std::move(work));
}

void enqueue_after_kernels(cudaStream_t stream, std::function<void()> work) {
  require(!is_of_kernels(stream) && queue_of(stream)->launches_awaited == device().launches,
          "a message waits for the kernels before it");
  queue_of(stream)->work.push_back(std::move(work));
}

}  // namespace lockstep::stand_in

using namespace lockstep;
using namespace lockstep::stand_in;

void nvtxRangePushA(const char* name) {
  device().ranges.push_back(std::string_view(name).starts_with("ops::"));
  if (!device().ranges.back()) return;
  count_launch();
  device().guard(false);
}

void nvtxRangePop() {
  if (device().ranges.back()) device().guard(true);
  device().ranges.pop_back();
}

cudaError_t cudaGetLastError() { return status(); }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorIllegalAddress ? "an illegal memory access was encountered" : "another error";
}
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaSetDevice(int number) { return number == 0 ? cudaSuccess : cudaErrorInvalidDevice; }

cudaError_t cudaGetDeviceCount(int* count) {
  check_device_at_finalize();
  return *count = 1, cudaSuccess;
}

// Each process has a GPU of its own.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*number*/) {
  *properties = {.name = "Stand-in"};
  properties->major = capability() / 10;
  properties->minor = capability() % 10;
  std::snprintf(properties->uuid.bytes, sizeof(properties->uuid.bytes), "%d", getpid());
  return status();
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return *free = *total = device().free, status();
}

cudaError_t cudaMalloc(void** address, std::size_t size) {
  const std::scoped_lock lock(device().mutex);
  const auto bytes = static_cast<Index>(size);
  forbid_in_capture();
  if (!take_memory(bytes)) return cudaErrorMemoryAllocation;
  *address = device().guarded + device().used;
  device().allocations[device().guarded + device().used] = bytes;
  device().used += round_up(bytes, Device::kPage) + Device::kPage;
  return status();
}

cudaError_t cudaFree(void* address) {
  const std::scoped_lock lock(device().mutex);
  block();
  const auto freed = device().allocations.extract(static_cast<std::byte*>(address));
  require(!freed.empty(), "only an allocation is freed");
  device().zero(address, round_up(freed.mapped(), Device::kPage));
  device().free += freed.mapped();
  return status();
}

cudaError_t cudaMallocHost(void** address, std::size_t size) {
  const std::scoped_lock lock(device().mutex);
  *address = ::operator new(size);
  device().pinned[static_cast<std::byte*>(*address)] = static_cast<Index>(size);
  return status();
}

cudaError_t cudaFreeHost(void* address) {
  const std::scoped_lock lock(device().mutex);
  device().pinned.erase(static_cast<std::byte*>(address));
  ::operator delete(address);
  return status();
}

cudaError_t cudaMemsetAsync(void* address, int value, std::size_t size, cudaStream_t stream) {
  std::byte* const to = reach(address, static_cast<Index>(size));
  launch(stream, [=] {
    value == 0 ? device().zero(address, static_cast<Index>(size)) : void(std::memset(to, value, size));
  });
  return status();
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const std::scoped_lock lock(device().mutex);
  const auto bytes = static_cast<Index>(size);
  const void* const host = kind == cudaMemcpyDeviceToHost ? to : from;
  const bool is_pageable = kind != cudaMemcpyDeviceToDevice && !device().pinned.hold(host, bytes);
  require(!is_of_kernels(stream) || kind != cudaMemcpyDeviceToHost || gettid() == getpid(),
          "a save's copies do not wait for the next step's kernels");
  if (kind != cudaMemcpyDeviceToHost) to = reach(to, bytes);
  if (kind != cudaMemcpyHostToDevice) from = reach(from, bytes);
  if (is_pageable) finish(stream);
  const auto copy = [=] { std::memcpy(to, from, size); };
  if (is_of_kernels(stream)) {
    launch(stream, copy);
  } else {
    is_pageable ? copy() : queue_of(stream)->work.push_back(copy);
  }
  return status();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return *lowest = *highest = 0, status();
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return *stream = stream_of_kernels(), status(); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  require(flags == cudaStreamNonBlocking, "a stream does not wait for the default one");
  *stream = reinterpret_cast<cudaStream_t>(new std::shared_ptr(std::make_shared<Queue>()));
  return status();
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return delete &queue_of(stream), status(); }
cudaError_t cudaStreamQuery(cudaStream_t /*stream*/) { return hangs() ? cudaErrorNotReady : status(); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::scoped_lock lock(device().mutex);
  finish(stream);
  return status();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const std::scoped_lock lock(device().mutex);
  const auto wait = [mark = mark_of(event)] {
    if (mark.queue && !hangs()) mark.queue->run_until(mark.position);
  };
  if (is_of_kernels(stream)) return wait(), status();
  Queue& queue = *queue_of(stream);
  queue.work.emplace_back(wait);
  queue.launches_awaited = std::max(queue.launches_awaited, mark_of(event).launches);
  return status();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = reinterpret_cast<cudaEvent_t>(new Mark);
  return status();
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete &mark_of(event), status(); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::scoped_lock lock(device().mutex);
  forbid_in_capture();
  mark_of(event) = is_of_kernels(stream) ? Mark{nullptr, 0, device().launches, hangs()}
                                         : Mark{queue_of(stream), queue_of(stream)->given(),
                                                queue_of(stream)->launches_awaited, hangs()};
  return status();
}

// Each question gets one piece of work done, and the answer is no.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::scoped_lock lock(device().mutex);
  const Mark& mark = mark_of(event);
  if (status() != cudaSuccess) return status();
  const bool is_behind = mark.queue && mark.queue->done < mark.position;
  if (hangs() && (mark.hangs || is_behind)) return device().has_met_hang = true, cudaErrorNotReady;
  if (is_behind) mark.queue->run_until(mark.queue->done + 1);
  return is_behind ? cudaErrorNotReady : cudaSuccess;
}

// A graph is the launches with the arguments that they had.
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  require(is_of_kernels(stream) && captured == nullptr, "one capture at a time, of the kernels");
  return captured = new Launches, status();
}

cudaError_t cudaStreamEndCapture(cudaStream_t /*stream*/, cudaGraph_t* graph) {
  return *graph = reinterpret_cast<cudaGraph_t>(std::exchange(captured, nullptr)), status();
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *executable = reinterpret_cast<cudaGraphExec_t>(new Launches(*reinterpret_cast<Launches*>(graph)));
  return status();
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return delete reinterpret_cast<Launches*>(graph), status();
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return delete reinterpret_cast<Launches*>(executable), status();
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (has_fault("graph")) return cudaErrorLaunchFailure;
  launch(stream, [=] {
    device().guard(false);
    for (const auto& kernel : *reinterpret_cast<Launches*>(executable)) kernel();
    device().guard(true);
  });
  return status();
}
// NOLINTEND(readability-identifier-naming)
