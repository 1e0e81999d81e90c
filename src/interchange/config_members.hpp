#pragma once

#include <array>

#include "model/family.hpp"

// What reading and writing config.json have in common.
namespace lockstep::interchange {

constexpr const char* kOriginalPositions = "original_max_position_embeddings";
constexpr const char* kShare = "partial_rotary_factor";
constexpr const char* kWindow = "sliding_window";
constexpr const char* kLayerTypes = "layer_types";
constexpr const char* kDenseLayers = "mlp_only_layers";
constexpr const char* kFullAttention = "full_attention";
constexpr const char* kSlidingAttention = "sliding_attention";
constexpr const char* kLinearAttention = "linear_attention";
constexpr const char* kFullInterval = "full_attention_interval";
constexpr const char* kQuantisation = "quantization_config";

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

// One that must be absent or empty.
struct UnsupportedMember {
  const char* name;
  const char* remedy;  // follows "use a model"
};

constexpr std::array<UnsupportedMember, 6> kUnsupportedMembers = {
    {{kQuantisation, "with fp32, bf16 or fp16 weights"},
     {"pruned_heads", "with all its heads"},
     {"per_layer_config", "whose layers are all alike"},
     {"kv_sharing_modes", "whose layers have keys and values of their own"},
     {"configuration_files", "that config.json itself describes"},
     {"transformers_weights", "whose weights have the usual file names"}}};

inline void map_config(const model::Family& family, model::ConfigMap& config) {
  family.architecture.map_config(config);
  config.flags("model.tied", {"tie_word_embeddings"}, {"false", "true"});
}

}  // namespace lockstep::interchange
