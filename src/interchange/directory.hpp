#pragma once

#include <filesystem>

#include "interchange/saved_model.hpp"
#include "store/safetensors.hpp"

namespace lockstep::interchange {

// The names in a Hugging Face directory.
constexpr const char* kConfigFile = "config.json";
constexpr const char* kGenerationFile = "generation_config.json";
using store::safetensors::kShardIndexFile;
using store::safetensors::kWeightsFile;

// On this rank alone. It reads the headers, and makes sure that the tensors are those that config.json
// describes. Throws InputError.
SavedModel open_directory(const std::filesystem::path& directory);

}  // namespace lockstep::interchange
