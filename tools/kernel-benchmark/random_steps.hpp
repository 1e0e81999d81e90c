#pragma once

#include <cstdint>
#include <vector>

#include "core/stopwatch.hpp"
#include "engine/engine.hpp"

namespace lockstep::benchmark {

// A job's real training steps on one rank, with random tokens.
class RandomSteps {
 public:
  RandomSteps(const comm::Communicator& ranks, const Job& job, const ops::Kernels& kernels)
      : job_(job),
        plan_(job, 1, 0),
        engine_(ranks, job, plan_, kernels, clock_),
        window_(job.model.sequence + 1) {
    engine_.state().initialise(RandomKey(1));
  }

  double flops() const { return plan_.model.flops_per_token * job_.train.global_batch * job_.model.sequence; }

  // Returns its seconds.
  double run(Index step) {
    const engine::ReadSample read = [&](Index number, const data::Sample& sample) {
      for (Index i = 0; i < std::ssize(window_); ++i)
        window_[i] = RandomKey(number).at(i).bits() % job_.model.vocabulary;
      sample.fill(window_);
    };
    const Stopwatch watch;
    const Range samples{step * job_.train.global_batch, (step + 1) * job_.train.global_batch};
    engine_.update(engine_.compute_gradient(read, samples), {step, samples.begin});
    return watch.seconds();
  }

 private:
  const Job& job_;
  plan::Plan plan_;
  engine::PhaseClock clock_;
  engine::Engine engine_;
  std::vector<std::int32_t> window_;
};

}  // namespace lockstep::benchmark
