#pragma once

#include <span>
#include <string>

#include "comm/communicator.hpp"
#include "zero/state.hpp"

// For the message of a run that has left the finite numbers.
namespace lockstep::train {

// Names the first tensor that the backward pass gave a gradient that is not finite.
std::string describe_gradients(const model::ParameterList& parameters, std::span<const double> squared_norms);

// Collective. Names the tensor with the largest weight: when every gradient is lost, it is the better clue.
std::string describe_weights(const comm::Communicator& ranks, const model::ParameterList& parameters,
                             const zero::State& state);

}  // namespace lockstep::train
