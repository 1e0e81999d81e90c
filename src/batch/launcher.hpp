#pragma once

#include <optional>
#include <string>

#include "comm/communicator.hpp"
#include "core/processors.hpp"

// The srun or mpiexec, or its daemon, that started this rank on this node.
namespace lockstep::batch {

// A launcher that does not speak the MPI library's protocol starts N jobs of one rank, which would all write
// the same files.
struct LauncherMismatch {
  bool first_copy;  // the one that should print, as the copies cannot agree on it
  std::string message;
};

std::optional<LauncherMismatch> find_launcher_mismatch(const comm::Communicator& ranks);

// Ctrl-C on `mpiexec ... | tee` ends tee, MPICH's mpiexec dies of writing to it, and the ranks are killed
// before they can save. So one rank keeps the launcher's pipes open for as long as it lives.
void keep_launcher_pipes_open();

// Whether the standard input is a terminal, or an mpiexec on this host passes one on.
bool reads_terminal();

// The launcher's own processors, if it is Open MPI's, which binds unasked, and nobody has told it how to.
std::optional<Processors> processors_before_default_binding();

}  // namespace lockstep::batch
