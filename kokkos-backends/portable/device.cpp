#include "ops/device.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <exception>
#include <mutex>

#include "core/stopwatch.hpp"
#include "portable/launch.hpp"
#include "portable/runtime.hpp"

#ifdef KOKKOS_ENABLE_OPENMP
#include <omp.h>
#endif

namespace lockstep::ops {
namespace {

using portable::Exec;

// No smart pointer: after a GPU's fault it must not be destroyed.
const Exec* instance = nullptr;

// IEEE 754's denormals are the one rule that all processors have: RISC-V and POWER cannot flush them, and x86
// and Arm flush different ones. A library or a compiler's start-up code may have turned flushing on.
// Denormals are slow on some processors, so the kernels round moments, probabilities and decays to zero
// before those get there.
void keep_denormals_on_this_thread() {
#if defined(__x86_64__)
  constexpr unsigned kFlushResults = 0x8000;
  constexpr unsigned kFlushInputs = 0x0040;
  unsigned control = 0;
  asm volatile("stmxcsr %0" : "=m"(control));
  control &= ~(kFlushResults | kFlushInputs);
  asm volatile("ldmxcsr %0" : : "m"(control));
#elif defined(__aarch64__)
  constexpr std::uint64_t kFlush = 1 << 24;
  std::uint64_t control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"(control & ~kFlush));
#endif
}

}  // namespace

Device::Device(int threads) {
  // Kokkos 4 replaced the settings class; the command line is common to all versions but for this name.
  std::string program = "lockstep";
  std::string count =
      (KOKKOS_VERSION >= 30700 ? "--kokkos-num-threads=" : "--kokkos-threads=") + std::to_string(threads);
  std::string quiet = "--kokkos-disable-warnings";
  std::string device = "--kokkos-device-id=" + std::to_string(portable::runtime::device_number());
  std::array<char*, 5> words = {program.data(), count.data(), quiet.data(), device.data(), nullptr};
  int word_count = 4;
  Kokkos::initialize(word_count, words.data());
#ifdef KOKKOS_ENABLE_CUDA
  instance = new Exec(static_cast<cudaStream_t>(portable::runtime::kernel_stream()));
#else
  instance = new Exec;
#endif
#ifdef KOKKOS_ENABLE_OPENMP
  omp_set_dynamic(0);
#endif
  on_each_host_thread([](int /*thread*/) { keep_denormals_on_this_thread(); });
}

// On a GPU that has failed, Kokkos would throw, and so end the process before the first error is told.
Device::~Device() {
  if (portable::runtime::has_failed()) return;
  delete instance;
  Kokkos::finalize();
}

int thread_count() { return Kokkos::DefaultHostExecutionSpace().concurrency(); }

std::string backend_version() {
  return "Kokkos " + std::to_string(KOKKOS_VERSION / 10000) + "." +
         std::to_string(KOKKOS_VERSION / 100 % 100) + "." + std::to_string(KOKKOS_VERSION % 100) + " " +
         Exec::name() + portable::runtime::library_versions();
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
    portable::for_each_team(
        Target::cpu, "ops::bandwidth", {kRuns}, KOKKOS_LAMBDA(const portable::Team& team) {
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

std::vector<std::vector<int>> openmp_places() {
  std::vector<std::vector<int>> places;
#ifdef KOKKOS_ENABLE_OPENMP
  if (omp_get_proc_bind() == omp_proc_bind_false) return places;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    places.emplace_back(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, places.back().data());
  }
#endif
  return places;
}

void on_each_host_thread(const std::function<void(int)>& work) {
#ifdef KOKKOS_ENABLE_OPENMP
#pragma omp parallel num_threads(thread_count())
  work(omp_get_thread_num());
#else
  work(0);
#endif
}

void run_on_host_threads(const char* label, Index tasks, const std::function<void(Index)>& work) {
  std::mutex mutex;
  std::exception_ptr error;  // of the first task that failed
  Index failed = tasks;
  using Policy = Kokkos::RangePolicy<Kokkos::DefaultHostExecutionSpace, Kokkos::IndexType<Index>>;
  Kokkos::parallel_for(label, Policy(0, tasks, Kokkos::ChunkSize(1)), [&](Index task) {
    try {
      work(task);
    } catch (...) {
      const std::scoped_lock lock(mutex);
      if (task < failed) error = std::current_exception();
      failed = std::min(failed, task);
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace lockstep::ops

const lockstep::portable::Exec& lockstep::portable::space() { return *ops::instance; }
