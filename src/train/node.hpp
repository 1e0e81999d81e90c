#pragma once

#include <bitset>
#include <optional>
#include <string>

#include "comm/communicator.hpp"
#include "core/index.hpp"

// What Linux says about the node that a rank runs on.
namespace lockstep::train {

// Hardware threads, by their numbers.
using Processors = std::bitset<8192>;

Processors usable_processors();
// Each core by its first hardware thread.
Processors cores_of(const Processors& processors);

// Collective over the ranks of one node. OMP_NUM_THREADS if it is set; or else the cores that this rank may
// use, each divided among the ranks that may use it, within the control group's quota.
int choose_thread_count(const comm::Communicator& node);

// What the node's ranks can still have between them, within the control group's limit.
std::optional<Index> available_memory();

// This process's resident memory, with its own part of the shared windows, and without mapped files.
Index private_memory();

std::string processor_name();

}  // namespace lockstep::train
