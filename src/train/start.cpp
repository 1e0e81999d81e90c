#include "train/start.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "core/error.hpp"
#include "optim/settings.hpp"
#include "plan/batch_sizes.hpp"
#include "plan/training_phases.hpp"
#include "store/run_files.hpp"
#include "text/tokenizer.hpp"
#include "train/health.hpp"
#include "train/spikes.hpp"

namespace lockstep::train {
namespace {

// Tokenizers agree if one only adds ids to the other, as a tuned model's does.
std::optional<std::string> find_other_ids(const std::string& saved_json, const std::string& json) {
  if (saved_json.empty() || json.empty() || saved_json == json) return std::nullopt;
  const auto saved = text::tokenizer_from_json(saved_json);
  const auto now = text::tokenizer_from_json(json);
  if (!text::find_mismatch(*saved, *now) || !text::find_mismatch(*now, *saved)) return std::nullopt;
  return fmt::format("other ids ({}) than the run was trained with ({})", now->describe(), saved->describe());
}

// The data may move, so it is judged by its content and not by the paths.
std::vector<DataChange> find_changes(const Request& request, const store::CheckpointHeader& saved,
                                     const data::Position& fresh) {
  const Job& job = request.job;
  const data::Position& past = saved.history.data;
  std::vector<DataChange> changes;
  if (!data::is_same_blend(past.blend, fresh.blend)) {
    const auto unknown = std::ranges::find_if(fresh.blend, [&](const data::DatasetPosition& part) {
      return std::ranges::count(past.blend, part.identity, &data::DatasetPosition::identity) == 0;
    });
    std::string finding =
        fmt::format("holds other {}s than the run was trained on", job.model.family->objective->noun);
    if (unknown == fresh.blend.end()) {
      finding = "has the run's datasets in other shares or another order, or lacks one";
    } else if (fresh.blend.size() > 1) {
      finding += ", in " + unknown->prefix;
    }
    changes.push_back(
        {plan::key_in_phase(job, plan::phase_of_step(job, saved.step), job.data.training_key()), finding});
  }
  if (past.validation != fresh.validation) {
    changes.push_back({job.data.path.empty() ? "data.valid_path" : "data.path",
                       "gives other validation data than the run has had"});
  }
  if (past.test != fresh.test) {
    changes.push_back({job.data.path.empty() ? "data.test_path" : "data.path",
                       "gives other test data than the run has had"});
  }
  if (const auto other = find_other_ids(saved.tokenizer, request.tokenizer))
    changes.push_back({"data.tokenizer", "or the data's own tokenizer gives " + *other});
  if (std::min(past.end_of_document, fresh.end_of_document) >= 0 &&
      past.end_of_document != fresh.end_of_document) {
    changes.push_back({"data.end_of_document", fmt::format("is now the id {}, and was {}",
                                                           fresh.end_of_document, past.end_of_document)});
  }
  return changes;
}

// A change to a phase that is over, and that the current one does not inherit, would have no effect.
void check_past_phases(const Job& saved, const Job& now, const DataSources& sources,
                       const store::CheckpointHeader& header) {
  const Index current = plan::phase_of_step(now, header.step + 1);
  if (current == 0 || plan::phase_of_step(saved, header.step + 1) != current) return;
  const data::Position& past = header.history.data;
  const auto is_known = [&](const data::DatasetPosition& part) {
    return std::ranges::count(past.blend, part.identity, &data::DatasetPosition::identity) +
               std::ranges::count(past.dropped, part.identity, &data::DatasetPosition::identity) >
           0;
  };
  for (Index phase = 0; phase < current; ++phase) {
    const auto is_idle = [&](const auto& value) {
      return std::invoke(value, saved.phases[phase]) != std::invoke(value, now.phases[phase]) &&
             std::invoke(value, saved.phases[current]) == std::invoke(value, now.phases[current]);
    };
    const auto refuse = [&](const std::string& key) {
      throw SettingError(plan::key_in_phase(now, phase, key),
                         fmt::format("changes phase {}, which is over; restore it, and change {} instead",
                                     phase + 1, plan::key_in_phase(saved, current, key)));
    };
    if (is_idle(&TrainingPhase::global_batch)) refuse("train.global_batch");
    if (is_idle(&TrainingPhase::micro_batch)) refuse("train.micro_batch");
    if (is_idle(&TrainingPhase::sequence)) refuse("model.sequence");
    // The data may have moved.
    if (is_idle([](const TrainingPhase& own) { return own.data.text; }) &&
        !std::ranges::all_of(sources[phase]->first_position(past.scanned).blend, is_known))
      refuse(now.data.training_key());
  }
}

// The same epochs or samples in another number of steps are the same schedule, whose rate never jumps.
Handover hand_over_rate(const Job& now, Job saved, const store::CheckpointHeader& header) {
  const TrainSettings& before = saved.train;
  const bool same_length = (before.epochs || before.samples) && now.train.epochs == before.epochs &&
                           now.train.samples == before.samples;
  optim::Settings optimizer = now.optimizer;
  optimizer.smooth_changes |= same_length && now.train.steps != before.steps;
  saved.optimizer.handover = header.history.handover;
  return optim::hand_over(saved.optimizer, optimizer, progress_of(header),
                          !same_length && now.train.steps > before.steps);
}

std::string note_on_handover(const optim::Settings& optimizer, optim::Progress done) {
  return fmt::format("the learning rate goes on from {:.4g}, and {}", optim::learning_rate(optimizer, done),
                     optimizer.handover.gone >= 0 ? "decays from there to optimizer.min_lr"
                                                  : "moves to the new schedule as fast as in a warm-up");
}

// The earlier times say little about another number of ranks.
void carry_over(store::DirectoryHistory& directory, const store::Resumed& resumed, const Job& saved,
                int ranks) {
  if (resumed.save_seconds) directory.add_save(*resumed.save_seconds);
  if (directory.save_ranks != ranks) directory.save_seconds.clear();
  if (!resumed.is_own) {
    directory = {
        .parent = saved.run.dir, .parent_checkpoint = resumed.path, .parent_step = resumed.header.step};
  }
}

}  // namespace

Start settle_start(const comm::Communicator& ranks, const plan::Machine& machine, const DataSources& sources,
                   const Request& request, const std::optional<store::Resumed>& resumed,
                   const std::optional<store::CheckpointHeader>& spiked, Index spare_bytes, const Log& log) {
  const Job& asked = request.job;
  store::CheckpointHeader header = resumed ? resumed->header : store::CheckpointHeader{};
  store::History& history = header.history;
  if (std::exchange(header.lacks_history, false))
    history = history_of_format_1(ranks, header, request.job_of(header.input, 1), asked, log);

  const Index phase = plan::phase_of_step(asked, header.step + 1);
  const DataSource& source = *sources[phase];
  const data::Position fresh = source.first_position(history.data.scanned);
  std::vector<DataChange> changes;
  if (resumed) {
    check_past_phases(request.job_of(header.input, history.planned_steps), asked, sources, header);
    // A checkpoint has the data of its own step's phase.
    const Index before = plan::phase_of_step(asked, header.step);
    changes = find_changes(request, header,
                           before == phase ? fresh : sources[before]->first_position(history.data.scanned));
  }
  if (spiked) go_back(header, *spiked);
  const data::Continuation next =
      resumed ? source.continue_at(history.data, fresh) : data::Continuation{fresh};
  // Skipped samples may have used the last epoch up, and it takes a step to record the rollback.
  const Index steps = std::max(plan::steps_of(asked.train, header.step, header.samples, next.position.epoch(),
                                              next.position.blend_samples()),
                               spiked ? header.step + 1 : 0);
  Input input = request.with_steps(steps);
  input.job = plan::in_phase(input.job, phase);

  std::vector<std::string> notes;
  if (resumed) {
    if (!resumed->is_own) history.spent_permissions.clear();  // they were another input's
    Resumption accepted = request.check_resume(
        steps, {header.input, header.step, history.planned_steps, changes, history.spent_permissions});
    notes = std::move(accepted.notes);
    history.spent_permissions = std::move(accepted.spent_permissions);
    if (!notes.empty() && !spiked) forget_return_point(history.directory);
    const Job saved = request.job_of(header.input, history.planned_steps);
    optim::Settings& optimizer = input.job.optimizer;
    optimizer.handover = hand_over_rate(input.job, saved, header);
    if (std::exchange(history.handover, optimizer.handover) != optimizer.handover &&
        optimizer.handover.at >= 0)
      notes.push_back(note_on_handover(optimizer, progress_of(header)));
    for (const std::string& prefix : next.recut)
      notes.push_back(
          fmt::format("{} is cut into other samples now, which may repeat what its epoch has had", prefix));
    for (const std::string& prefix : next.resized) {
      notes.push_back(fmt::format(
          "{} goes on with what is left of its epoch, as nearly as samples of the new length can", prefix));
    }
    if (!machine.has_bits_of(header.kernels)) {
      notes.push_back(fmt::format(
          "the run has used the {} kernels and now uses the {} ones, so its bits will differ from "
          "an unbroken run's; run.instruction_set pins them",
          header.kernels, machine.kernels_name()));
    }
    if (next.position.blend_start != history.data.blend_start)
      forget_level(history.loss, asked.train.precision);
    carry_over(history.directory, *resumed, saved, ranks.size());
    if (!notes.empty()) history.directory.changed_after = header.step;
  } else {
    header.generation = request.generation;
  }

  header.input = std::move(input.text);
  if (!request.tokenizer.empty()) header.tokenizer = request.tokenizer;  // the data may no longer name one
  header.data_fingerprint = fresh.fingerprint();
  header.kernels = machine.kernels_name();
  history.data = next.position;
  history.planned_steps = steps;
  history.directory.save_ranks = ranks.size();
  store::Retention& retention = history.directory.retention;
  retention.keep = asked.run.keep.value_or(retention.keep);
  const std::vector<Index> saved_steps = store::checkpoint_steps(ranks, asked.run.dir);
  retention.mark_milestones(saved_steps, asked.run.keep_every);
  if (!asked.run.keep_best || std::ranges::count(saved_steps, retention.best.step) == 0) retention.best = {};

  Data data = source.open(input.job, machine.node(), spare_bytes, header);
  notes.insert(notes.begin(), data.notes.begin(), data.notes.end());
  Reference reference(ranks, std::move(data.pairs), asked.run, resumed);
  return {std::move(input.job), std::move(header), std::move(data), std::move(reference), std::move(notes)};
}

}  // namespace lockstep::train
