#include "train/attempt.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "core/error.hpp"
#include "train/diagnosis.hpp"
#include "train/node.hpp"
#include "train/report.hpp"

namespace lockstep::train {
namespace {

bool is_multiple(Index step, Index period) { return period > 0 && step % period == 0; }

// Until a save has been timed, assume a busy file system.
double guess_save_seconds(const Plan& plan) {
  constexpr double kBytesPerSecond = 100e6;
  return 1 + plan.checkpoint_bytes() / kBytesPerSecond;
}

}  // namespace

Attempt::Attempt(const Parts& parts, store::CheckpointHeader position)
    : parts_(parts), position_(std::move(position)), saved_step_(position_.step) {}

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
  ProgressLog progress(parts_.log, job, parts_.plan.model.flops_per_token, parts_.machine.peak());
  for (;;) {
    store::MetricsRow row = train_one_step();
    const bool finished = row.step == job.train.steps;
    if (parts_.data.validation && (finished || is_multiple(row.step, job.train.eval_every)))
      row.valid_loss = validate();
    parts_.ranks.agree("metrics.csv to be written", [&] { parts_.metrics.append(row); });

    std::optional<batch::Stop> stop;
    if (!finished) stop = parts_.stop_rules.after_step(row.step, durations(row));
    progress.add(row, finished || stop);
    if (finished || stop) return stop;

    parts_.clock.time(Phase::save, [&] { parts_.checkpoints.poll(); });
    if (is_multiple(row.step, job.run.save_every) || is_multiple(row.step, job.run.keep_every.value_or(0)))
      begin_save();
  }
}

store::MetricsRow Attempt::train_one_step() {
  const Stopwatch watch;
  const Gradient gradient = parts_.stepper.compute_gradient(parts_.data.training, position_.samples);
  if (!std::isfinite(gradient.loss) || !std::isfinite(gradient.norm)) {
    give_up(fmt::format("in step {} the loss is {:.4g} and {}", position_.step + 1, gradient.loss,
                        describe_gradients(parts_.plan.model.parameters, gradient.squared_norms)));
  }
  // A save reads the live weights and moments, beside the passes above.
  parts_.clock.time(Phase::save, [&] { parts_.checkpoints.wait_until_read(); });
  const double lr = parts_.stepper.update(gradient, position_.updates);
  const double seconds = watch.seconds();

  const Index samples = parts_.job.train.global_batch;
  const Index tokens = samples * parts_.job.model.sequence;
  ++position_.step;
  ++position_.updates;
  position_.samples += samples;
  position_.tokens += tokens;
  ++tally_.steps;
  tally_.step_seconds += seconds;
  return {.step = position_.step,
          .tokens = position_.tokens,
          .loss = static_cast<float>(gradient.loss),
          .lr = lr,
          .grad_norm = static_cast<float>(gradient.norm),
          .loss_scale = position_.loss_scale,
          .seconds = seconds,
          .tokens_per_s = tokens / seconds};
}

float Attempt::validate() {
  const Settings& settings = parts_.job.train;
  const Stopwatch watch;
  double sum = 0;
  for (Index batch = 0; batch < settings.eval_batches; ++batch) {
    sum += parts_.stepper.evaluate(parts_.data.validation, batch * settings.global_batch);
  }
  longest_validation_ = std::max(longest_validation_, watch.seconds());
  if (!std::isfinite(sum))
    give_up(fmt::format("after step {} the validation loss is {}", position_.step, sum));
  return static_cast<float>(sum / settings.eval_batches);
}

// Only a validation that follows the next step can delay the next chance to stop.
batch::Durations Attempt::durations(const store::MetricsRow& row) const {
  const Settings& settings = parts_.job.train;
  batch::Durations durations{.step = row.seconds, .save = parts_.checkpoints.longest_save_seconds()};
  if (durations.save == 0) durations.save = guess_save_seconds(parts_.plan);
  if (parts_.data.validation &&
      (row.step + 1 == settings.steps || is_multiple(row.step + 1, settings.eval_every))) {
    // A forward pass is a third of a step.
    durations.evaluation =
        longest_validation_ > 0 ? longest_validation_ : 0.5 * settings.eval_batches * row.seconds;
  }
  return durations;
}

void Attempt::begin_save() {
  parts_.clock.time(Phase::save, [&] {
    parts_.ranks.agree("metrics.csv to be written", [&] { parts_.metrics.sync(); });
    parts_.checkpoints.begin_save(position_, parts_.state);
  });
  saved_step_ = position_.step;
  // All else was allocated before the first step, so a save is the peak.
  tally_.peak_rss_bytes = std::max(tally_.peak_rss_bytes, private_memory());
}

void Attempt::give_up(const std::string& finding) {
  parts_.checkpoints.finish();
  const std::string weights =
      describe_weights(parts_.ranks, parts_.plan.model.parameters, parts_.stepper.state());
  const std::string kept =
      saved_step_ > 0 ? fmt::format("The checkpoint of step {} is kept", saved_step_) : "Nothing was saved";
  throw std::runtime_error(fmt::format("{}; {}. {}. Try a lower optimizer.lr or more optimizer.warmup_steps",
                                       finding, weights, kept));
}

Tally Attempt::tally() const {
  Tally tally = tally_;
  tally.phases = parts_.clock.seconds();
  return tally;
}

}  // namespace lockstep::train
