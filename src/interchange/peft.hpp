#pragma once

#include <filesystem>

#include "interchange/export.hpp"

// The directories in which peft keeps a LoRA adapter. Errors are InputError.
namespace lockstep::interchange {

// The base model with the adapter. The base is in the same directory, or where adapter_config.json says, or
// in the hub's cache under that name. Like open_directory, it sends no messages.
SavedModel open_peft(const std::filesystem::path& directory, const comm::Communicator& ranks);

// Writes the model's adapters alone, for the base that `base` names, or else for their own. Collective.
Exported export_adapters(const comm::Communicator& ranks, const SavedModel& model, const Export& request,
                         const std::string& base);

}  // namespace lockstep::interchange
