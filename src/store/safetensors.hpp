#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/file.hpp"
#include "core/precision.hpp"

// The safetensors format: the header's length in 8 bytes, the header in JSON, and the tensors without a gap.
namespace lockstep::store::safetensors {

// What a model's directory has: all its weights, or a list of the files that they are in.
constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kShardIndexFile = "model.safetensors.index.json";

struct Entry {
  std::string name;
  std::string type;  // F32, BF16, I64, ...
  std::vector<Index> shape;
  Range bytes;  // in the file

  // Nothing for a type that weights cannot have.
  std::optional<Precision> precision() const;
};

struct Contents {
  std::shared_ptr<const File> file;
  std::vector<Entry> tensors;  // in the file's order
};

// Reads the header, and makes sure that it describes the rest of the file exactly. Throws InputError.
Contents open(const std::filesystem::path& path);

std::string_view type_name(Precision precision);

// Sets each tensor's `bytes`, and returns all that comes before the first one.
std::string lay_out(std::vector<Entry>& tensors);

}  // namespace lockstep::store::safetensors
