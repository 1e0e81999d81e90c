// The GPU, its memory and its streams.
#include "cuda/runtime.hpp"

#include <fmt/core.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>
#include <memory>
#include <optional>
#include <stdexcept>

#include "core/quantity.hpp"
#include "ops/device.hpp"
#include "ops/gpu.hpp"
#include "ops/graph.hpp"
#include "ops/waiting.hpp"
#include "portable/runtime.hpp"

namespace lockstep {
namespace {

int chosen_device = 0;
bool is_capturing = false;
Index held_bytes = 0;
Index most_held_bytes = 0;

cudaEvent_t event_of(void* handle) { return static_cast<cudaEvent_t>(handle); }

// Of a thread that has called copy_beside_kernels.
thread_local std::optional<ops::Stream> own_stream;

// A copy of memory that is not pinned blocks, so it is given to a stream that has nothing else to do.
void copy_and_wait(const void* from, void* to, Index bytes, cudaMemcpyKind kind) {
  if (bytes == 0) return;
  cuda::check(cudaSetDevice(chosen_device));  // a new thread starts on device 0
  if (!own_stream) ops::wait_for_kernels();
  cudaStream_t stream = own_stream ? cuda::stream_of(*own_stream) : cuda::kernel_stream();
  cuda::check(cudaMemcpyAsync(to, from, bytes, kind, stream));
  cuda::check(cudaStreamSynchronize(stream));
}

// Once about a thousand launches are pending, the next one blocks, and a hang would go unseen. So the host
// waits where it can watch, at a distance that never leaves the GPU idle.
void limit_pending_launches() {
  constexpr Index kRangesPerMark = 32;
  static std::array<ops::Event, 4> marks;
  static Index ranges = 0;
  if (ops::wait_for_device == nullptr || is_capturing || ++ranges % kRangesPerMark != 0) return;
  ops::Event& oldest = marks[ranges / kRangesPerMark % marks.size()];
  ops::wait_for_device(oldest);
  oldest.record(ops::Stream::of_kernels());
}

// Freeing waits for the device. After an error the process is ending, and a message that the device is
// waiting for may never come.
bool may_free() { return std::uncaught_exceptions() == 0; }

}  // namespace

void cuda::fail(const char* library, const std::string& problem, std::source_location place) {
  const std::string_view file = place.file_name();
  throw std::runtime_error(fmt::format("{} failed on GPU {}: {} ({}:{})", library, chosen_device, problem,
                                       file.substr(file.rfind('/') + 1), place.line()));
}

void cuda::check(cudaError_t status, std::source_location place) {
  if (status != cudaSuccess) fail("CUDA", cudaGetErrorString(status), place);
}

namespace portable::runtime {

int device_number() { return chosen_device; }

void* kernel_stream() { return ops::Stream::of_kernels().handle(); }

bool has_failed() {
  const cudaError_t status = cudaStreamQuery(cuda::kernel_stream());
  cudaGetLastError();
  return status != cudaSuccess && status != cudaErrorNotReady;
}

void begin_range(const char* name) {
  limit_pending_launches();
  nvtxRangePushA(name);
}

void end_range() { nvtxRangePop(); }

}  // namespace portable::runtime

namespace ops {

bool is_gpu_program() { return true; }

std::vector<std::string> visible_gpus() {
  int visible = 0;
  cuda::check(cudaGetDeviceCount(&visible));  // no GPU is an error
  std::vector<std::string> addresses;
  for (int number = 0; number < visible; ++number) {
    cudaDeviceProp properties{};
    cuda::check(cudaGetDeviceProperties(&properties, number));
    addresses.push_back(fmt::format("{:04x}:{:02x}:{:02x}.0", properties.pciDomainID, properties.pciBusID,
                                    properties.pciDeviceID));
  }
  return addresses;
}

void choose_gpu(int number) {
  chosen_device = number;
  cuda::check(cudaSetDevice(chosen_device));
}

std::optional<Gpu> gpu() {
  cudaDeviceProp properties{};
  cuda::check(cudaGetDeviceProperties(&properties, chosen_device));
  std::size_t free = 0;
  std::size_t total = 0;
  cuda::check(cudaMemGetInfo(&free, &total));
  Gpu found{.number = chosen_device,
            .name = properties.name,
            .capability = properties.major * 10 + properties.minor,
            .free_bytes = static_cast<Index>(free)};
  static_assert(sizeof(found.id) == sizeof(properties.uuid));
  std::memcpy(found.id.data(), &properties.uuid, sizeof(found.id));
  return found;
}

Index peak_device_bytes() { return most_held_bytes; }
void restart_peak_device_bytes() { most_held_bytes = held_bytes; }

Allocation::Allocation(const char* label, Index bytes) {
  if (bytes == 0) return;
  const cudaError_t status = cudaMalloc(&block_, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // or the next launch would be blamed
    throw std::runtime_error(fmt::format(
        "cannot allocate {} for {} on GPU {}, where {} is free; see whether another process uses it",
        format_bytes(bytes), label, chosen_device, format_bytes(gpu()->free_bytes)));
  }
  cuda::check(status);
  memory_ = {static_cast<std::byte*>(block_), bytes};
  held_bytes += bytes;
  most_held_bytes = std::max(most_held_bytes, held_bytes);
  cuda::check(cudaMemsetAsync(block_, 0, bytes, cuda::kernel_stream()));
}

Allocation::~Allocation() {
  if (block_ == nullptr || !may_free()) return;
  cudaFree(block_);
  held_bytes -= memory_.size;
}

void* allocate_pinned(std::size_t bytes) {
  void* memory = nullptr;
  cuda::check(cudaMallocHost(&memory, bytes));
  return memory;
}

void free_pinned(void* memory) noexcept {
  if (may_free()) cudaFreeHost(memory);
}

void copy(Vector<const std::byte> from, Memory to) {
  if (from.empty()) return;
  cuda::check(
      cudaMemcpyAsync(to.data, from.data, from.size, cudaMemcpyDeviceToDevice, cuda::kernel_stream()));
}

void copy_bytes_to_host(const void* from, void* host, Index bytes) {
  copy_and_wait(from, host, bytes, cudaMemcpyDeviceToHost);
}

void copy_bytes_to_device(const void* host, void* to, Index bytes) {
  copy_and_wait(host, to, bytes, cudaMemcpyHostToDevice);
}

// Kokkos does not ask whether a launch was accepted.
void wait_for_kernels() {
  ++host_transfers;
  cuda::check(cudaGetLastError());
  if (wait_for_device == nullptr) return cuda::check(cudaStreamSynchronize(cuda::kernel_stream()));
  Event launched;
  launched.record(Stream::of_kernels());
  wait_for_device(launched);
}

std::function<void()> capture(const std::function<void()>& launch) {
  cuda::check(cudaStreamBeginCapture(cuda::kernel_stream(), cudaStreamCaptureModeThreadLocal));
  is_capturing = true;
  std::exception_ptr error;
  try {
    launch();
  } catch (...) {
    error = std::current_exception();
  }
  is_capturing = false;
  cudaGraph_t graph = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(cuda::kernel_stream(), &graph);
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> captured(graph, cudaGraphDestroy);
  if (error) std::rethrow_exception(error);
  cuda::check(ended);
  cudaGraphExec_t executable = nullptr;
  cuda::check(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  return [owner = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
    cuda::check(cudaGraphLaunch(owner.get(), cuda::kernel_stream()));
  };
}

void copy_beside_kernels() {
  cuda::check(cudaSetDevice(chosen_device));
  Event launched;
  launched.record(Stream::of_kernels());
  own_stream.emplace().wait(launched);
}

// It must not wait for the default stream, which waits for that of the kernels. Its own kernels are few and
// others wait for them, so they go first.
Stream::Stream() {
  int lowest = 0;
  int highest = 0;
  cuda::check(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
  cudaStream_t stream = nullptr;
  cuda::check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest));
  handle_ = stream;
}

Stream::~Stream() {
  if (owned_) cudaStreamDestroy(cuda::stream_of(*this));
}

// Not the default stream, which Kokkos 3 would take: that one cannot be captured.
const Stream& Stream::of_kernels() {
  static const Stream stream([] {
    cudaStream_t created = nullptr;
    cuda::check(cudaStreamCreate(&created));
    return created;
  }());
  return stream;
}

void Stream::wait(const Event& event) const {
  cuda::check(cudaStreamWaitEvent(cuda::stream_of(*this), event_of(event.handle_), 0));
}

void Stream::copy_to_host(Vector<const std::byte> from, std::span<std::byte> host) const {
  ++host_transfers;
  if (from.empty()) return;
  cuda::check(
      cudaMemcpyAsync(host.data(), from.data, from.size, cudaMemcpyDeviceToHost, cuda::stream_of(*this)));
}

void Stream::copy_to_device(std::span<const std::byte> host, Memory to) const {
  ++host_transfers;
  if (to.empty()) return;
  cuda::check(cudaMemcpyAsync(to.data, host.data(), to.size, cudaMemcpyHostToDevice, cuda::stream_of(*this)));
}

Event::Event() {
  cudaEvent_t event = nullptr;
  cuda::check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  handle_ = event;
}

Event::~Event() { cudaEventDestroy(event_of(handle_)); }

void Event::record(const Stream& stream) {
  cuda::check(cudaGetLastError());
  cuda::check(cudaEventRecord(event_of(handle_), cuda::stream_of(stream)));
}

bool Event::done() const {
  const cudaError_t status = cudaEventQuery(event_of(handle_));
  if (status != cudaErrorNotReady) {
    cuda::check(status);
    return true;
  }
  // Some versions remember that answer as an error.
  if (const cudaError_t last = cudaGetLastError(); last != cudaErrorNotReady) cuda::check(last);
  return false;
}

}  // namespace ops
}  // namespace lockstep
