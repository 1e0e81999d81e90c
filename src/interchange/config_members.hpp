#pragma once

#include <array>

#include "model/family.hpp"

// What reading and writing config.json have in common.
namespace lockstep::interchange {

constexpr const char* kOriginalPositions = "original_max_position_embeddings";
constexpr const char* kFullAttention = "full_attention";
constexpr const char* kSlidingAttention = "sliding_attention";

// A key, and its member among the rotary parameters of one scaling.
struct ScalingMember {
  std::string_view scaling;
  const char* key;
  const char* name;
  enum class Kind { number, flag, list } kind = Kind::number;
  bool is_required = kind == Kind::list;
};

constexpr std::array<ScalingMember, 9> kScalingMembers = {
    {{"llama3", "model.rotary_low_frequency", "low_freq_factor", {}, true},
     {"llama3", "model.rotary_high_frequency", "high_freq_factor", {}, true},
     {"yarn", "model.yarn_beta_fast", "beta_fast"},
     {"yarn", "model.yarn_beta_slow", "beta_slow"},
     {"yarn", "model.yarn_truncate", "truncate", ScalingMember::Kind::flag},
     {"yarn", "model.rotary_multiplier", "attention_factor"},
     {"longrope", "model.longrope_short", "short_factor", ScalingMember::Kind::list},
     {"longrope", "model.longrope_long", "long_factor", ScalingMember::Kind::list},
     {"longrope", "model.rotary_multiplier", "attention_factor"}}};

inline void map_config(const model::Family& family, model::ConfigMap& config) {
  family.architecture.map_config(config);
  config.flags("model.tied", {"tie_word_embeddings"}, {"false", "true"});
}

}  // namespace lockstep::interchange
