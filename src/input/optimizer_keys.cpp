#include "core/error.hpp"
#include "input/sections.hpp"
#include "optim/optimizer.hpp"

namespace lockstep::input {
namespace {

constexpr double kUsualMomentum = 0.9;  // the default of optimizer.momentum
constexpr Index kUsualNewtonSchulzSteps = 5;

// The usual value of a key, and another for one rule.
Default usually(std::string_view description, const optim::Rule& rule, double usual, optim::Rule exception,
                double its) {
  return {Default::Kind::computed, description,
          [=, &rule] { return fmt::to_string(rule == exception ? its : usual); }};
}

// The same for what Muon shares with SGD.
Default unless_muon(const optim::Rule& rule, std::string_view usual, std::string_view its) {
  return {Default::Kind::follows, "optimizer.type",
          [=, &rule] { return std::string(rule == optim::Rule::muon ? its : usual); }};
}

// Every rule accepts the keys that several have, so that one override can try another.
void check_rule(const optim::Settings& optimizer) {
  using enum optim::Rule;
  const auto only_for = [](bool applies, std::string_view types, const char* key, bool is_changed) {
    if (is_changed && !applies)
      throw SettingError(key, fmt::format("is for optimizer.type = {}; set that, or remove it", types));
  };
  const optim::Rule type = optimizer.type;
  only_for(optim::has_correction(type) || type == muon, "adamw, adam, lamb or muon",
           "optimizer.bias_correction", optimizer.correction != optim::Correction::moments);
  only_for(type == sgd || type == muon, "sgd or muon", "optimizer.momentum",
           optimizer.momentum != kUsualMomentum);
  only_for(type == sgd || type == muon, "sgd or muon", "optimizer.nesterov", optimizer.nesterov);
  only_for(type == muon, "muon", "optimizer.ns_steps", optimizer.muon.ns_steps != kUsualNewtonSchulzSteps);
  only_for(type == muon, "muon", "optimizer.adjust_lr",
           optimizer.muon.adjust_lr != optim::Orthogonalisation::Adjustment::match_rms_adamw);
  only_for(type == lamb, "lamb", "optimizer.min_trust", optimizer.trust.least > 0);
  only_for(type == lamb, "lamb", "optimizer.max_trust", optimizer.trust.most.has_value());
  only_for(type == one_bit_adam, "onebit-adam", "optimizer.freeze_step", optimizer.freeze_step.has_value());
  if (type == sgd && optimizer.nesterov && optimizer.momentum == 0)
    throw SettingError("optimizer.nesterov", "needs a momentum; give optimizer.momentum, such as 0.9");
  if (const auto most = optimizer.trust.most; most && optimizer.trust.least > *most) {
    throw SettingError("optimizer.min_trust",
                       fmt::format("is above optimizer.max_trust = {}; lower it, or raise that", *most));
  }
}

void check_compression(const Job& job) {
  const optim::Settings& optimizer = job.optimizer;
  if (optimizer.type != optim::Rule::one_bit_adam) return;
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

void check_cooldown(const optim::Settings& optimizer) {
  if (optimizer.decay_samples && optimizer.cooldown_steps)
    throw SettingError("optimizer.cooldown_steps",
                       "does not go with optimizer.decay_samples; give optimizer.cooldown_samples instead");
  if (!optimizer.decay_samples && optimizer.cooldown_samples)
    throw SettingError("optimizer.cooldown_samples",
                       "needs optimizer.decay_samples; give that too, or use optimizer.cooldown_steps");
  if (optimizer.schedule != optim::Decay::wsd && (optimizer.cooldown_steps || optimizer.cooldown_samples)) {
    const char* key = optimizer.cooldown_steps ? "optimizer.cooldown_steps" : "optimizer.cooldown_samples";
    throw SettingError(
        key, fmt::format("is for optimizer.schedule = wsd; set that, or remove it, as --{}= does", key));
  }
}

}  // namespace

std::vector<Key> optimizer_keys(Targets& targets) {
  using enum OnResume;
  const TrainSettings& train = targets.job.train;
  optim::Settings& optimizer = targets.job.optimizer;

  // clang-format off
  return {
    {"optimizer.type", choice(optimizer.type, {"adamw", "adam", "sgd", "adagrad", "lion", "lamb", "onebit-adam", "muon"}),
     is("adamw"), guarded,
     "The update rule. adam adds the weight decay to the gradient. muon is for the layers' matrices, with adamw for the rest. onebit-adam is for slow networks, and its result depends on the number of ranks."},
    {"optimizer.lr", real(optimizer.lr, 0, 1e30), required(), guarded,
     "The learning rate at the end of the warm-up."},
    {"optimizer.min_lr", real(optimizer.min_lr, 0, 1e30), is("0"), guarded,
     "The learning rate at the end of the decay; at most optimizer.lr."},
    {"optimizer.schedule", choice(optimizer.schedule, {"constant", "linear", "cosine", "inverse-square-root", "wsd"}),
     is("cosine"), guarded,
     "How the learning rate decays after the warm-up. With wsd it is stable until a cooldown."},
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
    {"optimizer.cooldown_steps", count(optimizer.cooldown_steps, 0, kMostSteps), unset("a fifth of optimizer.decay_steps"),
     guarded,
     "With wsd, the last steps of optimizer.decay_steps, in which the learning rate falls."},
    {"optimizer.cooldown_shape", choice(optimizer.cooldown_shape, {"cosine", "linear", "1-sqrt"}), is("cosine"), guarded,
     "How it falls in them."},
    {"optimizer.warmup_samples", real(optimizer.warmup_samples, 0, 1e18), is("0"), guarded,
     "Samples over which the learning rate rises, with optimizer.decay_samples."},
    {"optimizer.decay_samples", count(optimizer.decay_samples, 1, kMostRunTokens), unset("the schedule counts steps"),
     guarded,
     "Makes the schedule count samples, as a growing batch needs, and ends the decay after this many."},
    {"optimizer.cooldown_samples", count(optimizer.cooldown_samples, 0, kMostRunTokens),
     unset("a fifth of optimizer.decay_samples"), guarded,
     "The length of wsd's cooldown, with optimizer.decay_samples."},
    {"optimizer.smooth_changes", flag(optimizer.smooth_changes), is("true"), free,
     "A schedule that changes on resuming goes on from the current learning rate. With false the rate jumps to it."},
    {"optimizer.beta1", real(optimizer.beta1, 0, 0.999999), is("0.9"), guarded,
     "Decay of the gradient's running mean; for lion, that mean's share in a step. Not used by sgd and adagrad."},
    {"optimizer.beta2", real(optimizer.beta2, 0, 0.999999),
     usually("0.999, and for lion 0.99", optimizer.type, 0.999, optim::Rule::lion, 0.99), guarded,
     "Decay of the squared gradient's running mean; for lion, of the gradient's. Not used by sgd and adagrad."},
    {"optimizer.epsilon", real(optimizer.epsilon, 1e-30, 1),
     usually("1e-8, and for adagrad 1e-10", optimizer.type, 1e-8, optim::Rule::adagrad, 1e-10), guarded,
     "Added to the update's denominator. Not used by sgd and lion."},
    {"optimizer.bias_correction", choice(optimizer.correction, {"moments", "lr", "none"}), is("moments"), guarded,
     "What adamw, adam and lamb scale up while their means are young. DeepSpeed's Lamb scales the learning rate."},
    {"optimizer.momentum", real(optimizer.momentum, 0, 0.999999), unless_muon(optimizer.type, "0.9", "0.95"), guarded,
     "Decay of sgd's velocity, by default 0.9, and of muon's momentum, 0.95. With 0 sgd keeps none."},
    {"optimizer.nesterov", flag(optimizer.nesterov), unless_muon(optimizer.type, "false", "true"), guarded,
     "Makes that Nesterov's momentum, which by default only muon's is."},
    {"optimizer.ns_steps", count(optimizer.muon.ns_steps, 1, 10), is("5"), guarded,
     "The steps of muon's Newton-Schulz iteration."},
    {"optimizer.adjust_lr", choice(optimizer.muon.adjust_lr, {"match_rms_adamw", "original"}), is("match_rms_adamw"), guarded,
     "The factor on muon's step for a matrix of that shape, as in torch.optim.Muon. With the first, adamw's learning rate carries over."},
    {"optimizer.min_trust", real(optimizer.trust.least, 0, 1e30), is("0"), guarded,
     "The least factor that lamb puts on a tensor's learning rate."},
    {"optimizer.max_trust", real(optimizer.trust.most, 1e-30, 1e30), unset("no limit"), guarded,
     "The largest such factor."},
    {"optimizer.weight_decay", real(optimizer.weight_decay, 0, 100), is("0.01"), guarded,
     "Of matrices and embeddings. adam, sgd and adagrad add it to the gradient, and the others to the step."},
    {"optimizer.lr_factors", reals_by_pattern(targets.job.rates.lr_factors, 0, 1e6), is("none"), guarded,
     "Factors on the learning rate of some tensors, such as embedding=10, layers.[0-3]=0.5. Patterns are as in model.freeze, and a later one prevails."},
    {"optimizer.weight_decays", reals_by_pattern(targets.job.rates.weight_decays, 0, 100), is("none"), guarded,
     "Likewise, their own weight decay, such as embedding=0. It applies to biases and gains too."},
    {"optimizer.clip", real(optimizer.clip, 0, 1e30), is("1"), guarded,
     "The largest global gradient norm; 0: no limit."},
    {"optimizer.freeze_step", count(optimizer.freeze_step, 1, kMostSteps), unset("onebit-adam needs it"), guarded,
     "The updates of AdamW after which onebit-adam freezes the second moment, and sends only signs."},
  };
  // clang-format on
}

void check_optimizer(const Job& job) {
  const optim::Settings& optimizer = job.optimizer;
  check_rule(optimizer);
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
  } else if (optimizer.decay_samples || optimizer.schedule == optim::Decay::inverse_square_root ||
             optimizer.schedule == optim::Decay::wsd) {
    throw SettingError("optimizer.convention",
                       "counts steps, and has no inverse-square-root decay and no wsd; use megatron");
  }
  check_cooldown(optimizer);
  if (optimizer.decay_samples && optimizer.warmup_steps > 0)
    throw SettingError("optimizer.warmup_steps",
                       "does not go with optimizer.decay_samples; give optimizer.warmup_samples instead");
  if (!optimizer.decay_samples && optimizer.warmup_samples > 0)
    throw SettingError("optimizer.warmup_samples",
                       "needs optimizer.decay_samples; give that too, or use optimizer.warmup_steps");
}

}  // namespace lockstep::input
