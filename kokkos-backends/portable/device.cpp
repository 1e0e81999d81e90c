#include "ops/device.hpp"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <exception>
#include <stdexcept>

#include "core/stopwatch.hpp"
#include "portable/launch.hpp"

#ifdef KOKKOS_ENABLE_OPENMP
#include <omp.h>
#endif

namespace lockstep::ops {
namespace {

using portable::Exec;
using portable::kOnHost;

constexpr Index kHugePage = Index{2} << 20;
constexpr Index kPage = 4096;

// Denormals cost a hundred cycles each on some processors. The mode belongs to a thread, and the bits would
// depend on the thread count if only some had it.
void flush_denormals_on_this_thread() {
#if defined(__x86_64__)
  constexpr unsigned kFlushResults = 0x8000;
  constexpr unsigned kFlushInputs = 0x0040;
  unsigned control = 0;
  asm volatile("stmxcsr %0" : "=m"(control));
  control |= kFlushResults | kFlushInputs;
  asm volatile("ldmxcsr %0" : : "m"(control));
#endif
}

// Runs `work` on pieces of [0, bytes), divided among the host's threads as the flat kernels divide theirs.
template <class Work>
void on_host_threads(const char* label, Index bytes, const Work& work) {
  constexpr Index kPiece = 16 * kPage;
  if (bytes <= kPiece) return work(Range{0, bytes});
  using Policy = Kokkos::RangePolicy<Kokkos::DefaultHostExecutionSpace, Kokkos::IndexType<Index>>;
  Kokkos::parallel_for(label, Policy(0, ceil_div(bytes, kPiece)),
                       [&](Index piece) { work(piece_of(bytes, kPiece, piece)); });
}

template <class Space, class Byte>
auto byte_view(Byte* data, Index bytes) {
  using Char = std::conditional_t<std::is_const_v<Byte>, const char, char>;
  return Kokkos::View<Char*, Space, Kokkos::MemoryTraits<Kokkos::Unmanaged>>(reinterpret_cast<Char*>(data),
                                                                             bytes);
}

}  // namespace

Device::Device(int threads) {
  // Kokkos 4 replaced the settings class; the command line is common to all versions but for this name.
  std::string program = "lockstep";
  std::string count =
      (KOKKOS_VERSION >= 30700 ? "--kokkos-num-threads=" : "--kokkos-threads=") + std::to_string(threads);
  std::string quiet = "--kokkos-disable-warnings";
  std::array<char*, 4> words = {program.data(), count.data(), quiet.data(), nullptr};
  int word_count = 3;
  Kokkos::initialize(word_count, words.data());
#ifdef KOKKOS_ENABLE_OPENMP
  omp_set_dynamic(0);
#pragma omp parallel num_threads(thread_count())
#endif
  flush_denormals_on_this_thread();
}

Device::~Device() { Kokkos::finalize(); }

int thread_count() { return Kokkos::DefaultHostExecutionSpace().concurrency(); }

std::string backend_version() {
  return "Kokkos " + std::to_string(KOKKOS_VERSION / 10000) + "." +
         std::to_string(KOKKOS_VERSION / 100 % 100) + "." + std::to_string(KOKKOS_VERSION % 100) + " " +
         Exec::name();
}

double measure_bandwidth() {
  // No power of two, which would put all four vectors in the same cache sets.
  constexpr Index kRun = 4112;
  constexpr Index kRuns = 16'321;
  constexpr Index kLength = kRun * kRuns;
  const Allocation allocation("ops::bandwidth", 4 * kLength * Index{sizeof(float)});
  float* const vectors = vector_of<float>(allocation.memory()).data;
  double fastest = 0;
  for (int repeat = 0; repeat < 7; ++repeat) {
    const Stopwatch watch;
    Kokkos::parallel_for(
        "ops::bandwidth", portable::teams(kRuns), KOKKOS_LAMBDA(const portable::Team& team) {
          float* const a = vectors + team.league_rank() * kRun;
          portable::team_for(team, kRun, [&](Index i) {
            const float term = a[i];
            for (int vector = 1; vector < 4; ++vector) a[vector * kLength + i] += term;
          });
        });
    Kokkos::fence();
    fastest = std::max(fastest, 7.0 * kLength * sizeof(float) / watch.seconds());
  }
  return fastest;
}

std::vector<int> usable_processors() {
  std::vector<int> processors;
#ifdef KOKKOS_ENABLE_OPENMP
  for (int place = 0; place < omp_get_num_places(); ++place) {
    const std::size_t known = processors.size();
    processors.resize(known + omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, processors.data() + known);
  }
  if (!processors.empty()) return processors;
#endif
  std::array<cpu_set_t, 8> mask{};  // 8192 processors
  if (sched_getaffinity(0, sizeof(mask), mask.data()) != 0) return {0};
  for (int processor = 0; processor < static_cast<int>(8 * sizeof(mask)); ++processor) {
    if (CPU_ISSET_S(processor, sizeof(mask), mask.data())) processors.push_back(processor);
  }
  return processors;
}

void run_on_host_threads(const char* label, Index tasks, const std::function<void(Index)>& work) {
  std::vector<std::exception_ptr> errors(tasks);
  using Policy = Kokkos::RangePolicy<Kokkos::DefaultHostExecutionSpace, Kokkos::IndexType<Index>>;
  Kokkos::parallel_for(label, Policy(0, tasks, Kokkos::ChunkSize(1)), [&](Index task) {
    try {
      work(task);
    } catch (...) {
      errors[task] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

Allocation::Allocation(const char* label, Index bytes) {
  if (bytes == 0) return;
  const Index alignment = kOnHost && bytes >= kHugePage ? kHugePage : kPage;
  try {
    block_ = Kokkos::kokkos_malloc<Exec::memory_space>(label, bytes + alignment);
  } catch (const std::exception&) {
    throw std::runtime_error("cannot allocate " + std::to_string(bytes) + " bytes for " + label +
                             "; check the job's memory limit and `ulimit -v`");
  }
  const auto address = static_cast<Index>(reinterpret_cast<std::uintptr_t>(block_));
  memory_ = {static_cast<std::byte*>(block_) + (round_up(address, alignment) - address), bytes};
  if (kOnHost) {
    if (alignment == kHugePage) madvise(memory_.data, bytes, MADV_HUGEPAGE);
    // A page lies in the memory of the socket that touches it first.
    on_host_threads("ops::allocate", bytes,
                    [&](Range part) { std::memset(memory_.data + part.begin, 0, part.size()); });
  } else {
    Kokkos::deep_copy(byte_view<Exec::memory_space>(memory_.data, bytes), 0);
  }
}

Allocation::~Allocation() {
  if (block_ != nullptr) Kokkos::kokkos_free<Exec::memory_space>(block_);
}

void copy(Vector<const std::byte> from, Memory to) {
  if (kOnHost) {
    on_host_threads("ops::copy", from.size, [&](Range part) {
      std::memcpy(to.data + part.begin, from.data + part.begin, part.size());
    });
  } else {
    Kokkos::deep_copy(Exec(), byte_view<Exec::memory_space>(to.data, to.size),
                      byte_view<Exec::memory_space>(from.data, from.size));
  }
}

// On the host, deep_copy would start the OpenMP team, which only the main thread may do.
void copy_bytes_to_host(const void* from, void* host, Index bytes) {
  if (bytes == 0) return;
  if (kOnHost) {
    std::memcpy(host, from, bytes);
  } else {
    Kokkos::deep_copy(byte_view<Kokkos::HostSpace>(host, bytes), byte_view<Exec::memory_space>(from, bytes));
  }
}

void copy_bytes_to_device(const void* host, void* to, Index bytes) {
  if (bytes == 0) return;
  if (kOnHost) {
    std::memcpy(to, host, bytes);
  } else {
    Kokkos::deep_copy(byte_view<Exec::memory_space>(to, bytes), byte_view<Kokkos::HostSpace>(host, bytes));
  }
}

}  // namespace lockstep::ops
