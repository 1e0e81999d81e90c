#pragma once

#include "core/precision.hpp"
#include "model/settings.hpp"
#include "model/unit.hpp"

namespace lockstep::model {

// GPT-2: learned positions, pre-norm blocks, and an output layer tied to the token table.
Model make_gpt(const Settings& settings, Index micro_batch, Precision precision, RandomKey dropout_key);

}  // namespace lockstep::model
