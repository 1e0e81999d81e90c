#include <atomic>
#include <cstdint>

#include "benchmarks.hpp"
#include "core/stopwatch.hpp"
#include "ops/device.hpp"

namespace lockstep::benchmark {
namespace {

// One word of each cache line moves the whole line, and leaves the processor nothing else to do.
template <Index Streams>
std::uint64_t touch_lines(Vector<const std::uint64_t> words) {
  constexpr Index kLineWords = 8;
  // An odd number of lines, which keeps the streams out of each other's cache sets.
  const Index length = ((words.size / Streams / kLineWords - 1) | 1) * kLineWords;
  std::uint64_t sum = 0;
  for (Index i = 0; i < length; i += kLineWords) {
#pragma GCC unroll 8
    for (Index stream = 0; stream < Streams; ++stream) sum += words[stream * length + i];
  }
  return sum;
}

}  // namespace

double measure_reading() {
  constexpr Index kBytes = Index{1} << 30;
  const ops::Allocation allocation("benchmark::reading", kBytes);
  const auto words = vector_of<const std::uint64_t>(allocation.memory());
  const Index threads = ops::thread_count();
  std::atomic<std::uint64_t> sink = 0;
  double fastest = 0;
  for (const auto touch : {touch_lines<1>, touch_lines<2>, touch_lines<4>, touch_lines<8>}) {
    const Stopwatch watch;
    ops::run_on_host_threads("benchmark::reading", threads, [&](Index thread) {
      sink += touch(words.slice(share_of(words.size, threads, thread)));
    });
    fastest = std::max(fastest, kBytes / watch.seconds());
  }
  return fastest;
}

}  // namespace lockstep::benchmark
