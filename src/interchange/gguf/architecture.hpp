#pragma once

#include <string>
#include <vector>

#include "input/model_shape.hpp"
#include "interchange/gguf/format.hpp"
#include "model/gguf.hpp"

namespace lockstep::interchange::gguf {

using Architecture = model::GgufArchitecture;
using Has = Architecture::Has;

// Sentences on what llama.cpp does otherwise for every such model, whatever the file says.
using Caveats = std::vector<std::string>;

// The family's own, or else another that computes the model. Throws an InputError that names the settings
// which none computes.
const Architecture& choose_architecture(const input::ModelShape& shape);

void describe_model(const model::Settings& settings, const Architecture& theirs, Metadata& metadata,
                    Caveats& caveats);

// The tensors with a divisor for each rotary frequency, where no key can express the scaling.
enum class RotaryTables { none, one, short_and_long };
RotaryTables rotary_tables(const model::Settings& settings, const Architecture& theirs);

}  // namespace lockstep::interchange::gguf
