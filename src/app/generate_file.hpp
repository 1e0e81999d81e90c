#pragma once

#include "app/generate_replica.hpp"

namespace lockstep::app {

// Collective: `generate --prompts`. Rank 0 reads the file, which may be its standard input, and writes the
// rows.
void answer_file(const GenerateJob& job, infer::Prompting prompting);

}  // namespace lockstep::app
