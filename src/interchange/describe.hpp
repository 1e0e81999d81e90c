#pragma once

#include <string>

#include "interchange/saved_model.hpp"

// What `lockstep inspect` does with a Hugging Face directory.
namespace lockstep::interchange {

std::string describe(const SavedModel& model, bool list_tensors);

// Collective. Safetensors have no checksums, so it reads every weight, and throws InputError unless all are
// finite.
void verify(const comm::Communicator& ranks, const SavedModel& model);

}  // namespace lockstep::interchange
