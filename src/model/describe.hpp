#pragma once

#include <string>

#include "model/settings.hpp"

namespace lockstep::model {

// "GPT of 124 M parameters: 12 layers, hidden 768, 12 heads, sequence 1024, vocabulary 50304"
std::string describe_shape(const Settings& settings, Index parameters);

// "layer norm, 1024 learned positions, GELU (tanh) of width 3072, biases, tied output"
std::string describe_layers(const Settings& settings);

}  // namespace lockstep::model
