#pragma once

#include <string>

#include "model/family.hpp"
#include "model/layers/attention.hpp"
#include "model/layers/mlp.hpp"

namespace lockstep::model {

// What most of today's decoders share, for a family to start from: an embedding, pre-norm blocks of attention
// and an MLP, and a head that learns the next token; RMS norms, rotary positions, SwiGLU, no biases and an
// output matrix of its own; and transformers' usual names for their tensors.
Family transformer(std::string name, std::string title);

// The same, as a variant of Llama that transformers calls `name`, with the classes `stem`ForCausalLM and
// `stem`Model.
Family llama_variant(const std::string& name, std::string title, const std::string& stem);

// The same with experts: by default eight, of which a token has two.
Family sparse_variant(const std::string& name, std::string title, const std::string& stem);

// What transformers takes where config.json is silent.
struct UsualConfig {
  std::string positions = "2048";
  std::string heads = ConfigMap::kRequired;
  std::string kv_heads, head_size;
  std::string vocabulary = ConfigMap::kRequired;
  std::string epsilon = "1e-6";
  std::string padding_id;
  std::string activation_member = "hidden_act";
  ConfigMap::Rotary rotary;
};

// The members that most of their config.json files have.
void map_usual_config(ConfigMap& config, const UsualConfig& usual);

// The names of the experts' number and of their width.
void map_experts(ConfigMap& config, const ConfigMap::Strings& count, const std::string& width,
                 const std::string& absent_width = ConfigMap::kRequired);

// Granite's four.
void map_multipliers(ConfigMap& config);

// Of an MLP without a gate.
void map_plain_activation(ConfigMap& config, const std::string& name);

// An Architecture::find_lack, for those whose heads must divide the stream.
std::string lack_of_even_heads(const Settings& settings);
// Likewise, for those that have no dense form.
std::string lack_of_experts(const Settings& settings);

}  // namespace lockstep::model
