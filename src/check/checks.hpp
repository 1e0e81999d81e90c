#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "plan/machine.hpp"

// The parts of a site's acceptance job. All are collective, and their findings are the same on every rank.
namespace lockstep::check {

struct Findings {
  std::vector<std::string> facts;
  // Each ends with what to change.
  std::vector<std::string> warnings;  // runs will be slow
  std::vector<std::string> faults;    // runs will fail, or be wrong
};

// Hosts, ranks, threads, binding and processors.
Findings placement(const comm::Communicator& ranks, const plan::Machine& machine);

// The exchanges that training uses, with every byte verified.
Findings messages(const comm::Communicator& ranks);
// For the targets other than the CPU.
Findings gpu_messages(const comm::Communicator& ranks, const plan::Machine& machine);

// A checkpoint that all ranks write in a new folder of `directory`, and of which each reads another's part.
Findings files(const comm::Communicator& ranks, const std::filesystem::path& directory);

// What `lockstep plan` needs to know of the machine. They are written to `file`, unless that is empty.
// `disk` is a directory for offloading.
Findings rates(const comm::Communicator& ranks, const plan::Machine& machine,
               const std::filesystem::path& disk, const std::filesystem::path& file);

// A few steps of a small GPT: against the known loss, and all ranks together against each on its own.
Findings training(const comm::Communicator& ranks, const plan::Machine& machine);

}  // namespace lockstep::check
