#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.hpp"

// --gpu, for all commands. A program that is linked to CUDA cannot start without its libraries, so there are
// two, and the CPU one hands over to the other.
namespace lockstep::app {

// The path that the GPU program has, or would have.
std::string gpu_program();

// Why this process cannot hand over, and the remedy.
std::optional<std::string> find_gpu_problem();

// Whether the command only prints its help or its input, and needs no device.
bool only_prints(const std::vector<std::string>& words);

// Before MPI starts. Takes --gpu out of `words`, a command and its arguments, and sets ops::target, or
// becomes the GPU program. Returns the error, which can be printed once only when MPI has started.
std::optional<std::string> choose_target(std::vector<std::string>& words, char** argv);

// Collective, in both programs. Throws if any rank has an error, or if their targets differ.
void agree_on_target(const comm::Communicator& ranks, const std::optional<std::string>& error);

}  // namespace lockstep::app
