#pragma once

#include <optional>

#include "core/index.hpp"

namespace lockstep::optim {

enum class Rule { adamw, adam, sgd, adagrad, lion, lamb, one_bit_adam };
// What makes up for running means that start from zero.
enum class Correction { moments, lr, none };
enum class Decay { constant, linear, cosine, inverse_square_root };
// The two programs also count the steps of the decay differently.
enum class Warmup { megatron, deepspeed_linear, deepspeed_log };

// On LAMB's ratio of the norm of a tensor's weights to that of its direction.
struct TrustBounds {
  double least{};
  std::optional<double> most;
};

// The decay goes on from update `from` as if that were update `as`, and still ends at Settings::decay_steps.
struct Pace {
  Index from = 0;
  double as = 0;

  bool operator==(const Pace&) const = default;
};

// [optimizer]
struct Settings {
  Rule type{};
  double lr{};
  double min_lr{};
  Decay schedule{};
  Warmup warmup{};
  double warmup_start_lr{};  // DeepSpeed's warm-ups only
  Index warmup_steps{};
  Index decay_steps{};  // counted from step 0, warm-up included
  // With decay_samples, these two take the place of the two above.
  double warmup_samples{};
  std::optional<Index> decay_samples;
  double beta1{};
  double beta2{};
  double epsilon{};
  Correction correction{};
  double momentum{};
  bool nesterov{};
  TrustBounds trust;
  double weight_decay{};
  double clip{};                     // the largest global gradient norm; 0: no limit
  std::optional<Index> freeze_step;  // 1-bit Adam's, and only its: the updates before it compresses
  Pace pace;                         // no key: it comes from the run's past
};

// What has been applied so far. A skipped step counts in neither.
struct Progress {
  Index updates = 0;
  Index samples = 0;
};

// The rate of the next update.
double learning_rate(const Settings& settings, Progress done);

// The pace that keeps the rate where `before` has it after `updates`, for a decay that ends at `decay_steps`.
Pace pace_to(Index decay_steps, const Settings& before, Index updates);

// What the rules need memory for.
struct Footprint {
  Index moments;
  bool measures;  // the norms of weights and directions
};

// The loss scale of fp16, in [train].
struct ScaleSettings {
  double fixed{};  // 0: dynamic
  double initial{};
  double minimum{};
  Index window{};
  Index hysteresis{};
  bool consecutive_hysteresis{};
};

}  // namespace lockstep::optim
