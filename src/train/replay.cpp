#include "train/replay.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "core/quantity.hpp"
#include "engine/fingerprint.hpp"
#include "logging/tensor_fingerprints.hpp"
#include "optim/loss_scale.hpp"
#include "plan/training_phases.hpp"
#include "store/run_files.hpp"
#include "train/layout.hpp"
#include "train/start.hpp"

namespace lockstep::train {
namespace {

constexpr std::string_view kAwaitedComparison = "the comparison with the run";

// The gradients of later layers come first in a backward pass, and a fault spreads from there.
std::string locate_difference(const RunRecord& record, Index step, const engine::Fingerprint& mine,
                              const model::ParameterList& parameters) {
  const auto theirs =
      logging::TensorFingerprints::read(record.dir, step, record.fingerprints[step], parameters.count());
  if (!theirs) return fmt::format("{} does not have that step's tensors", store::kFingerprintsFile);
  Index count = 0;
  model::ParameterId first = 0;
  for (model::ParameterId id = 0; id < parameters.count(); ++id) {
    if ((*theirs)[id] == mine.of_tensors()[id]) continue;
    ++count;
    first = id;
  }
  if (count == 0) return "only its loss differs";
  return fmt::format("the gradient differs in {}, of which the backward pass reaches {} first",
                     counted(count, "tensor"), parameters[first].name);
}

void compare_step(const comm::Communicator& ranks, const RunRecord& record, Index step,
                  const engine::Fingerprint& mine, const model::ParameterList& parameters) {
  if (mine.value() == record.fingerprints[step]) return;
  ranks.on_root(kAwaitedComparison, [&] {
    throw std::runtime_error(fmt::format(
        "step {} is the first that differs: {}. Its fingerprint is {:016x} in the run, and {:016x} here",
        step, locate_difference(record, step, mine, parameters), record.fingerprints[step], mine.value()));
  });
}

// It reads the checkpoint as if to load it. The tensors that depend on the layout are left out.
void compare_checkpoint(const comm::Communicator& ranks, const std::filesystem::path& path, Index step,
                        store::ShardedState state) {
  std::erase_if(state,
                [](const store::ShardedTensor& tensor) { return tensor.is_error || tensor.is_optional; });
  std::vector<std::uint64_t> differences(state.size());
  std::vector<float> mine;
  for (std::size_t number = 0; number < state.size(); ++number) {
    state[number].write = [&, number](Index first, std::span<const float> saved) {
      if (saved.empty()) return;
      mine.resize(saved.size());
      state[number].read(first, mine);
      differences[number] += std::memcmp(mine.data(), saved.data(), saved.size_bytes()) != 0 ? 1 : 0;
    };
  }
  store::CheckpointReader(ranks, path).load(state);
  ranks.add_up(differences, kAwaitedComparison);
  const auto differs = [](std::uint64_t pieces) { return pieces > 0; };
  const auto first = std::ranges::find_if(differences, differs);
  if (first == differences.end()) return;
  throw std::runtime_error(fmt::format(
      "step {} is the first that differs: the fingerprints agree, but {} differs in {}, first in {}", step,
      path.string(), counted(std::ranges::count_if(differences, differs), "tensor"),
      state[first - differences.begin()].path));
}

// As far as one phase goes. Returns its last step.
Index replay_phase(const comm::Communicator& ranks, const plan::Machine& machine, const DataSources& sources,
                   const Request& request, const RunRecord& record, Index from, Index to, const Log& log) {
  const Index phase = plan::phase_of_step(request.job, from + 1);
  Layout layout = plan::for_phase(request.job, phase,
                                  [&](const Job& own) { return Layout(ranks, machine, request, own, log); });
  std::optional<store::CheckpointReader> reader;
  std::optional<store::Resumed> resumed;
  if (from > 0) {
    const std::filesystem::path& path = record.checkpoints.at(from);
    resumed = store::Resumed{path, reader.emplace(ranks, path).header(), /*is_own=*/true};
  }
  Start start = settle_start(ranks, machine, sources, request, resumed, {}, layout.spare_bytes, log);
  const Job& job = layout.job = start.job;
  store::CheckpointHeader& position = start.header;
  for (const std::string& note : start.notes) log.line("note     {}", note);

  engine::PhaseClock clock;
  engine::Engine engine(ranks, job, layout.plan, machine.kernels(), clock);
  const store::ShardedState state = engine.saved_state();
  if (reader) store::load_state(ranks, *reader, state);
  settle_rank_state(position, job, ranks.size(), log);
  load_weights(ranks, request, layout, engine, resumed, log);
  start.reference.lend_saved(record.dir, engine);

  const engine::ReadSample read = as_function(start.data.training);
  const model::ParameterList& parameters = layout.plan.model.parameters;
  optim::LossScale loss_scale(job.train.loss_scale, job.train.precision, position.loss_scale);
  engine::Fingerprint fingerprint(parameters.count());
  while (position.step < to && plan::phase_of_step(job, position.step + 1) == phase) {
    const Index samples = plan::BatchSizes(job.train).after(position.samples);
    const engine::Gradient gradient = engine.compute_gradient(
        read, {position.samples, position.samples + samples}, loss_scale.value(), progress_of(position));
    fingerprint.take(gradient);
    compare_step(ranks, record, position.step + 1, fingerprint, parameters);
    if (gradient.is_usable()) {
      loss_scale.after_clean_step();
      engine.update(gradient, progress_of(position));
    } else if (gradient.targets > 0) {
      static_cast<void>(loss_scale.after_overflow());  // the run went on
    }
    count_step(position, samples, job.model.sequence, gradient.is_usable());

    if (const auto saved = record.checkpoints.find(position.step); saved != record.checkpoints.end()) {
      compare_checkpoint(ranks, saved->second, position.step, state);
      log.line("step {} agrees, and so does {}", position.step, saved->second.string());
    } else if (is_multiple(position.step, job.run.log_every)) {
      log.line("step {} agrees", position.step);
    }
  }
  return position.step;
}

}  // namespace

void replay(const comm::Communicator& ranks, const plan::Machine& machine, const DataSources& sources,
            const Request& request, const RunRecord& record, Index from, Index to, const Log& log) {
  log.line("Replaying steps {} to {} from {}, with the {} kernels", from + 1, to,
           from > 0 ? record.checkpoints.at(from).string() : "the run's start", machine.kernels_name());
  for (Index step = from; step < to;)
    step = replay_phase(ranks, machine, sources, request, record, step, to, log);
  log.line("Steps {} to {} have the same bits as in the run.", from + 1, to);
}

}  // namespace lockstep::train
