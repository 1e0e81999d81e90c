#pragma once

#include <optional>

#include "core/processors.hpp"

// The mpiexec, or its daemon, that started this rank on this node.
namespace lockstep::batch {

// Ctrl-C on `mpiexec ... | tee` ends tee, MPICH's mpiexec dies of writing to it, and the ranks are killed
// before they can save. So one rank keeps the launcher's pipes open for as long as it lives.
void keep_launcher_pipes_open();

// The launcher's own processors, if it is Open MPI's, which binds unasked, and nobody has told it how to.
std::optional<Processors> processors_before_default_binding();

}  // namespace lockstep::batch
