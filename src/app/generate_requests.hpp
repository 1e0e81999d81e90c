#pragma once

#include <vector>

#include "app/generate_options.hpp"
#include "infer/request.hpp"
#include "interchange/saved_model.hpp"

namespace lockstep::app {

// Reads the prompts. What a line leaves open comes from the command line, and then from the model's
// generation settings. Throws InputError.
std::vector<infer::Request> requests_for(const GenerateOptions& options,
                                         const interchange::SavedModel& model);

}  // namespace lockstep::app
