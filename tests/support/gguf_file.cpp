#include "support/gguf_file.hpp"

#include <cstring>
#include <stdexcept>

#include "core/file.hpp"

namespace lockstep::testing {
namespace {

class GgufReader {
 public:
  explicit GgufReader(const std::filesystem::path& path) : content_(read_file(path)) {}

  std::string bytes(Index count) {
    if (at_ + count > std::ssize(content_)) throw std::runtime_error("the GGUF file ends early");
    return content_.substr(std::exchange(at_, at_ + count), count);
  }
  template <class Number>
  Number number() {
    Number value{};
    std::memcpy(&value, bytes(sizeof(value)).data(), sizeof(value));
    return value;
  }
  std::string text() { return bytes(number<Index>()); }
  // Of a list, `type` becomes the items'.
  nlohmann::json value(int& type) {
    if (type == 4) return number<std::uint32_t>();
    if (type == 5) return number<std::int32_t>();
    if (type == 6) return number<float>();
    if (type == 7) return number<bool>();
    if (type == 8) return text();
    type = number<int>();
    std::vector<nlohmann::json> items(number<Index>());
    for (nlohmann::json& item : items) item = value(type);
    return items;
  }
  Index align() {
    bytes(round_up(at_, 32) - at_);
    return at_;
  }
  bool has_ended() const { return at_ == std::ssize(content_); }

 private:
  std::string content_;
  Index at_ = 0;
};

}  // namespace

GgufFile read_gguf(const std::filesystem::path& path) {
  GgufReader reader(path);
  if (reader.bytes(4) != "GGUF" || reader.number<int>() != 3) throw std::runtime_error("no GGUF file");
  GgufFile file;
  std::vector<std::tuple<RawTensor*, Index, Index>> places(reader.number<Index>());
  for (auto keys = reader.number<Index>(); keys > 0; --keys) {
    const std::string key = reader.text();
    if (file.values.contains(key)) throw std::runtime_error("two keys are " + key);
    int type = reader.number<int>();
    file.values[key] = reader.value(type);
    file.types[key] = type;
  }
  // With the bytes of 32 elements.
  const std::map<int, std::pair<std::string, Index>> types = {
      {0, {"F32", 128}}, {1, {"F16", 64}}, {2, {"Q4_0", 18}}, {8, {"Q8_0", 34}}, {30, {"BF16", 64}}};
  for (auto& [tensor, offset, size] : places) {
    tensor = &file.tensors[reader.text()];
    Index elements = 1;
    for (int axes = reader.number<int>(); axes > 0; --axes)
      elements *= *tensor->shape.insert(tensor->shape.begin(), reader.number<Index>());
    std::tie(tensor->type, size) = types.at(reader.number<int>());
    size = elements * size / 32;
    offset = reader.number<Index>();
  }
  const Index start = reader.align();
  for (const auto& [tensor, offset, size] : places) {
    if (reader.align() != start + offset) throw std::runtime_error("a tensor is out of place");
    tensor->bytes = reader.bytes(size);
  }
  reader.align();
  if (!reader.has_ended()) throw std::runtime_error("the GGUF file goes on");
  return file;
}

}  // namespace lockstep::testing
