#pragma once

#include "app/generate_replica.hpp"

namespace lockstep::app {

// Collective: `generate --chat` without a prompt. Rank 0 reads the user's turns from its standard input,
// until that ends.
void chat(const GenerateJob& job, infer::Prompting prompting);

}  // namespace lockstep::app
