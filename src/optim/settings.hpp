#pragma once

#include "core/index.hpp"

namespace lockstep::optim {

enum class Rule { adamw };
enum class Decay { constant, linear, cosine, inverse_square_root };

// [optimizer]
struct Settings {
  Rule type{};
  double lr{};
  double min_lr{};
  Decay schedule{};
  Index warmup_steps{};
  Index decay_steps{};  // counted from step 0, warm-up included
  double beta1{};
  double beta2{};
  double epsilon{};
  double weight_decay{};
  double clip{};  // the largest global gradient norm; 0: no limit
};

}  // namespace lockstep::optim
