#pragma once

#include <filesystem>

#include "interchange/saved_model.hpp"
#include "interchange/tensor_names.hpp"

namespace lockstep::interchange {

struct Export {
  std::filesystem::path path;
  Precision precision{};
  Index shard_bytes = 0;  // of weights in one file, unless a single tensor is larger
  bool overwrite = false;
};

struct Exported {
  std::string type;  // as in model_type, or in general.architecture
  Index shards = 0;
  Index bytes = 0;                   // of the weights
  std::vector<std::string> caveats;  // for the user, on the root
};

// Writes a Hugging Face directory through a buffer of a few MiB. Collective: the ranks share the shards.
Exported export_model(const comm::Communicator& ranks, const SavedModel& model, const Export& request);

// Two parts of that. The first writes one safetensors file, and returns the bytes of its tensors.
Index write_tensors(const SavedModel& model, const std::vector<Counterpart>& tensors, Precision precision,
                    const std::filesystem::path& path);
void write_tokenizer(const SavedModel& model, const std::filesystem::path& directory);

}  // namespace lockstep::interchange
