#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/handover.hpp"
#include "core/index.hpp"

namespace lockstep::optim {

// The last is no value of optimizer.type.
enum class Rule { adamw, adam, sgd, adagrad, lion, lamb, one_bit_adam, muon, sign };
// What makes up for running means that start from zero.
enum class Correction { moments, lr, none };
enum class Decay { constant, linear, cosine, inverse_square_root, wsd };
enum class DecayShape { cosine, linear, one_minus_sqrt };
// The two programs also count the steps of the decay differently.
enum class Warmup { megatron, deepspeed_linear, deepspeed_log };

// On LAMB's ratio of the norm of a tensor's weights to that of its direction.
struct TrustBounds {
  double least{};
  std::optional<double> most;
};

// How Muon turns a matrix into its direction. The names are those of torch.optim.Muon.
struct Orthogonalisation {
  enum class Adjustment { match_rms_adamw, original };

  Index ns_steps{};
  Adjustment adjust_lr{};
};

// Also of [optimizer]: patterns over tensors' names, each with a number. A later one prevails.
struct RatesByPattern {
  std::vector<std::pair<std::string, double>> lr_factors, weight_decays;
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
  Index decay_steps{};                  // counted from step 0, warm-up included
  std::optional<Index> cooldown_steps;  // wsd's: the last of decay_steps
  // With decay_samples, these three take the place of the three above.
  double warmup_samples{};
  std::optional<Index> decay_samples;
  std::optional<Index> cooldown_samples;
  DecayShape cooldown_shape{};
  bool smooth_changes{};
  double beta1{};
  double beta2{};
  double epsilon{};
  Correction correction{};
  double momentum{};
  bool nesterov{};
  TrustBounds trust;
  Orthogonalisation muon;
  double weight_decay{};
  double clip{};                     // the largest global gradient norm; 0: no limit
  double balance_rate{};             // train.balance_rate
  std::optional<Index> freeze_step;  // 1-bit Adam's, and only its: the updates before it compresses
  Handover handover;                 // no key: it comes from the run's past
};

// What has been applied so far. A skipped step counts in neither.
struct Progress {
  Index updates = 0;
  Index samples = 0;
};

// Where a schedule turns, all in updates or all in samples.
struct Marks {
  double warmup;  // where that ends
  double decay;   // where that begins
  double end;
};

Marks marks_of(const Settings& settings);

// The rate of the next update.
double learning_rate(const Settings& settings, Progress done);

// For a run that has followed `before` up to `done`, and follows `now` from there. `is_longer` says that the
// run was extended, which a later end of the decay does not tell where the batch has changed.
Handover hand_over(Settings before, const Settings& now, Progress done, bool is_longer);

// What the rules need memory for.
struct Footprint {
  Index moments;  // beside Muon's momentum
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
