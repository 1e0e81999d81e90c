#pragma once

#include <memory>

#include "ops/kernels.hpp"

// AMX's instructions in software, as Intel's manual defines them, for processors that have only AVX-512 BF16.
// They test the code around the instructions, and say nothing of the hardware.
namespace lockstep::testing {

// The kernels of InstructionSet::amx on the model.
std::unique_ptr<ops::Kernels> kernels_on_modelled_amx();

// Whether the check at start-up accepts the model, or one that confuses the two numbers of a word.
bool start_up_accepts_modelled_amx(bool faulty);

}  // namespace lockstep::testing
