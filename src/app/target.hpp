#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "ops/kernels.hpp"

// --gpu, for all commands. A program that is linked to CUDA cannot start without its libraries, so there are
// two, and the CPU one hands over to the other.
namespace lockstep::app {

// The path that the GPU program has, or would have.
std::string gpu_program();

// Why this process cannot hand over, and the remedy.
std::optional<std::string> find_gpu_problem();

// Whether the command only prints its help or its input, and needs no device.
bool only_prints(const std::vector<std::string>& words);

struct TargetChoice {
  ops::Target target = ops::Target::cpu;
  std::optional<std::string> error;  // which can be printed once only when MPI has started
};

// Before MPI starts. Takes --gpu out of `words`, a command and its arguments, and may become the GPU program.
TargetChoice choose_target(std::vector<std::string>& words, char** argv);

// Collective, in both programs. Throws if any rank has an error, or if their targets differ.
void agree_on_target(const comm::Communicator& ranks, const TargetChoice& mine);

}  // namespace lockstep::app
