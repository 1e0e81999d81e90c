// The device's memory, where the device is the CPU.
#include <sys/mman.h>

#include <Kokkos_Core.hpp>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "ops/device.hpp"

namespace lockstep::ops {
namespace {

constexpr Index kHugePage = Index{2} << 20;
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
  // A page lies in the memory of the socket that touches it first.
  on_host_threads("ops::allocate", bytes,
                  [&](Range part) { std::memset(memory_.data + part.begin, 0, part.size()); });
}

Allocation::~Allocation() {
  if (block_ != nullptr) Kokkos::kokkos_free<Kokkos::HostSpace>(block_);
}

void copy(Vector<const std::byte> from, Memory to) {
  on_host_threads("ops::copy", from.size, [&](Range part) {
    std::memcpy(to.data + part.begin, from.data + part.begin, part.size());
  });
}

// Not on all threads: only the main thread may start the OpenMP team.
void copy_bytes_to_host(const void* from, void* host, Index bytes) {
  if (bytes > 0) std::memcpy(host, from, bytes);
}

void copy_bytes_to_device(const void* host, void* to, Index bytes) {
  if (bytes > 0) std::memcpy(to, host, bytes);
}

}  // namespace lockstep::ops
