#pragma once

#include "interchange/gguf/architecture.hpp"
#include "interchange/saved_model.hpp"

namespace lockstep::interchange::gguf {

// The tokenizer, with its stop tokens and its chat template. Throws an InputError that names what would give
// other ids in llama.cpp.
void describe_tokenizer(const SavedModel& model, Metadata& metadata, Caveats& caveats);

}  // namespace lockstep::interchange::gguf
