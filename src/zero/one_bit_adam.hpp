#pragma once

#include "ops/one_bit.hpp"
#include "zero/reducer.hpp"

// 1-bit Adam. It warms up as AdamW on the integer sum. From optimizer.freeze_step on, gradients stay on their
// ranks and signs travel instead: each rank's go to the ranks that average them, and the averages' go to all.
namespace lockstep::zero {

extern const ReducerKind kOneBitAdam;

// For an update after the warm-up.
ops::OneBitAdam one_bit_coefficients(const optim::Update& update, const optim::Slice& slice, int ranks);

}  // namespace lockstep::zero
