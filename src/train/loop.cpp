#include "train/loop.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "core/random.hpp"
#include "plan/batch_sizes.hpp"
#include "plan/node.hpp"
#include "train/health.hpp"
#include "train/start.hpp"

namespace lockstep::train {
namespace {

bool is_multiple(Index step, Index period) { return period > 0 && step % period == 0; }

// That they take, where a context is computed once for all its choices.
double tokens_in(std::span<const data::Task> tasks) {
  Index tokens = 0;
  for (const data::Task& task : tasks) {
    for (const void* context = nullptr; const data::Passage& passage : task.passages) {
      const bool is_new = std::exchange(context, passage.context.get()) != passage.context.get();
      tokens += is_new ? passage.length() : passage.targets();
    }
  }
  return static_cast<double>(tokens);
}

}  // namespace

TrainingLoop::TrainingLoop(const LoopContext& context, store::CheckpointHeader position)
    : LoopContext(context),
      position_(std::move(position)),
      loss_scale_(job.train.loss_scale, job.train.precision, position_.loss_scale),
      read_(as_function(data.training)),
      saved_step_(position_.step) {}

std::optional<batch::Stop> TrainingLoop::run() {
  std::optional<batch::Stop> stop;
  try {
    stop = loop();
  } catch (const InputError&) {
    // All ranks are here, since they agree on errors in the data, and the weights are sound.
    try {
      save_last_step();
    } catch (const std::runtime_error& failure) {
      log.warning("{}", failure.what());
    }
    throw;
  }
  save_last_step();
  return stop;
}

std::optional<batch::Stop> TrainingLoop::loop() {
  const RunSettings& run = job.run;
  if (position_.step == 0 && job.starts_from_weights()) validate_first_weights();
  for (;;) {
    const Evaluations evaluations = plan_evaluations();
    check_samples(evaluations);
    logging::StepReport report = train_one_step();
    const Index step = position_.step;
    const bool finished = job.train.is_finished(step, position_.tokens);
    try {
      evaluate(report, evaluations);
    } catch (const InputError&) {
      recorder.add(report);
      throw;
    }
    clock.time(engine::Phase::save,
               [&] { note_save(checkpoints.poll(position_.history.directory.retention)); });
    const bool is_regular =
        is_multiple(step, run.save_every) || is_multiple(step, run.keep_every.value_or(0));
    const bool saves = is_regular || saves_as_best();
    const batch::StopDecision decision =
        finished ? batch::StopDecision{} : stop_rules.after_step(step, durations(report.row, saves));
    report.is_last = finished || decision.stop;

    recorder.add(report);
    if (report.is_last) return decision.stop;
    watch_health();
    // For a report on the running job. It waits for the disk, so ever more rarely.
    if (totals_.steps == next_summary_) {
      write_summary();
      next_summary_ *= 10;
    }
    // To pause in time, a job has to know how long a save takes.
    const bool measures =
        run.save && stop_rules.has_deadline() && position_.history.directory.save_seconds.empty();
    if (saves || decision.save_is_due || measures) begin_save(/*is_timed=*/!is_regular);
    if (!measures) continue;
    finish_save();
    if (auto stop = stop_rules.after_step(step, durations(report.row, false)).stop) return stop;
  }
}

logging::StepReport TrainingLoop::train_one_step() {
  const Stopwatch watch;
  const engine::PhaseSeconds phases_before = clock.seconds();
  const Index samples = plan::BatchSizes(job.train).after(position_.samples);
  const double scale = loss_scale_.value();
  const optim::Progress done = progress_of(position_);
  const engine::Gradient gradient =
      engine.compute_gradient(read_, {position_.samples, position_.samples + samples}, scale, done);
  review_checkpoint(gradient);
  const bool applied = accept(gradient);
  if (applied) {
    // A save reads the live weights and moments, beside the passes above.
    clock.time(engine::Phase::save, [&] { checkpoints.wait_until_read(); });
    engine.update(gradient, done);
    ++position_.updates;
    if (engine.reducer().uses_rank_state()) position_.error_ranks = ranks.size();
  } else {
    position_.skipped_samples += samples;
  }
  const double seconds = watch.seconds();

  const Index tokens = samples * job.model.sequence;
  ++position_.step;
  position_.samples += samples;
  position_.tokens += tokens;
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
                                .skipped = !applied};
  engine::PhaseSeconds phases = clock.seconds();
  std::ranges::transform(phases, phases_before, phases.begin(), std::minus());
  return {.row = row,
          .batch = samples,
          .samples = position_.samples,
          .skipped_steps = position_.step - position_.updates,
          .next_lr = optim::learning_rate(job.optimizer, progress_of(position_)),
          .next_loss_scale = loss_scale_.value(),
          .phases = phases};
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
  if (std::isfinite(gradient.loss) && std::isfinite(gradient.norm)) {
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
      give_up(fmt::format("{}, as in the {} steps before", finding, kMostSkippedInARow), kGentlerUpdates);
    log.warning("{}; the step is skipped", finding);
    return false;
  }
  if (settings.loss_scale.fixed > 0) {
    give_up(fmt::format("{}, as in the {} steps before", finding, settings.loss_scale.window),
            "a lower train.loss_scale, or 0 for a dynamic one");
  }
  give_up(fmt::format("{}, even at the smallest loss scale, {}", finding, loss_scale_.value()),
          fmt::format("train.precision = bf16, a lower train.min_loss_scale, {}", kGentlerUpdates));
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

// Those that will follow the next step.
TrainingLoop::Evaluations TrainingLoop::plan_evaluations() const {
  const TrainSettings& settings = job.train;
  const HeldOut& validation = data.validation;
  const Index batch = plan::BatchSizes(settings).after(position_.samples);
  const bool finishes =
      settings.is_finished(position_.step + 1, position_.tokens + batch * job.model.sequence);
  Evaluations planned;
  if (validation.read && is_multiple(position_.step + 1, settings.eval_every))
    planned.periodic = samples_of(validation, position_.validation_samples);
  if (validation.read && finishes)
    planned.closing = samples_of(validation, position_.validation_samples + planned.periodic.size());
  if (data.test.read && finishes) planned.test = samples_of(data.test, 0);
  planned.scores_tasks = finishes || is_multiple(position_.step + 1, settings.eval_every);
  return planned;
}

Range TrainingLoop::samples_of(const HeldOut& set, Index first) const {
  return set.samples(job.train, position_.samples, first);
}

// A fault in them shows before the step, so that the run is saved where it can go on as if unbroken.
void TrainingLoop::check_samples(const Evaluations& planned) const {
  if (planned.periodic.empty() && planned.closing.empty() && planned.test.empty()) return;
  ranks.agree("the others to read their samples", [&] {
    const auto sizes = plan.objective.fields(job.model);
    std::vector<std::int32_t> words(std::accumulate(sizes.begin(), sizes.end(), Index{0}));
    const auto read_share = [&](const HeldOut& set, Range samples) {
      const Range mine = share_of(samples.size(), ranks.size(), ranks.rank());
      for (Index number = mine.begin; number < mine.end; ++number)
        set.read(samples.begin + number, engine::sample_in(words, sizes, 1, 0));
    };
    read_share(data.validation, planned.periodic);
    read_share(data.validation, planned.closing);
    read_share(data.test, planned.test);
  });
}

void TrainingLoop::evaluate(logging::StepReport& report, const Evaluations& planned) {
  const HeldOut& validation = data.validation;
  const auto validate = [&](Range samples) { return loss_over(validation, samples, &report.row.validation); };
  if (!planned.periodic.empty()) report.validation_loss = validate(planned.periodic);
  // The closing one does not move the counter, so that an extended run validates as one that never ended.
  if (!validation.size) position_.validation_samples += planned.periodic.size();
  if (!planned.closing.empty())
    report.closing_loss =
        validation.size && !planned.periodic.empty() ? report.validation_loss : validate(planned.closing);
  if (!planned.test.empty()) report.test_loss = loss_over(data.test, planned.test);
  if (planned.scores_tasks) report.row.tasks = score_tasks();
  report.validated_samples = planned.closing.size();
  report.tested_samples = planned.test.size();
  report.row.valid_loss = report.validation_loss ? report.validation_loss : report.closing_loss;
  if (!report.row.valid_loss) return;
  add_validation(position_.history.loss, *report.row.valid_loss);
  validated_step_ = position_.step;
  if (!job.run.keep_best) return;
  const store::Validated validated{position_.step, *report.row.valid_loss, hash_of_validation()};
  if (position_.history.directory.retention.compare_with_best(validated)) better_ = validated;
}

// It moves no counter, so the run's other validations are as without it.
void TrainingLoop::validate_first_weights() {
  logging::MetricsRow row;
  if (data.validation.read)
    row.valid_loss = loss_over(data.validation, samples_of(data.validation, 0), &row.validation);
  row.tasks = score_tasks();
  recorder.add_first_validation(row);
  if (row.valid_loss && std::isfinite(*row.valid_loss))
    position_.history.initial_valid_loss = *row.valid_loss;
}

std::vector<data::TaskScore> TrainingLoop::score_tasks() {
  const Stopwatch watch;
  std::vector<data::TaskScore> scores;
  for (const data::Task& task : tasks) scores.push_back(task.score(engine.log_probabilities(task.passages)));
  task_seconds_ = watch.seconds();
  return scores;
}

// Another split, blend, sequence or count shows in the first sample or the last. Megatron's draws differ each
// time, and stand for the same set.
std::uint64_t TrainingLoop::hash_of_validation() const {
  const Index size = data.validation.size.value_or(0);
  RandomKey hash = RandomKey(size).at(job.model.sequence).at(position_.history.data.validation);
  hash = hash.at(fmt::format("{}", job.dpo.beta));  // which scales the loss
  if (size == 0) return hash.bits();
  const auto sizes = plan.objective.fields(job.model);
  std::vector<std::int32_t> words(std::accumulate(sizes.begin(), sizes.end(), Index{0}));
  const data::Sample sample = engine::sample_in(words, sizes, 1, 0);
  for (const Index number : {Index{0}, size - 1}) {
    data.validation.read(number, sample);
    for (const std::int32_t target : sample.targets) hash = hash.at(target);
  }
  return hash.bits();
}

// In a long run nearly every validation is the best so far, so only so many bring a save about.
bool TrainingLoop::saves_as_best() const {
  constexpr Index kMostSaves = 100;
  const Index age = position_.step - position_.history.directory.retention.best.step;
  return better_.step == position_.step && age >= ceil_div(job.train.steps, kMostSaves);
}

// Nothing if the samples have no targets.
std::optional<float> TrainingLoop::loss_over(const HeldOut& set, Range samples, engine::Loss* metrics) {
  const Stopwatch watch;
  const engine::Loss loss = engine.evaluate(set.read, samples);
  longest_validation_ = std::max(longest_validation_, watch.seconds());
  if (loss.targets == 0) {
    log.warning("the evaluation after step {} has no loss: its samples have nothing to predict",
                position_.step);
    return std::nullopt;
  }
  if (metrics != nullptr) *metrics = loss;
  return static_cast<float>(loss.mean());
}

// Only a validation that follows the next step can delay the next chance to stop.
batch::Durations TrainingLoop::durations(const logging::MetricsRow& row, bool is_about_to_save) const {
  const TrainSettings& settings = job.train;
  batch::Durations durations{.step = row.seconds,
                             .save = position_.history.directory.save_time(),
                             .is_saving = is_about_to_save || checkpoints.is_saving()};
  const HeldOut& validation = data.validation;
  if (row.step + 1 != settings.steps && !is_multiple(row.step + 1, settings.eval_every)) return durations;
  if (validation.read) {
    const Index batches =
        validation.size ? ceil_div(*validation.size, settings.global_batch) : settings.drawn_batches();
    // A forward pass is a third of a step.
    durations.evaluation = longest_validation_ > 0 ? longest_validation_ : 0.5 * batches * row.seconds;
    if (row.step + 1 == settings.steps && data.test.read) durations.evaluation *= 3;
  }
  durations.evaluation += task_seconds_ > 0 ? task_seconds_ : 0.5 * tokens_in(tasks) / row.tokens_per_s;
  return durations;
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

void TrainingLoop::give_up(const std::string& finding, std::string_view remedy) {
  finish_save();
  const std::string weights = describe_weights(ranks, plan.model.parameters, engine.state());
  throw std::runtime_error(fmt::format("{}; {}. {}. Try {}", finding, weights,
                                       describe_way_back(job.run.dir, position_.history.directory.retention),
                                       remedy));
}

logging::Summary TrainingLoop::write_summary() const {
  logging::RankTotals totals = totals_;
  if (totals.peak_rss_bytes == 0) totals.peak_rss_bytes = plan::private_memory();
  totals.phases = clock.seconds();
  logging::Summary summary = logging::summarise(ranks, job, plan, machine, data.image_bytes, totals);
  const store::History& history = position_.history;
  if (history.initial_valid_loss >= 0) summary.initial_valid_loss = history.initial_valid_loss;
  summary.best = history.directory.retention.best;
  try {
    directory.write_summary(logging::to_json(summary, job, plan, machine, position_.step));
  } catch (const std::runtime_error& error) {
    log.warning("{}; the run goes on without it", error.what());
  }
  return summary;
}

}  // namespace lockstep::train
