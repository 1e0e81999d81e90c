#pragma once

#include <vector>

#include "model/layers/builder.hpp"

namespace lockstep::model {

// Some groups' parameters with Parameter::has_partial_gradient. They are small, so one all-reduce at the end
// of a unit's backward pass serves them all.
class PartialGradients {
 public:
  // Once they have all their parameters.
  PartialGradients(const Builder& builder, const std::vector<GroupId>& groups);

  // Of Pass::scratch, from its beginning.
  Index scratch_bytes() const;
  void all_reduce(const Pass& pass) const;

 private:
  TensorParallel parallel_;
  std::vector<ParameterId> ids_;
  Index elements_ = 0;
};

}  // namespace lockstep::model
