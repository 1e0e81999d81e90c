#include "train/loop.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "plan/batch_sizes.hpp"
#include "plan/node.hpp"
#include "plan/training_phases.hpp"
#include "store/run_files.hpp"
#include "store/suspects.hpp"
#include "train/health.hpp"
#include "train/start.hpp"

namespace lockstep::train {

TrainingLoop::TrainingLoop(const LoopContext& context, store::CheckpointHeader position)
    : LoopContext(context),
      position_(std::move(position)),
      loss_scale_(job.train.loss_scale, job.train.precision, position_.loss_scale),
      read_(as_function(data.training)),
      validation_(ranks, log, job, plan.objective, data, tasks, engine),
      fingerprint_(plan.model.parameters.count()),
      auditor_(ranks, nodes, job, plan, engine, position_.step + 1),
      stragglers_(ranks, nodes, plan, log),
      saved_step_(position_.step) {}

LoopEnd TrainingLoop::run() {
  LoopEnd end{};
  try {
    end = loop();
  } catch (const InputError&) {
    // All ranks are here, since they agree on errors in the data, and the weights are sound.
    try {
      save_last_step();
    } catch (const std::runtime_error& failure) {
      log.warning("{}", failure.what());
    }
    throw;
  }
  if (end.kind != LoopEnd::Kind::spike) save_last_step();
  return end;
}

LoopEnd TrainingLoop::loop() {
  using enum LoopEnd::Kind;
  const RunSettings& run = job.run;
  if (position_.step == 0 && job.starts_from_weights()) validate_first_weights();
  for (;;) {
    const Validation::Due due = validation_.due_after(position_);
    logging::StepReport report = train_one_step();
    const Index step = position_.step;
    const SpikeVerdict verdict = watch_for_spike(job.train, position_, report.row.loss);
    if (must_go_back(verdict)) return {spike};
    validate(due, report);
    clock.time(engine::Phase::save,
               [&] { note_save(checkpoints.poll(position_.history.directory.retention)); });

    const bool is_finished = job.train.is_finished(step, position_.tokens);
    const bool is_regular =
        is_multiple(step, run.save_every) || is_multiple(step, run.keep_every.value_or(0));
    // Until a rollback is saved, a kill would cost all its steps again.
    const auto& rollbacks = position_.history.directory.rollbacks;
    const bool follows_rollback = !rollbacks.empty() && step == rollbacks.back().to + 1;
    const bool saves =
        is_regular || saves_as_best() || verdict == SpikeVerdict::save || follows_rollback || ends_phase();
    const batch::StopDecision decision =
        is_finished ? batch::StopDecision{} : stop_rules.after_step(step, durations(report.row, saves));
    report.is_last = is_finished || decision.stop || ends_phase();

    recorder.add(report);
    if (report.is_last) return {is_finished ? finished : decision.stop ? stopped : phase_over, decision.stop};
    watch_health();
    // For a report on the running job. It waits for the disk, so ever more rarely.
    if (follows_rollback || totals_.steps == next_summary_) write_summary();
    if (totals_.steps == next_summary_) next_summary_ *= 10;
    // To pause in time, a job has to know how long a save takes.
    const bool measures =
        run.save && stop_rules.has_deadline() && position_.history.directory.save_seconds.empty();
    if (saves || decision.save_is_due || measures) begin_save(/*is_timed=*/!is_regular);
    if (!measures) continue;
    finish_save();
    if (auto stop = stop_rules.after_step(step, durations(report.row, false)).stop) return {stopped, stop};
  }
}

logging::StepReport TrainingLoop::train_one_step() {
  const Stopwatch watch;
  const engine::PhaseSeconds phases_before = clock.seconds();
  const Index samples = plan::BatchSizes(job.train).after(position_.samples);
  const double scale = loss_scale_.value();
  const optim::Progress done = progress_of(position_);
  const engine::Gradient gradient = compute_gradient({position_.samples, position_.samples + samples}, scale);
  fingerprint_.take(gradient);
  review_checkpoint(gradient);
  const bool applied = accept(gradient);
  if (applied) {
    // A save reads the live weights and moments, beside the passes above.
    clock.time(engine::Phase::save, [&] { checkpoints.wait_until_read(); });
    engine.update(gradient, done);
    if (engine.reducer().uses_rank_state()) position_.error_ranks = ranks.size();
  }
  const double seconds = watch.seconds();

  const Index tokens = samples * job.model.sequence;
  count_step(position_, samples, job.model.sequence, applied);
  position_.loss_scale = loss_scale_.state();
  ++totals_.steps;
  totals_.repeated_steps += gradient.was_repeated ? 1 : 0;
  totals_.tokens += tokens;
  totals_.step_seconds += seconds;
  const logging::MetricsRow row{.step = position_.step,
                                .tokens = position_.tokens,
                                .loss = static_cast<float>(gradient.loss),
                                .lr = optim::learning_rate(job.optimizer, done),
                                .grad_norm = static_cast<float>(std::abs(gradient.norm)),  // no -nan
                                .loss_scale = scale,
                                .seconds = seconds,
                                .tokens_per_s = tokens / seconds,
                                .training = gradient.metrics,
                                .skipped = !applied,
                                .fingerprint = fingerprint_.value()};
  engine::PhaseSeconds phases = clock.seconds();
  std::ranges::transform(phases, phases_before, phases.begin(), std::minus());
  stragglers_.add_step(phases, ceil_div(samples, job.train.micro_batch));
  return {.row = row,
          .batch = samples,
          .samples = position_.samples,
          .skipped_steps = position_.step - position_.updates,
          .next_lr = optim::learning_rate(job.optimizer, progress_of(position_)),
          .next_loss_scale = loss_scale_.value(),
          .phases = phases,
          .loads = gradient.loads,
          .tensor_fingerprints = fingerprint_.of_tensors()};
}

engine::Gradient TrainingLoop::compute_gradient(Range samples, double scale) {
  const Auditor::Step step{read_, samples, scale};
  engine::PassChecksums* audited = nullptr;
  if (auditor_.is_due(position_.step + 1))
    clock.time(engine::Phase::audit, [&] { audited = &auditor_.begin(step); });
  const engine::Gradient gradient =
      engine.compute_gradient(read_, samples, scale, progress_of(position_), audited);
  if (audited == nullptr) return gradient;
  std::optional<Fault> fault;
  clock.time(engine::Phase::audit, [&] { fault = auditor_.conclude(step); });
  if (fault) end_for(*fault);
  ++totals_.audits;
  return gradient;
}

// The step after a save is the first to train with its weights.
void TrainingLoop::review_checkpoint(const engine::Gradient& gradient) {
  store::History& history = position_.history;
  store::Retention& retention = history.directory.retention;
  if (retention.healthy != position_.step || retention.healthy == retention.healthy_before) return;
  const Index before = std::exchange(retention.healthy_before, 0);
  if (gradient.targets > 0 && history.loss.steps > 0 && !is_sound_loss(history.loss, gradient.loss))
    retention.healthy = before;
}

// Whether to apply the gradient or to skip the step. Every rank has the same loss and norm, so all agree.
bool TrainingLoop::accept(const engine::Gradient& gradient) {
  if (gradient.targets == 0) return false;
  store::LossRecord& record = position_.history.loss;
  if (gradient.is_usable()) {
    loss_scale_.after_clean_step();
    add_loss(record, gradient.loss, plan.objective.harmless_loss);
    return true;
  }
  ++record.skipped_in_a_row;
  if (loss_scale_.after_overflow()) return false;

  const TrainSettings& settings = job.train;
  const std::string finding =
      fmt::format("in step {} the loss is {:.4g} and {}", position_.step + 1, gradient.loss,
                  describe_gradients(plan.model.parameters, gradient.squared_norms));
  if (settings.precision != Precision::fp16) {
    if (record.skipped_in_a_row > kMostSkippedInARow)
      failure_ = {fmt::format("{}, as in the {} steps before", finding, kMostSkippedInARow),
                  std::string(kGentlerUpdates)};
    if (!failure_) log.warning("{}; the step is skipped", finding);
  } else if (settings.loss_scale.fixed > 0) {
    failure_ = {fmt::format("{}, as in the {} steps before", finding, settings.loss_scale.window),
                "a lower train.loss_scale, or 0 for a dynamic one"};
  } else {
    failure_ = {fmt::format("{}, even at the smallest loss scale, {}", finding, loss_scale_.value()),
                fmt::format("train.precision = bf16, a lower train.min_loss_scale, {}", kGentlerUpdates)};
  }
  return false;
}

// Throws if the run can go neither on nor back.
bool TrainingLoop::must_go_back(SpikeVerdict verdict) {
  if (!failure_ && verdict != SpikeVerdict::roll_back) return false;
  store::History& history = position_.history;
  const store::DirectoryHistory& past = history.directory;
  const Index to = past.retention.return_point;
  if (failure_ && to == 0) give_up(*failure_);
  const Failure failure =
      failure_.value_or(Failure{fmt::format("by step {} {}", position_.step, describe_trouble(history.loss)),
                                std::string(kGentlerUpdates)});
  if (past.rollbacks_in_a_row >= job.train.rollbacks) {
    give_up({fmt::format("{}, although the run has gone back {} with other batches (train.rollbacks)",
                         failure.finding, counted(past.rollbacks_in_a_row, "time")),
             failure.remedy});
  }
  log.warning("{}; the run goes back to step {}, and skips the batches since", failure.finding, to);
  finish_save();
  history.data = data.training->position_after(position_.samples);
  return true;
}

// Once for each healthy checkpoint. A skipped step has told of itself.
void TrainingLoop::watch_health() {
  const store::History& history = position_.history;
  const store::Retention& retention = history.directory.retention;
  if (history.loss.skipped_in_a_row > 0 || health_of(history.loss, job.train.precision) == Health::sound)
    return;
  if (std::exchange(warned_since_, retention.healthy) == retention.healthy) return;
  log.warning("by step {} {}. {}", position_.step, describe_trouble(history.loss),
              describe_way_back(job.run.dir, retention));
}

void TrainingLoop::validate(const Validation::Due& due, logging::StepReport& report) {
  try {
    validation_.evaluate(due, position_, report);
  } catch (const InputError&) {
    recorder.add(report);
    throw;
  }
  if (!report.row.valid_loss) return;
  add_validation(position_.history.loss, *report.row.valid_loss);
  validated_step_ = position_.step;
  if (!job.run.keep_best) return;
  const store::Validated validated = validation_.validated(position_, report.row);
  if (position_.history.directory.retention.compare_with_best(validated)) better_ = validated;
}

void TrainingLoop::validate_first_weights() {
  const logging::MetricsRow row = validation_.of_first_weights(position_);
  recorder.add_first_validation(row);
  if (row.valid_loss && std::isfinite(*row.valid_loss))
    position_.history.initial_valid_loss = *row.valid_loss;
}

// In a long run nearly every validation is the best so far, so only so many bring a save about.
bool TrainingLoop::saves_as_best() const {
  constexpr Index kMostSaves = 100;
  const Index age = position_.step - position_.history.directory.retention.best.step;
  return better_.step == position_.step && age >= ceil_div(job.train.steps, kMostSaves);
}

bool TrainingLoop::ends_phase() const {
  return plan::phase_of_step(job, position_.step + 1) != plan::phase_of_step(job, position_.step);
}

// Only a new phase, or an audit or a validation with the next step, can delay the next chance to stop.
batch::Durations TrainingLoop::durations(const logging::MetricsRow& row, bool is_about_to_save) const {
  double delay = validation_.seconds_after(row);
  if (auditor_.is_due(row.step + 1)) delay += row.seconds;
  if (ends_phase()) {
    const TrainingPhase& next = job.phases[plan::phase_of_step(job, row.step + 1)];
    delay += start_seconds + static_cast<double>(next.global_batch * next.sequence) / row.tokens_per_s;
  }
  return {.step = row.seconds,
          .evaluation = delay,
          .save = position_.history.directory.save_time(),
          .is_saving = is_about_to_save || checkpoints.is_saving()};
}

void TrainingLoop::begin_save(bool is_timed) {
  if (!job.run.save) return;
  finish_save();
  const Index step = position_.step;
  store::History& history = position_.history;
  history.data = data.training->position_after(position_.samples);
  store::Retention& retention = history.directory.retention;
  retention.mark_milestones({step}, job.run.keep_every);
  if (is_timed) retention.mark_timed(step);
  if (better_.step == step) retention.best = better_;
  if (history.loss.skipped_in_a_row == 0 && health_of(history.loss, job.train.precision) == Health::sound) {
    retention.healthy_before = validated_step_ == step ? step : retention.healthy;
    retention.healthy = step;
  }
  clock.time(engine::Phase::save, [&] {
    checkpoints.begin_save(position_, state);
    recorder.sync();  // the checkpoint gets its name only in a later call
  });
  stop_rules.saved();
  saved_step_ = step;
  // All else was allocated before the first step, so a save is the peak.
  totals_.peak_rss_bytes = std::max(totals_.peak_rss_bytes, plan::private_memory());
}

void TrainingLoop::note_save(std::optional<double> seconds) {
  if (seconds) position_.history.directory.add_save(*seconds);
}

void TrainingLoop::finish_save() {
  clock.time(engine::Phase::save,
             [&] { note_save(checkpoints.finish(position_.history.directory.retention)); });
}

void TrainingLoop::save_last_step() {
  if (saved_step_ != position_.step) begin_save(/*is_timed=*/false);
  finish_save();
  checkpoints.release_space();
  recorder.sync();
}

void TrainingLoop::give_up(const Failure& failure) {
  finish_save();
  const std::string weights = describe_weights(ranks, plan.model.parameters, engine.state());
  throw std::runtime_error(fmt::format("{}; {}. {}. Try {}", failure.finding, weights,
                                       describe_way_back(job.run.dir, position_.history.directory.retention),
                                       failure.remedy));
}

// Audits see a small part of the work, so nothing that the node has had a part in can be trusted.
void TrainingLoop::end_for(const Fault& fault) {
  finish_save();
  recorder.sync();
  const std::string finding =
      fmt::format("the audit of step {} has failed: {}", position_.step + 1, fault.finding);
  if (fault.nodes.empty()) {
    throw std::runtime_error(fmt::format(
        "{}. The checkpoints stay as they are; check them with `lockstep replay {}` on other nodes", finding,
        job.run.dir));
  }
  const std::string way_back =
      checkpoints.distrust_after(position_.history.directory.retention.step_before(fault.nodes));
  ranks.on_root("the list of faulty nodes", [&] { store::add_faulty_nodes(directory.path(), fault.nodes); });
  throw std::runtime_error(
      fmt::format("{}. {}. The same command goes on from there, on nodes that are not in {}", finding,
                  way_back, (directory.path() / store::kFaultyNodesFile).string()));
}

logging::Summary TrainingLoop::write_summary() const {
  logging::RankTotals totals = totals_;
  if (totals.peak_rss_bytes == 0) totals.peak_rss_bytes = plan::private_memory();
  totals.phases = clock.seconds();
  logging::Summary summary = logging::summarise(ranks, job, plan, machine, data.image_bytes, totals);
  const store::History& history = position_.history;
  if (history.initial_valid_loss >= 0) summary.initial_valid_loss = history.initial_valid_loss;
  summary.history = history.directory;
  try {
    directory.write_summary(logging::to_json(summary, job, plan, machine, position_.step));
  } catch (const std::runtime_error& error) {
    log.warning("{}; the run goes on without it", error.what());
  }
  return summary;
}

}  // namespace lockstep::train
