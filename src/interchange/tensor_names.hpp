#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "interchange/config.hpp"
#include "model/family.hpp"

namespace lockstep::interchange {

// Some rows of one of our parameters, as a tensor of a Hugging Face model.
struct Counterpart {
  std::string name;  // with the prefix
  std::string parameter;
  Range rows;
  Index cols = 1;  // a vector is one column
  bool is_vector = false;
  bool is_transposed = false;

  std::vector<Index> shape() const;
};

// Of all parameters, in their order.
std::vector<Counterpart> counterparts(const model::Settings& settings,
                                      const model::Architecture& architecture);

constexpr const char* kOutputName = "lm_head.weight";
constexpr const char* kTokenTable = "embedding.tokens";

}  // namespace lockstep::interchange
