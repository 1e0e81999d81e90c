#include <fmt/core.h>

#include <array>

#include "benchmarks.hpp"
#include "model/family.hpp"
#include "random_steps.hpp"

namespace lockstep::benchmark {

// A shared machine's speed drifts by more than two models differ, so they take turns step by step.
void compare_models(const comm::Communicator& ranks, const plan::Machine& machine, const Job& first,
                    const Job& second) {
  std::array<RandomSteps, 2> models{{{ranks, first, machine.kernels()}, {ranks, second, machine.kernels()}}};
  std::array<std::vector<double>, 2> seconds;
  std::vector<double> peaks;
  for (Index step = 0; step < first.train.steps; ++step) {
    for (const Index turn : {step % 2, 1 - step % 2}) {
      seconds[turn].push_back(models[turn].run(step));
      peaks.push_back(*ops::measure_peak(machine.instruction_set(), 0.05 * seconds[turn].back(),
                                         ops::Timing::mean, first.train.precision));
    }
  }

  const double peak = median(peaks);
  fmt::print("Peak {:.0f} GFLOP/s; medians of {} steps each.\n\n", peak / 1e9, first.train.steps);
  fmt::print("| Layers | Step, ms | Range, ms | Share of peak |\n|---|--:|--:|--:|\n");
  for (const int turn : {0, 1}) {
    const double step = median(seconds[turn]);
    const auto [least, most] = std::ranges::minmax(seconds[turn]);
    fmt::print("| {} | {:.0f} | {:.0f} to {:.0f} | {:.1f}% |\n",
               first.model.family->describe_layers((turn == 0 ? first : second).model), 1e3 * step,
               1e3 * least, 1e3 * most, 100 * models[turn].flops() / step / peak);
  }
}

}  // namespace lockstep::benchmark
