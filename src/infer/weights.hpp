#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "model/parameter.hpp"
#include "ops/device.hpp"

namespace lockstep::infer {

// Copies some of the elements that this rank holds of a parameter into host memory. Several threads call it
// at once.
using ReadElements = std::function<void(const model::Parameter& parameter, Range elements, std::byte* to)>;

// This rank's part of a model's weights in the device's memory, and nothing that only training needs.
class Weights {
 public:
  Weights(const model::ParameterList& parameters, Precision precision, const ReadElements& read);

  // What the constructor would allocate.
  static Index bytes(const model::ParameterList& parameters, Precision precision);

  // By ParameterId.
  std::span<const Tensor> tensors() const { return tensors_; }

 private:
  ops::Allocation allocation_;
  std::vector<Tensor> tensors_;
};

}  // namespace lockstep::infer
