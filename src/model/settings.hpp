#pragma once

#include "core/index.hpp"

namespace lockstep::model {

enum class Family { gpt };

// [model]. The defaults and ranges of all settings are declared in src/input.
struct Settings {
  Family family{};
  Index layers{};
  Index hidden{};
  Index heads{};
  Index ffn_hidden{};
  Index sequence{};
  Index vocabulary{};
  double dropout{};            // after the embedding and after each branch
  double attention_dropout{};  // on the attention probabilities
  double init_std{};
  double norm_epsilon{};
};

}  // namespace lockstep::model
