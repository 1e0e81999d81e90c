#include "core/error.hpp"
#include "input/automatic.hpp"
#include "input/sections.hpp"

namespace lockstep::input {
namespace {

constexpr Index kMostMicroBatchTokens = 1 << 24;
constexpr double kUsualBeta = 0.1;  // the defaults of dpo.beta and train.spike_steps
constexpr Index kUsualSpikeSteps = 10;

}  // namespace

void check_rampup(const TrainSettings& train) {
  const Rampup& rampup = train.rampup;
  if (!rampup.start) {
    if (rampup.samples > 0)
      throw SettingError("train.rampup_samples", "needs train.rampup_start; give that too, or remove it");
    return;
  }
  const std::string whole =
      fmt::format("is not a multiple of train.micro_batch = {}; make it one", train.micro_batch);
  if (*rampup.start % train.micro_batch != 0) throw SettingError("train.rampup_start", whole);
  if (rampup.increment % train.micro_batch != 0) throw SettingError("train.rampup_increment", whole);
  const Index growth = train.global_batch - *rampup.start;
  if (growth <= 0) {
    throw SettingError(
        "train.rampup_start",
        fmt::format("is not below train.global_batch = {}; lower it, or remove it", train.global_batch));
  }
  if (growth % rampup.increment != 0) {
    throw SettingError("train.rampup_increment",
                       fmt::format("does not lead from {} to train.global_batch = {}; use a divisor of {}",
                                   *rampup.start, train.global_batch, growth));
  }
  if (rampup.samples == 0)
    throw SettingError("train.rampup_samples",
                       "leaves the batch no time to grow; give the samples that the ramp-up takes");
}

std::vector<Key> train_keys(Targets& targets) {
  using enum OnResume;
  TrainSettings& train = targets.job.train;
  optim::ScaleSettings& scale = train.loss_scale;

  // clang-format off
  return {
    {"train.objective", choice(train.objective, {"next-token", "dpo"}), is("next-token"), fixed,
     "The cross-entropy of each next token, or direct preference optimization on pairs.", {}, texts(targets)},
    {"train.z_loss", real(train.z_loss, 0, 1), is("0"), guarded,
     "Also trains on this times the square of each token's log-sum-exp; usually 1e-4. The reported losses leave it out.", {}, texts(targets)},
    {"train.steps", count(train.steps, 1, kMostSteps), required(), free,
     "Steps in the whole run, skipped ones included. Raise it to extend a run.",
     {{"train.epochs", "train.samples"}, follows(kOtherLengths, [&] { return targets.steps; })}},
    {"train.epochs", real(train.epochs, 1e-12, 1e6), unset(), free,
     "Passes over the training data, such as 2.5, instead of train.steps; rounded up to whole steps."},
    {"train.samples", count(train.samples, 1, kMostRunTokens), unset(), free,
     "Samples in the whole run, instead of train.steps; rounded down to whole steps."},
    {"train.tokens", count(train.tokens, 1, kMostRunTokens), unset(), free,
     "Ends the run at the step that reaches this many tokens, if that comes first. The schedule does not follow it.",
     {}, texts(targets)},
    {"train.global_batch", count(train.global_batch, 1, kMostBatch), is("8"), guarded,
     "Samples per update, whatever the number of ranks; a multiple of train.micro_batch."},
    {"train.micro_batch", never_auto(count(train.micro_batch, 1, kMostBatch), kChangesBits), is("1"), guarded,
     "Samples that a rank computes at once."},
    {"train.rampup_start", count(train.rampup.start, 1, kMostBatch), unset(), guarded,
     "The global batch of the first step, if it is to grow to train.global_batch."},
    {"train.rampup_increment", count(train.rampup.increment, 1, kMostBatch),
     follows("train.micro_batch", [&] { return train.micro_batch; }), guarded,
     "What the global batch grows by at a time."},
    {"train.rampup_samples", count(train.rampup.samples, 0, kMostSteps), is("0"), guarded,
     "The samples over which it grows."},
    {"train.precision", choice(train.precision, Words(kPrecisionNames.begin(), kPrecisionNames.end())), is("fp32"), guarded,
     "The type of working weights, activations and gradient messages."},
    {"train.loss_scale", real(scale.fixed, 0, 1e30), is("0"), guarded,
     "What fp16 multiplies the loss by; 0: dynamic, by the five keys below."},
    {"train.initial_loss_scale", real(scale.initial, 1e-30, 1e30), is("65536"), guarded,
     "The dynamic loss scale of the first step."},
    {"train.min_loss_scale", real(scale.minimum, 1e-30, 1e30), is("1"), guarded,
     "An overflow at this scale ends the run."},
    {"train.loss_scale_window", count(scale.window, 1, kMostSteps), is("1000"), guarded,
     "The scale doubles after this many steps without an overflow."},
    {"train.hysteresis", count(scale.hysteresis, 1, kMostSteps), is("2"), guarded,
     "The scale halves from this overflow on, counted since it last doubled."},
    {"train.consecutive_hysteresis", flag(scale.consecutive_hysteresis), is("false"), guarded,
     "Count only overflows in a row towards train.hysteresis."},
    {"train.recompute", or_auto(choice(train.recompute, {"none", "full"}), "none"), is("none"), free,
     "With full, only each block's input is kept, and the backward pass recomputes the rest."},
    {"train.seed", count(train.seed, 0, std::numeric_limits<Index>::max()), is("1234"), guarded,
     "Decides the initial weights, the order of samples and the dropout masks."},
    {"train.reproducible", flag(targets.job.zero.reproducible), is("true"), guarded,
     "false allows a GPU's faster attention, whose bits vary from run to run. It changes nothing on CPUs."},
    {"train.eval_every", count(train.eval_every, 0, kMostSteps), is("1000"), free,
     "Steps between validations, with one more after the last step, and one of model.from's weights; 0: never."},
    {"train.eval_batches", count(train.eval_batches, 1, kMostBatch), unset("the whole set if that is small, or else 10"), free,
     "Global batches in a validation; in the stream order, the same ones each time.", {}, texts(targets)},
    {"train.rollback_every", count(train.rollback_every, 1, kMostSteps), unset("a loss spike is only reported"), guarded,
     "After a loss spike, go back to the last healthy multiple of this step, and skip the batches since."},
    {"train.spike_steps", count(train.spike_steps, 1, kMostSteps), is("10"), guarded,
     "The steps with a high loss that make a spike, with train.rollback_every."},
    {"train.rollbacks", count(train.rollbacks, 1, 1000), is("3"), free,
     "How often a run may go back without getting past the spike. The next time it fails."},
    {"dpo.beta", real(targets.job.dpo.beta, 1e-6, 100), is("0.1"), guarded,
     "With train.objective = dpo: the higher, the closer the model stays to its initial weights.", {}, texts(targets)},
  };
  // clang-format on
}

void check_train(const Job& job) {
  const model::Settings& model = job.model;
  const TrainSettings& train = job.train;
  if (const Index excess = train.global_batch % train.micro_batch; excess != 0) {
    throw SettingError(
        "train.global_batch",
        fmt::format("is not a multiple of train.micro_batch = {}; use {}, or a micro_batch of {}",
                    train.micro_batch, train.global_batch - excess + train.micro_batch,
                    divisors(train.global_batch, train.micro_batch)));
  }
  if (const Index most = kMostMicroBatchTokens / model.sequence; train.micro_batch > most) {
    throw SettingError("train.micro_batch",
                       fmt::format("times model.sequence = {} is more than {} tokens; use at most {}",
                                   model.sequence, kMostMicroBatchTokens, most));
  }
  if (const Index most = kMostRunTokens / (train.global_batch * model.sequence); train.steps > most) {
    throw SettingError("train.steps",
                       fmt::format("makes a run of more than 1e18 tokens; use at most {}", most));
  }
  check_rampup(train);
  if (train.z_loss > 0 && train.objective == ObjectiveKind::dpo)
    throw SettingError("train.z_loss", "is for train.objective = next-token; remove it");
  if (job.dpo.beta != kUsualBeta && job.model.family->data == model::DataKind::tokens &&
      train.objective != ObjectiveKind::dpo)
    throw SettingError("dpo.beta", "is for train.objective = dpo; set that, or remove it");
  if (train.spike_steps != kUsualSpikeSteps && !train.rollback_every)
    throw SettingError("train.spike_steps", "needs train.rollback_every; give that too, or remove it");
  if (train.rollback_every && !job.run.save)
    throw SettingError("train.rollback_every",
                       "needs checkpoints to go back to; remove it, or run.save = false");
  if (train.loss_scale.minimum > train.loss_scale.initial) {
    throw SettingError("train.min_loss_scale", fmt::format("is above train.initial_loss_scale = {}; lower it",
                                                           train.loss_scale.initial));
  }
}

}  // namespace lockstep::input
