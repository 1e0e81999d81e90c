#pragma once

#include "core/precision.hpp"
#include "model/settings.hpp"
#include "model/unit.hpp"

namespace lockstep::model {

// An image classifier: convolutions, hidden linear layers, and the linear layer that gives the logits.
Model make_convnet(const Settings& settings, Index micro_batch, Precision precision, RandomKey dropout_key);

}  // namespace lockstep::model
