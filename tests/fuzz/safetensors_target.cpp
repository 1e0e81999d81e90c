// Links: src/store/safetensors.cpp src/store/stored_matrix.cpp src/store/read_at.cpp src/text/json.cpp
// Links: src/core/*.cpp tests/support/scratch.cpp
#include <cstring>

#include "fuzz/target.hpp"
#include "store/safetensors.hpp"
#include "store/stored_matrix.hpp"
#include "support/scratch.hpp"

namespace lockstep::testing {
namespace {

namespace safetensors = store::safetensors;

std::string file_of(std::vector<safetensors::Entry> tensors) {
  std::string file = safetensors::lay_out(tensors);
  file.resize(tensors.back().bytes.end, '\x3c');
  return file;
}

std::vector<std::string> seeds() {
  return {file_of({{"w", "F32", {2, 3}}}),
          file_of({{"a", "BF16", {3, 5}}, {"empty", "F16", {0, 7}}, {"step", "I64", {}}, {"b", "F16", {4}}})};
}

void read_file_of(std::string_view bytes) {
  static const Scratch scratch;
  const safetensors::Contents contents = safetensors::open(scratch.write("model.safetensors", bytes));
  for (const safetensors::Entry& tensor : contents.tensors) {
    require(tensor.bytes.begin >= 8 && tensor.bytes.end <= std::ssize(bytes), "tensors lie inside the file");
    const std::optional<Precision> precision = tensor.precision();
    if (!precision || tensor.shape.size() != 2 || tensor.bytes.empty()) continue;
    const store::StoredMatrix matrix{contents.file, tensor.bytes.begin, *precision, tensor.shape[0],
                                     tensor.shape[1]};
    std::vector<std::byte> values(matrix.rows * matrix.cols * sizeof(float));
    store::read_block(matrix.transposed(), 0, 0,
                      dense_tensor(values.data(), Precision::fp32, matrix.cols, matrix.rows));
    store::read_block(matrix, 0, 0, dense_tensor(values.data(), *precision, matrix.rows, matrix.cols));
    require(std::memcmp(values.data(), &bytes[tensor.bytes.begin], tensor.bytes.size()) == 0,
            "a tensor is the bytes between its offsets");
  }
}

// An edit that changes the header's length would seldom get past the first check, so each input is also
// tried with that length mended.
void read(std::string_view bytes) {
  const std::size_t brace = bytes.rfind('}');
  try {
    read_file_of(bytes);
  } catch (const InputError&) {
    if (brace == std::string_view::npos || brace < 8) throw;
    const std::uint64_t length = std::min(bytes.find_first_not_of(' ', brace + 1), bytes.size()) - 8;
    read_file_of(std::string(bytes).replace(0, 8, reinterpret_cast<const char*>(&length), 8));
  }
}

const FuzzTarget kTarget("safetensors", seeds, read);

}  // namespace
}  // namespace lockstep::testing
