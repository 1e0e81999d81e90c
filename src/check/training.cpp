#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "check/checks.hpp"
#include "engine/engine.hpp"
#include "model/transformer.hpp"
#include "plan/fit.hpp"

namespace lockstep::check {
namespace {

constexpr Index kSteps = 8;
// What every back end gives, to rounding.
constexpr double kKnownLoss = 3.187955;
constexpr double kRounding = 1e-4;

Job small_job() {
  static const model::Family kFamily = model::transformer("check", "Check");
  return {.model = {.family = &kFamily,
                    .layers = 2,
                    .hidden = 96,
                    .heads = 3,
                    .kv_heads = 3,
                    .head_size = 32,
                    .ffn_hidden = 384,
                    .sequence = 80,
                    .max_positions = 80,
                    .vocabulary = 300,
                    .tied = true,
                    .dropout = 0.1,
                    .attention_dropout = 0.1,
                    .init_std = 0.02,
                    .norm_epsilon = 1e-5},
          .train = {.global_batch = 8, .micro_batch = 1, .seed = 1},
          .optimizer = {.lr = 3e-3,
                        .schedule = optim::Decay::constant,
                        .beta1 = 0.9,
                        .beta2 = 0.99,
                        .epsilon = 1e-6,
                        .weight_decay = 0.1,
                        .clip = 1},
          .zero = {.stage = 3}};
}

// Counting modulo 37, from wherever the sample's number says.
void read_sample(Index number, const data::Sample& sample) {
  std::vector<std::int32_t> window(sample.inputs.size() + 1);
  for (std::int32_t& id : window) id = static_cast<std::int32_t>(number++ % 37);
  sample.fill(window);
}

double last_loss(const comm::Communicator& ranks, const ops::Kernels& kernels) {
  const Job job = small_job();
  const plan::Plan plan(job, plan::choose_topology(ranks, kernels.target(), job, Log(false)), ranks.rank(),
                        kernels.target());
  engine::PhaseClock clock;
  engine::Engine engine(ranks, job, plan, kernels, clock);
  engine.state().initialise(plan::random_key(job, "weights"));
  double loss = 0;
  for (Index step = 0; step < kSteps; ++step) {
    const Range samples{step * job.train.global_batch, (step + 1) * job.train.global_batch};
    const engine::Gradient gradient = engine.compute_gradient(read_sample, samples);
    engine.update(gradient, {step, samples.begin});
    loss = gradient.loss;
  }
  return loss;
}

}  // namespace

Findings training(const comm::Communicator& ranks, const plan::Machine& machine) {
  const double together = last_loss(ranks, machine.kernels());
  const std::vector<double> alone =
      ranks.all_gather(last_loss(comm::Communicator::self(), machine.kernels()), "the others to train");
  Findings findings{.facts = {fmt::format("loss {:.6f} after {} steps; the known result is {:.6f}", together,
                                          kSteps, kKnownLoss)}};
  if (!(std::abs(together - kKnownLoss) <= kRounding)) {
    findings.faults.emplace_back(
        "the loss is wrong; rebuild without -ffast-math or -Ofast, and run the tests");
  }
  const auto odd = std::ranges::find_if(alone, [&](double loss) { return loss != together; });
  if (odd == alone.end()) {
    findings.facts.emplace_back("each rank on its own gets the bits of all ranks at ZeRO stage 3");
  } else {
    findings.faults.push_back(fmt::format(
        "rank {} on its own gets {}, and all together {}; see that every node runs the same program and "
        "libraries, or exclude that rank's node",
        odd - alone.begin(), *odd, together));
  }
  return findings;
}

}  // namespace lockstep::check
