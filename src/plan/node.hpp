#pragma once

#include <optional>
#include <string>

#include "comm/communicator.hpp"
#include "core/index.hpp"
#include "core/log.hpp"
#include "core/processors.hpp"
#include "ops/kernels.hpp"
#include "plan/placement.hpp"

// What Linux says about the node that a rank runs on.
namespace lockstep::plan {

Processors usable_processors();
// Each core by its first hardware thread.
Processors cores_of(const Processors& processors);

// OMP_NUM_THREADS, or 0.
int asked_threads();

// Collective over the ranks of one node. Binds the calling thread to this rank's share of the cores, as
// placement.hpp decides it. The count is OMP_NUM_THREADS if the share has room, or if OMP_DYNAMIC is false.
ThreadCount take_cores(const comm::Communicator& node, const Log& log);
// Afterwards, with a Device: moves OpenMP's threads there, since it read their places when the program began.
void bind_threads(ops::Target target);

// Collective over the ranks of one node, after take_cores. Chooses the GPU nearest to the share.
void take_gpu(const comm::Communicator& node);

// What the node's ranks can still have between them, within the control group's limit.
std::optional<Index> available_memory();

// This process's resident memory, with its own part of the shared windows, and without mapped files.
Index private_memory();

std::string processor_name();

}  // namespace lockstep::plan
