#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

#include "support/model_files.hpp"

namespace lockstep::testing {

struct GgufFile {
  nlohmann::json values;  // by key
  nlohmann::json types;   // the number of each one's type, or of its items'
  RawTensors tensors;     // with the rows first in their shapes
};

// Throws unless the tensors follow each other and fill the file, as llama.cpp demands.
GgufFile read_gguf(const std::filesystem::path& path);

}  // namespace lockstep::testing
