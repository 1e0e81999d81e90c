#pragma once

#include <span>
#include <vector>

#include "model/weights.hpp"
#include "ops/device.hpp"

namespace lockstep::infer {

// This rank's part of a model's weights in the device's memory, and nothing that only training needs.
class Weights {
 public:
  // Several threads call `read` at once.
  Weights(const model::ParameterList& parameters, Precision precision, const model::ReadWeights& read);

  // What the constructor would allocate.
  static Index bytes(const model::ParameterList& parameters, Precision precision);

  // By ParameterId.
  std::span<const Tensor> tensors() const { return tensors_; }

 private:
  ops::Allocation allocation_;
  std::vector<Tensor> tensors_;
};

}  // namespace lockstep::infer
