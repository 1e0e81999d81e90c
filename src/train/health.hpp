#pragma once

#include <span>
#include <string>
#include <string_view>

#include "comm/communicator.hpp"
#include "core/precision.hpp"
#include "store/history.hpp"
#include "zero/state.hpp"

// Whether a run is still learning. It depends on the losses alone, so every layout judges alike.
namespace lockstep::train {

// The recent loss is a running mean over about this many steps.
constexpr Index kRecentSteps = 16;

// Steps in a row whose loss or gradient may fail to be finite in bf16 and fp32, where no loss scale is at
// fault.
constexpr Index kMostSkippedInARow = 7;

constexpr std::string_view kGentlerUpdates = "a lower optimizer.lr or more optimizer.warmup_steps";

enum class Health {
  sound,
  risen,    // well above its lowest, as in a spike: the last sound checkpoint is worth keeping
  diverged  // a run that ends so has failed
};

// A rise counts from `harmless` at the least.
void add_loss(store::LossRecord& record, double loss, double harmless = 0);
void add_validation(store::LossRecord& record, double loss);
// For other data, whose loss has another level. A run that is not sound stays so.
void forget_level(store::LossRecord& record, Precision precision);

Health health_of(const store::LossRecord& record, Precision precision);
// Whether one step's loss is as a sound run's may be.
bool is_sound_loss(const store::LossRecord& record, double loss);
// Of a run that is not sound: "the loss has risen from 3.6 to 228".
std::string describe_trouble(const store::LossRecord& record);
// A sentence on the checkpoint to go back to.
std::string describe_way_back(const std::string& run_dir, const store::Retention& retention);

// For the message of a run that has left the finite numbers.

// Names the first tensor that the backward pass gave a gradient that is not finite.
std::string describe_gradients(const model::ParameterList& parameters, std::span<const double> squared_norms);

// Collective. Names the tensor with the largest weight: when every gradient is lost, it is the better clue.
std::string describe_weights(const comm::Communicator& ranks, const model::ParameterList& parameters,
                             const zero::State& state);

}  // namespace lockstep::train
