// The CPU program's device memory and streams, and its answers about GPUs.
#include <sys/mman.h>

#include <Kokkos_Core.hpp>
#include <cstdint>
#include <cstring>
#include <new>
#include <stdexcept>
#include <vector>

#include "core/numa.hpp"
#include "ops/device.hpp"
#include "ops/gpu.hpp"
#include "ops/graph.hpp"
#include "ops/waiting.hpp"
#include "portable/library_kernels.hpp"
#include "portable/runtime.hpp"

namespace lockstep::portable::runtime {

int device_number() { return 0; }
bool has_failed() { return false; }
std::string library_versions() { return {}; }

void begin_range(const char* name) { Kokkos::Profiling::pushRegion(name); }
void end_range() { Kokkos::Profiling::popRegion(); }

}  // namespace lockstep::portable::runtime

namespace lockstep::ops {
namespace {

constexpr Index kPage = 4096;

// Runs `work` on pieces of [0, bytes), divided among the host's threads as the flat kernels divide theirs.
template <class Work>
void on_host_threads(const char* label, Index bytes, const Work& work) {
  constexpr Index kPiece = 16 * kPage;
  if (bytes <= kPiece) return work(Range{0, bytes});
  using Policy = Kokkos::RangePolicy<Kokkos::DefaultHostExecutionSpace, Kokkos::IndexType<Index>>;
  Kokkos::parallel_for(label, Policy(0, ceil_div(bytes, kPiece)),
                       [&](Index piece) { work(piece_of(bytes, kPiece, piece)); });
}

struct Copy {
  const std::byte* from;
  std::byte* to;
  Index bytes;
};

// The stream of the kernels has none.
struct DeferredCopies {
  std::vector<Copy> copies;
  Index done = 0;
};

struct StreamPosition {
  DeferredCopies* deferred = nullptr;
  Index copies = 0;
};

void carry_out(const Copy& copy) { copy_bytes_to_host(copy.from, copy.to, copy.bytes); }

void give(void* stream, const Copy& copy) {
  stream == nullptr ? carry_out(copy) : static_cast<DeferredCopies*>(stream)->copies.push_back(copy);
}

}  // namespace

Allocation::Allocation(const char* label, Index bytes) {
  if (bytes == 0) return;
  const Index alignment = bytes >= kHugePage ? kHugePage : kPage;
  try {
    block_ = Kokkos::kokkos_malloc<Kokkos::HostSpace>(label, bytes + alignment);
  } catch (const std::exception&) {
    throw std::runtime_error("cannot allocate " + std::to_string(bytes) + " bytes for " + label +
                             "; check the job's memory limit and `ulimit -v`");
  }
  const auto address = static_cast<Index>(reinterpret_cast<std::uintptr_t>(block_));
  memory_ = {static_cast<std::byte*>(block_) + (round_up(address, alignment) - address), bytes};
  if (alignment == kHugePage) madvise(memory_.data, bytes, MADV_HUGEPAGE);
  const auto zero = [&](Range part) { std::memset(memory_.data + part.begin, 0, part.size()); };
  const Domains domains = domains_of_this_rank();
  if (domains.count() > 1) {
    first_touch({0, bytes}, interleave({&domains, 1}, 0), zero);
  } else {
    on_host_threads("ops::allocate", bytes, zero);
  }
}

Allocation::~Allocation() {
  if (block_ != nullptr) Kokkos::kokkos_free<Kokkos::HostSpace>(block_);
}

void copy(Vector<const std::byte> from, Memory to) {
  if (portable::runtime::captured != nullptr)
    return portable::runtime::captured->push_back([=] { copy(from, to); });
  on_host_threads("ops::copy", from.size, [&](Range part) {
    std::memcpy(to.data + part.begin, from.data + part.begin, part.size());
  });
}

// Not on all threads: only the main thread may start the OpenMP team.
void copy_bytes_to_host(const void* from, void* host, Index bytes) {
  ++host_transfers;
  if (bytes > 0) std::memcpy(host, from, bytes);
}

void copy_bytes_to_device(const void* host, void* to, Index bytes) {
  ++host_transfers;
  if (bytes > 0) std::memcpy(to, host, bytes);
}

Stream::Stream() : handle_(new DeferredCopies) {}
Stream::~Stream() {
  if (owned_) delete static_cast<DeferredCopies*>(handle_);
}

const Stream& Stream::of_kernels() {
  static const Stream stream(nullptr);
  return stream;
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static)
void Stream::wait(const Event& event) const {
  while (!event.done()) continue;
}

void Stream::copy_to_host(Vector<const std::byte> from, std::span<std::byte> host) const {
  give(handle_, {from.data, host.data(), from.size});
}

void Stream::copy_to_device(std::span<const std::byte> host, Memory to) const {
  give(handle_, {host.data(), to.data, to.size});
}

Event::Event() : handle_(new StreamPosition) {}
Event::~Event() { delete static_cast<StreamPosition*>(handle_); }

void Event::record(const Stream& stream) {
  auto* const deferred = static_cast<DeferredCopies*>(stream.handle());
  *static_cast<StreamPosition*>(handle_) = {deferred,
                                            deferred ? deferred->done + std::ssize(deferred->copies) : 0};
}

// Each question gets one copy done, and the answer is no.
bool Event::done() const {
  const auto [deferred, copies] = *static_cast<const StreamPosition*>(handle_);
  if (deferred == nullptr || deferred->done >= copies) return true;
  carry_out(deferred->copies.front());
  deferred->copies.erase(deferred->copies.begin());
  ++deferred->done;
  return false;
}

void wait_for_kernels() { ++host_transfers; }

std::function<void()> capture(const std::function<void()>& launch) {
  portable::runtime::Launches launches;
  portable::runtime::captured = &launches;
  try {
    launch();
  } catch (...) {
    portable::runtime::captured = nullptr;
    throw;
  }
  portable::runtime::captured = nullptr;
  return [launches] {
    for (const auto& kernel : launches) kernel();
  };
}

void* allocate_pinned(std::size_t bytes) { return ::operator new(bytes); }
void free_pinned(void* memory) noexcept { ::operator delete(memory); }

std::vector<std::string> visible_gpus() { return {}; }
void choose_gpu(int /*number*/) {}
void copy_beside_kernels() {}
bool is_gpu_program() { return false; }
std::optional<Gpu> gpu() { return std::nullopt; }
Index peak_device_bytes() { return 0; }
void restart_peak_device_bytes() {}

std::unique_ptr<Kernels> make_gpu_kernels(Precision /*precision*/, bool /*reproducible*/,
                                          const std::function<void(const std::string&)>& /*on_fallback*/) {
  return std::make_unique<portable::LibraryKernels>();
}

}  // namespace lockstep::ops
