#pragma once

#include <cstdint>
#include <vector>

#include "core/stopwatch.hpp"
#include "train/stepper.hpp"

namespace lockstep::benchmark {

// A job's real training steps on one rank, with random tokens.
class RandomSteps {
 public:
  RandomSteps(const comm::Communicator& ranks, const train::Job& job, const ops::Kernels& kernels)
      : job_(job),
        plan_(job, 1, 0),
        stepper_(ranks, job, plan_, kernels, clock_),
        window_(job.model.sequence + 1) {
    stepper_.state().initialise(RandomKey(1));
  }

  double flops() const { return plan_.model.flops_per_token * job_.train.global_batch * job_.model.sequence; }

  // Returns its seconds.
  double run(Index step) {
    const train::ReadSample read = [&](Index number, const data::Sample& sample) {
      for (Index i = 0; i < std::ssize(window_); ++i)
        window_[i] = RandomKey(number).at(i).bits() % job_.model.vocabulary;
      sample.fill(window_);
    };
    const Stopwatch watch;
    const Range samples{step * job_.train.global_batch, (step + 1) * job_.train.global_batch};
    stepper_.update(stepper_.compute_gradient(read, samples), {step, samples.begin});
    return watch.seconds();
  }

 private:
  const train::Job& job_;
  train::Plan plan_;
  train::PhaseClock clock_;
  train::Stepper stepper_;
  std::vector<std::int32_t> window_;
};

}  // namespace lockstep::benchmark
