#pragma once

#include "app/generate_replica.hpp"
#include "infer/output_file.hpp"

namespace lockstep::app {

// Collective. All that a row depends on beside its prompt: the model, by its content and not by its name, and
// the options. A job resumes only an output that was begun with the same.
infer::Identity identity_of(const GenerateJob& job);

}  // namespace lockstep::app
