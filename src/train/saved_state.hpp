#pragma once

#include "model/parameter.hpp"
#include "optim/settings.hpp"
#include "store/sharded_state.hpp"
#include "zero/state.hpp"

namespace lockstep::train {

// The weights and moments as a checkpoint names them. It refers to the memory of `state`.
store::ShardedState saved_state(const model::ParameterList& parameters, const optim::Settings& optimizer,
                                const zero::State& state);

}  // namespace lockstep::train
