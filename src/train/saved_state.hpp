#pragma once

#include "optim/settings.hpp"
#include "store/sharded_state.hpp"
#include "zero/state.hpp"

namespace lockstep::train {

// The weights, moments and errors as a checkpoint names them. It refers to the memory of `state`.
store::ShardedState saved_state(const zero::Sharding& sharding, const optim::Settings& optimizer,
                                const zero::State& state);

}  // namespace lockstep::train
