#include "train/attempt.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <stdexcept>
#include <utility>

#include "core/error.hpp"
#include "train/batch_sizes.hpp"
#include "train/diagnosis.hpp"
#include "train/node.hpp"

namespace lockstep::train {
namespace {

constexpr std::string_view kRecorded = "metrics.csv to be written";
constexpr std::string_view kGentlerUpdates = "a lower optimizer.lr or more optimizer.warmup_steps";

bool is_multiple(Index step, Index period) { return period > 0 && step % period == 0; }

// Until a save has been timed, assume a busy file system.
double guess_save_seconds(const Plan& plan) {
  constexpr double kBytesPerSecond = 100e6;
  return 1 + plan.checkpoint_bytes() / kBytesPerSecond;
}

}  // namespace

Attempt::Attempt(const Parts& parts, store::CheckpointHeader position)
    : parts_(parts),
      position_(std::move(position)),
      loss_scale_(parts.job.train.loss_scale, parts.job.train.precision, position_.loss_scale),
      saved_step_(position_.step) {}

std::optional<batch::Stop> Attempt::run() {
  try {
    std::optional<batch::Stop> stop = loop();
    if (saved_step_ != position_.step) begin_save();
    parts_.clock.time(Phase::save, [&] { parts_.checkpoints.finish(); });
    return stop;
  } catch (const InputError&) {
    // All ranks are here, since they agree on errors in the data, and a save in flight is still good.
    parts_.checkpoints.finish();
    throw;
  }
}

std::optional<batch::Stop> Attempt::loop() {
  const Job& job = parts_.job;
  for (;;) {
    StepReport report = train_one_step();
    const Index step = position_.step;
    const bool finished = job.train.is_finished(step, position_.tokens);
    evaluate(report, finished);

    std::optional<batch::Stop> stop;
    if (!finished) stop = parts_.stop_rules.after_step(step, durations(report.row));
    report.is_last = finished || stop;
    parts_.ranks.agree(kRecorded, [&] {
      parts_.metrics.append(report.row);
      for (const auto& observer : parts_.observers) observer->add(report);
    });
    if (report.is_last) return stop;

    // For a report on the running job. It waits for the disk, so ever more rarely.
    if (tally_.steps == next_summary_) {
      write_summary();
      next_summary_ *= 10;
    }
    parts_.clock.time(Phase::save, [&] { parts_.checkpoints.poll(); });
    if (is_multiple(step, job.run.save_every) || is_multiple(step, job.run.keep_every.value_or(0)))
      begin_save();
  }
}

StepReport Attempt::train_one_step() {
  const Stopwatch watch;
  const PhaseSeconds phases_before = parts_.clock.seconds();
  const Index samples = BatchSizes(parts_.job.train).after(position_.samples);
  const double scale = loss_scale_.value();
  const optim::Progress done = progress();
  const Gradient gradient = parts_.stepper.compute_gradient(
      parts_.data.training, {position_.samples, position_.samples + samples}, scale, done);
  const bool applied = accept(gradient);
  if (applied) {
    // A save reads the live weights and moments, beside the passes above.
    parts_.clock.time(Phase::save, [&] { parts_.checkpoints.wait_until_read(); });
    parts_.stepper.update(gradient, done);
    ++position_.updates;
    if (optim::compresses(parts_.job.optimizer, done)) position_.error_ranks = parts_.ranks.size();
  } else {
    position_.skipped_samples += samples;
  }
  const double seconds = watch.seconds();

  const Index tokens = samples * parts_.job.model.sequence;
  ++position_.step;
  position_.samples += samples;
  position_.tokens += tokens;
  position_.loss_scale = loss_scale_.state();
  ++tally_.steps;
  tally_.tokens += tokens;
  tally_.step_seconds += seconds;
  const store::MetricsRow row{.step = position_.step,
                              .tokens = position_.tokens,
                              .loss = static_cast<float>(gradient.loss),
                              .lr = optim::learning_rate(parts_.job.optimizer, done),
                              .grad_norm = static_cast<float>(std::abs(gradient.norm)),  // no -nan
                              .loss_scale = scale,
                              .seconds = seconds,
                              .tokens_per_s = tokens / seconds,
                              .skipped = !applied};
  PhaseSeconds phases = parts_.clock.seconds();
  std::ranges::transform(phases, phases_before, phases.begin(), std::minus());
  return {.row = row,
          .batch = samples,
          .samples = position_.samples,
          .skipped_steps = position_.step - position_.updates,
          .next_lr = optim::learning_rate(parts_.job.optimizer, progress()),
          .next_loss_scale = loss_scale_.value(),
          .phases = phases};
}

optim::Progress Attempt::progress() const {
  return {position_.updates, position_.samples - position_.skipped_samples};
}

// Whether to apply the gradient or to skip the step. Every rank has the same loss and norm, so all agree.
bool Attempt::accept(const Gradient& gradient) {
  if (std::isfinite(gradient.loss) && std::isfinite(gradient.norm)) {
    loss_scale_.after_clean_step();
    return true;
  }
  if (loss_scale_.after_overflow()) return false;

  const Settings& settings = parts_.job.train;
  const std::string finding =
      fmt::format("in step {} the loss is {:.4g} and {}", position_.step + 1, gradient.loss,
                  describe_gradients(parts_.plan.model.parameters, gradient.squared_norms));
  if (settings.precision != Precision::fp16) give_up(finding, kGentlerUpdates);
  if (settings.loss_scale.fixed > 0) {
    give_up(fmt::format("{}, as in the {} steps before", finding, settings.loss_scale.window),
            "a lower train.loss_scale, or 0 for a dynamic one");
  }
  give_up(fmt::format("{}, even at the smallest loss scale, {}", finding, loss_scale_.value()),
          fmt::format("train.precision = bf16, a lower train.min_loss_scale, {}", kGentlerUpdates));
}

void Attempt::evaluate(StepReport& report, bool finished) {
  const Data& data = parts_.data;
  const Settings& settings = parts_.job.train;
  // Megatron's evaluations grow with its batch.
  report.evaluated_samples = data.validation_size.value_or(
      settings.eval_batches * (data.validation_runs_on ? report.batch : settings.global_batch));
  const auto validate = [&] {
    const Index first = data.validation_runs_on ? position_.validation_samples : 0;
    if (data.validation_runs_on) position_.validation_samples += report.evaluated_samples;
    const Loss loss = loss_over(data.validation, {first, first + report.evaluated_samples}, "validation");
    if (parts_.job.model.takes_images()) report.row.valid_accuracy = loss.accuracy();
    return static_cast<float>(loss.mean());
  };
  if (data.validation && is_multiple(position_.step, settings.eval_every))
    report.validation_loss = validate();
  if (data.validation && finished) {
    // The counter is saved as it was, so that an extended run validates as one that never ended.
    const Index counter = position_.validation_samples;
    report.closing_loss =
        report.validation_loss && !data.validation_runs_on ? *report.validation_loss : validate();
    position_.validation_samples = counter;
  }
  if (data.test && finished)
    report.test_loss = static_cast<float>(loss_over(data.test, {0, report.evaluated_samples}, "test").mean());
  report.row.valid_loss = report.validation_loss ? report.validation_loss : report.closing_loss;
}

Loss Attempt::loss_over(const ReadSample& read, Range samples, std::string_view split) {
  const Stopwatch watch;
  const Loss loss = parts_.stepper.evaluate(read, samples);
  longest_validation_ = std::max(longest_validation_, watch.seconds());
  if (!std::isfinite(loss.sum))
    give_up(fmt::format("after step {} the {} loss is {}", position_.step, split, loss.sum), kGentlerUpdates);
  return loss;
}

// Only a validation that follows the next step can delay the next chance to stop.
batch::Durations Attempt::durations(const store::MetricsRow& row) const {
  const Settings& settings = parts_.job.train;
  batch::Durations durations{.step = row.seconds, .save = parts_.checkpoints.longest_save_seconds()};
  if (durations.save == 0) durations.save = guess_save_seconds(parts_.plan);
  if (parts_.data.validation &&
      (row.step + 1 == settings.steps || is_multiple(row.step + 1, settings.eval_every))) {
    const auto size = parts_.data.validation_size;
    const Index batches = size ? ceil_div(*size, settings.global_batch) : settings.eval_batches;
    // A forward pass is a third of a step.
    durations.evaluation = longest_validation_ > 0 ? longest_validation_ : 0.5 * batches * row.seconds;
    if (row.step + 1 == settings.steps && parts_.data.test) durations.evaluation *= 3;
  }
  return durations;
}

void Attempt::begin_save() {
  if (!parts_.job.run.save) return;
  parts_.clock.time(Phase::save, [&] {
    parts_.ranks.agree(kRecorded, [&] {
      parts_.metrics.sync();
      for (const auto& observer : parts_.observers) observer->sync();
    });
    parts_.checkpoints.begin_save(position_, parts_.state);
  });
  saved_step_ = position_.step;
  // All else was allocated before the first step, so a save is the peak.
  tally_.peak_rss_bytes = std::max(tally_.peak_rss_bytes, private_memory());
}

void Attempt::give_up(const std::string& finding, std::string_view remedy) {
  parts_.checkpoints.finish();
  const std::string weights =
      describe_weights(parts_.ranks, parts_.plan.model.parameters, parts_.stepper.state());
  const std::string kept =
      saved_step_ > 0 ? fmt::format("The checkpoint of step {} is kept", saved_step_) : "Nothing was saved";
  throw std::runtime_error(fmt::format("{}; {}. {}. Try {}", finding, weights, kept, remedy));
}

Summary Attempt::write_summary() const {
  Tally tally = tally_;
  if (tally.peak_rss_bytes == 0) tally.peak_rss_bytes = private_memory();
  tally.phases = parts_.clock.seconds();
  const Summary summary =
      summarise(parts_.ranks, parts_.plan, parts_.machine, parts_.data.image_bytes, tally);
  parts_.directory.write_summary(to_json(summary, parts_.job, parts_.plan, parts_.machine, position_.step));
  return summary;
}

}  // namespace lockstep::train
