#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "interchange/config.hpp"
#include "model/parameter.hpp"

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
std::vector<Counterpart> counterparts(const model::Settings& settings);

model::ParameterList parameters_of(const model::Settings& settings);

// `name` as in the files of a model that was saved without its output layer, such as GPT-2's own.
std::string without_prefix(const std::string& name);

// Masks and frequencies, which old files hold and transformers computes anew.
bool is_buffer(std::string_view name);

constexpr const char* kOutputName = "lm_head.weight";
constexpr const char* kTokenTable = "embedding.tokens";

}  // namespace lockstep::interchange
