#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <exception>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "comm/transport.hpp"
#include "comm/world.hpp"
#include "core/error.hpp"
#include "core/log.hpp"
#include "core/stopwatch.hpp"
#include "plan/machine.hpp"

namespace lockstep::benchmark {
namespace {

constexpr const char* kUsage = R"(usage: mpiexec -n RANKS comm-benchmark
Prints, as CSV, the median seconds of an fp32 allreduce in place, from 4 KiB to 256 MiB: Lockstep's and MPI's.
`fresh` data has just been written by its rank, as in training. `resting` data stays wherever the last allreduce
left it, as in most MPI benchmarks. tools/benchmark communication adds gloo and DeepSpeed.)";

constexpr Index kSmallest = Index{4} << 10;
constexpr Index kLargest = Index{256} << 20;

struct Contender {
  const char* name;
  Vector<float> buffer;
  std::function<void(Vector<float>)> allreduce;
};

double median(std::vector<double> values) {
  std::ranges::nth_element(values, values.begin() + std::ssize(values) / 2);
  return values[values.size() / 2];
}

class Race {
 public:
  Race(const comm::Communicator& ranks, comm::Collectives& collectives, Tensor token)
      : ranks_(ranks), collectives_(collectives), token_(token) {}

  // Appends the slowest rank's seconds for each of some calls. Zeros stay finite however often they are
  // summed.
  void time(const Contender& contender, Index bytes, bool fresh, std::vector<double>& seconds) const {
    const Vector<float> values = contender.buffer.slice({0, bytes / Index{sizeof(float)}});
    std::vector<double> mine(std::clamp<Index>((Index{32} << 20) / bytes, 1, 400));
    std::fill_n(values.data, values.size, 0.0F);
    for (double& call : mine) {
      if (fresh) std::fill_n(values.data, values.size, 0.0F);
      line_up();
      const Stopwatch watch;
      contender.allreduce(values);
      call = watch.seconds();
    }
    std::vector<double> all(mine.size() * ranks_.size());
    ranks_.all_gather<double>(mine, all, "the others' times");
    for (std::size_t i = mine.size(); i < all.size(); ++i) all[i] = std::max(all[i], all[i - mine.size()]);
    seconds.insert(seconds.end(), all.end() - std::ssize(mine), all.end());
  }

  void verify(const Contender& contender, Index bytes) const {
    const Vector<float> values = contender.buffer.slice({0, bytes / Index{sizeof(float)}});
    for (Index i = 0; i < values.size; ++i) values[i] = static_cast<float>(i % 1000 * (ranks_.rank() + 1));
    contender.allreduce(values);
    const Index factor = ranks_.size() * (ranks_.size() + 1) / 2;
    for (Index i = 0; i < values.size; ++i) {
      if (values[i] != static_cast<float>(i % 1000 * factor))
        throw std::runtime_error(fmt::format("{}'s sum of {} bytes is wrong", contender.name, bytes));
    }
  }

 private:
  // A closer start than MPI's barrier gives, for both contenders.
  void line_up() const {
    collectives_.wait(collectives_.start(comm::Allreduce{token_}), "the start of a measurement");
  }

  const comm::Communicator& ranks_;
  comm::Collectives& collectives_;
  Tensor token_;
};

void run(const comm::Communicator& ranks) {
  const plan::Machine machine(ranks, ops::Target::cpu, "auto", Precision::fp32);
  const comm::Topology topology = comm::topology_of(ranks);
  const Index scratch_bytes = comm::scratch_bytes(topology, ranks.rank(), kLargest / 4, Precision::fp32);
  comm::Transport transport(ranks, topology, {.own = kLargest + scratch_bytes}, machine.kernels());
  comm::Collectives& collectives = transport.collectives(ranks);
  const Memory scratch = transport.allocate("benchmark::scratch", scratch_bytes);
  const ops::Allocation for_mpi("benchmark::mpi", kLargest);
  const std::array<Contender, 2> contenders = {{
      {"lockstep", vector_of<float>(transport.allocate("benchmark::values", kLargest)),
       [&](Vector<float> values) {
         collectives.wait(collectives.start(comm::Allreduce{row_of(values), scratch}), "a sum");
       }},
      {"mpi", vector_of<float>(for_mpi.memory()),
       [&](Vector<float> values) {
         MPI_Allreduce(MPI_IN_PLACE, values.data, static_cast<int>(values.size), MPI_FLOAT, MPI_SUM,
                       ranks.handle());
       }},
  }};

  const Race race(ranks, collectives, Tensor{.rows = 1});
  const Log log(ranks.is_root());
  log.line("contender,data,bytes,seconds");
  for (Index bytes = kSmallest; bytes <= kLargest; bytes *= 4) {
    for (const Contender& contender : contenders) race.verify(contender, bytes);
    for (const bool fresh : {true, false}) {
      std::array<std::vector<double>, 2> seconds;
      for (int turn = 0; turn < 2 * 5; ++turn)
        race.time(contenders[turn % 2], bytes, fresh, seconds[turn % 2]);
      for (int i = 0; i < 2; ++i)
        log.line("{},{},{},{:.4g}", contenders[i].name, fresh ? "fresh" : "resting", bytes,
                 median(seconds[i]));
    }
  }
}

}  // namespace
}  // namespace lockstep::benchmark

int main(int argc, char** /*argv*/) {
  const lockstep::comm::World world;
  try {
    if (argc > 1 || world.ranks().size() == 1) throw lockstep::InputError(lockstep::benchmark::kUsage);
    lockstep::benchmark::run(world.ranks());
    return 0;
  } catch (const std::exception& error) {
    world.report_failure(error.what(), 1);
    return 1;
  }
}
