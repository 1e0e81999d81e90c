#pragma once

#include <string>

#include "model/family.hpp"
#include "model/layers/branches.hpp"

namespace lockstep::model {

// What most of today's decoders share, for a family to start from: an embedding, pre-norm blocks of attention
// and an MLP, and a head that learns the next token; RMS norms, rotary positions, SwiGLU, no biases and an
// output matrix of its own; and transformers' usual names for their tensors.
Family transformer(std::string name, std::string title);

// The members that most of their config.json files have. `positions` is the context of one that names none.
void map_usual_config(ConfigMap& config, const std::string& positions);

}  // namespace lockstep::model
