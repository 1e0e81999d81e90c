#include "support/model_files.hpp"

#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "store/safetensors.hpp"

namespace lockstep::testing {

namespace fs = std::filesystem;
namespace safetensors = store::safetensors;

std::vector<float> RawTensor::floats() const {
  std::vector<float> values(bytes.size() / sizeof(float));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

RawTensors read_tensors(const fs::path& file) {
  const std::string content = read_file(file);
  RawTensors tensors;
  for (const safetensors::Entry& entry : safetensors::open(file).tensors)
    tensors[entry.name] = {entry.type, entry.shape, content.substr(entry.bytes.begin, entry.bytes.size())};
  return tensors;
}

void write_tensors(const fs::path& file, const RawTensors& tensors) {
  std::vector<safetensors::Entry> entries;
  for (const auto& [name, tensor] : tensors) entries.push_back({name, tensor.type, tensor.shape});
  std::ofstream out(file);
  out << safetensors::lay_out(entries);
  for (const auto& [name, tensor] : tensors) out << tensor.bytes;
}

RawTensors read_weights(const fs::path& directory) {
  RawTensors tensors;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory)) {
    const fs::path& file = entry.path();
    if (file.filename().string().starts_with("model") && file.extension() == ".safetensors")
      tensors.merge(read_tensors(file));
  }
  return tensors;
}

void patch_json(const fs::path& file, const std::string& patch) {
  nlohmann::json content = nlohmann::json::parse(read_file(file));
  content.merge_patch(nlohmann::json::parse(patch));
  std::ofstream(file) << content;
}

}  // namespace lockstep::testing
