#pragma once

#include <filesystem>

#include "interchange/saved_model.hpp"
#include "store/safetensors.hpp"

namespace lockstep::interchange {

// The names in a Hugging Face directory.
constexpr const char* kConfigFile = "config.json";
constexpr const char* kAdapterFile = "adapter_config.json";
constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
constexpr const char* kGenerationFile = "generation_config.json";
using store::safetensors::kShardIndexFile;
using store::safetensors::kWeightsFile;

// Null if the directory has none. Throws InputError.
std::unique_ptr<text::Tokenizer> find_tokenizer(const std::filesystem::path& directory);

// It reads the headers, and makes sure that the tensors are those that config.json describes. It sends no
// messages: `ranks` only share the comparison of a tied table that is stored twice. Throws InputError.
SavedModel open_directory(const std::filesystem::path& directory,
                          const comm::Communicator& ranks = comm::Communicator::self());

// A config.json alone, under any name: a model without weights, and with the tokenizer that lies beside it.
SavedModel open_config(const std::filesystem::path& file);

}  // namespace lockstep::interchange
