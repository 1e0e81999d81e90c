#pragma once

#include <optional>

#include "interchange/export.hpp"

namespace lockstep::interchange::gguf {

// Writes one file for llama.cpp, with the matrices quantised to `weights` where their rows allow. Collective,
// but the root alone writes: the ranks of several nodes cannot safely share a file's pages.
Exported export_model(const comm::Communicator& ranks, const SavedModel& model, const Export& request,
                      std::optional<Precision> weights);

}  // namespace lockstep::interchange::gguf
