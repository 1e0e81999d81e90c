#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "interchange/tensor_names.hpp"
#include "store/safetensors.hpp"
#include "store/stored_matrix.hpp"

// The tensors in the safetensors files of a Hugging Face model, or of an adapter for one. Errors are
// InputError.
namespace lockstep::interchange {

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr const char* kPeftA = ".lora_A.weight";
constexpr const char* kPeftB = ".lora_B.weight";

struct Found {
  std::shared_ptr<const File> file;
  store::safetensors::Entry entry;

  std::string place() const;
};

// By their names without the prefix.
using Tensors = std::map<std::string, Found>;

// A model that was saved without its output layer, such as GPT-2's own, has none.
std::string without_prefix(std::string name, const model::Architecture& architecture);

void add_tensors(const std::filesystem::path& path, const model::Architecture& architecture,
                 Tensors& tensors);

// `config` is the file that gives it its shape.
store::StoredMatrix matrix_of(const Found& found, const Counterpart& expected,
                              std::string_view config = "config.json");
// A stack of experts in MXFP4.
store::StoredMatrix matrix_of(const Found& blocks, const Found& scales, const Counterpart& expected);

// The piece that has those `rows` of the whole.
store::StoredMatrix piece_in(const store::StoredMatrix& whole, const Counterpart& expected, Range rows);

}  // namespace lockstep::interchange
