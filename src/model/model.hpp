#pragma once

#include "core/precision.hpp"
#include "model/settings.hpp"
#include "model/split.hpp"
#include "model/unit.hpp"

namespace lockstep::model {

// Of any family. A transformer is the embedding, pre-norm blocks, and the head.
Model make_model(const Settings& settings, Index micro_batch, Precision precision, RandomKey dropout_key,
                 const Split& split = {});

}  // namespace lockstep::model
