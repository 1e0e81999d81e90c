#pragma once

#include <array>
#include <string>

namespace lockstep::data {

enum class Order { stream };

// [data]
struct Settings {
  std::string path;               // a prefix: the files are path.bin and path.idx
  std::array<double, 3> split{};  // training, validation and test shares, with a positive sum
  Order order{};
  std::string tokenizer;  // for a dataset without path.json; may be empty
};

}  // namespace lockstep::data
