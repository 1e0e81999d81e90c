#include "core/error.hpp"
#include "input/sections.hpp"

namespace lockstep::input {
namespace {

void check_compression(const train::Job& job) {
  const optim::Settings& optimizer = job.optimizer;
  if (optimizer.type != optim::Rule::one_bit_adam) {
    if (!optimizer.freeze_step) return;
    throw SettingError("optimizer.freeze_step",
                       "is for optimizer.type = onebit-adam; set that, or remove it");
  }
  if (job.zero.stage != 0) {
    throw SettingError(
        "optimizer.type",
        fmt::format("does not go with zero.stage = {}, since each rank adds its own gradient to "
                    "the whole first moment; set zero.stage = 0, or use adamw",
                    job.zero.stage));
  }
  if (!optimizer.freeze_step) {
    throw SettingError("optimizer.type",
                       "needs optimizer.freeze_step, the length of its warm-up; give about a fifth of "
                       "train.steps, and more than optimizer.warmup_steps");
  }
}

}  // namespace

std::vector<Key> optimizer_keys(Targets& targets) {
  using enum OnResume;
  const train::Settings& train = targets.job.train;
  optim::Settings& optimizer = targets.job.optimizer;

  // clang-format off
  return {
    {"optimizer.type", choice(optimizer.type, {"adamw", "onebit-adam"}), is("adamw"), guarded,
     "The update rule. onebit-adam is for slow networks, and its result depends on the number of ranks."},
    {"optimizer.lr", real(optimizer.lr, 0, 1e30), required(), guarded,
     "The learning rate at the end of the warm-up."},
    {"optimizer.min_lr", real(optimizer.min_lr, 0, 1e30), is("0"), guarded,
     "The learning rate at the end of the decay; at most optimizer.lr."},
    {"optimizer.schedule", choice(optimizer.schedule, {"constant", "linear", "cosine", "inverse-square-root"}),
     is("cosine"), guarded,
     "How the learning rate decays after the warm-up."},
    {"optimizer.convention", choice(optimizer.warmup, {"megatron", "deepspeed-linear", "deepspeed-log"}),
     is("megatron"), guarded,
     "Whose schedule to follow: Megatron's, which rises linearly from 0, or DeepSpeed's Warmup family."},
    {"optimizer.warmup_start_lr", real(optimizer.warmup_start_lr, 0, 1e30), is("0"), guarded,
     "Where DeepSpeed's warm-ups start."},
    {"optimizer.warmup_steps", count(optimizer.warmup_steps, 0, kMostSteps), is("0"), guarded,
     "Steps over which the learning rate rises."},
    {"optimizer.decay_steps", count(optimizer.decay_steps, 1, kMostSteps),
     follows("train.steps", [&] { return train.steps; }), guarded,
     "The step at which the decay ends, counting the warm-up."},
    {"optimizer.warmup_samples", real(optimizer.warmup_samples, 0, 1e18), is("0"), guarded,
     "Samples over which the learning rate rises, with optimizer.decay_samples."},
    {"optimizer.decay_samples", count(optimizer.decay_samples, 1, kMostRunTokens), unset("the schedule counts steps"),
     guarded,
     "Makes the schedule count samples, as a growing batch needs, and ends the decay after this many."},
    {"optimizer.beta1", real(optimizer.beta1, 0, 0.999999), is("0.9"), guarded,
     "Decay of the gradient's running mean."},
    {"optimizer.beta2", real(optimizer.beta2, 0, 0.999999), is("0.999"), guarded,
     "Decay of the squared gradient's running mean."},
    {"optimizer.epsilon", real(optimizer.epsilon, 1e-30, 1), is("1e-8"), guarded,
     "Added to the update's denominator."},
    {"optimizer.weight_decay", real(optimizer.weight_decay, 0, 100), is("0.01"), guarded,
     "Decoupled weight decay."},
    {"optimizer.clip", real(optimizer.clip, 0, 1e30), is("1"), guarded,
     "The largest global gradient norm; 0: no limit."},
    {"optimizer.freeze_step", count(optimizer.freeze_step, 1, kMostSteps), unset("onebit-adam needs it"), guarded,
     "The updates of AdamW after which onebit-adam freezes the second moment, and sends only signs."},
  };
  // clang-format on
}

void check_optimizer(const train::Job& job) {
  const optim::Settings& optimizer = job.optimizer;
  check_compression(job);
  if (optimizer.min_lr > optimizer.lr) {
    throw SettingError(
        "optimizer.min_lr",
        fmt::format("is above optimizer.lr = {}; lower it, or raise optimizer.lr", optimizer.lr));
  }
  if (optimizer.warmup == optim::Warmup::megatron) {
    if (optimizer.warmup_start_lr > 0)
      throw SettingError("optimizer.warmup_start_lr",
                         "is for DeepSpeed's warm-ups; set optimizer.convention to one, or remove it");
  } else if (optimizer.decay_samples || optimizer.schedule == optim::Decay::inverse_square_root) {
    throw SettingError("optimizer.convention",
                       "counts steps, and has no inverse-square-root decay; use megatron");
  }
  if (optimizer.decay_samples && optimizer.warmup_steps > 0)
    throw SettingError("optimizer.warmup_steps",
                       "does not go with optimizer.decay_samples; give optimizer.warmup_samples instead");
  if (!optimizer.decay_samples && optimizer.warmup_samples > 0)
    throw SettingError("optimizer.warmup_samples",
                       "needs optimizer.decay_samples; give that too, or use optimizer.warmup_steps");
}

}  // namespace lockstep::input
