#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "core/index.hpp"

namespace lockstep::testing {

// By transformers' model_type, as `tools/reference transformers` wrote them.
inline const std::vector<std::string> kRecordedModels = {
    "gpt2",      "llama",      "qwen2", "qwen3",   "mistral",     "smollm3",  "granite",
    "olmo2",     "olmo3",      "phi3",  "gemma2",  "gemma3_text", "gpt_neox", "mixtral",
    "qwen3_moe", "granitemoe", "olmoe", "gpt_oss", "qwen3_5_text"};

inline std::filesystem::path recorded_model(const std::string& name) {
  return std::filesystem::path(LOCKSTEP_SOURCE_DIR) / "tests/data/transformers" / name;
}

struct RawTensor {
  std::string type;
  std::vector<Index> shape;
  std::string bytes;

  std::vector<float> floats() const;
  bool operator==(const RawTensor&) const = default;
};

using RawTensors = std::map<std::string, RawTensor>;

RawTensors read_tensors(const std::filesystem::path& file);
void write_tensors(const std::filesystem::path& file, const RawTensors& tensors);
// Of all model*.safetensors.
RawTensors read_weights(const std::filesystem::path& directory);

// Merges `patch` into a JSON file; null removes a member.
void patch_json(const std::filesystem::path& file, const std::string& patch);

}  // namespace lockstep::testing
