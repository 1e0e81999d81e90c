#pragma once

#include <string>

#include "model/layers/builder.hpp"

namespace lockstep::model {

// A place in the model where elements are dropped, and all are multiplied by `scale`.
class DropoutSite {
 public:
  DropoutSite(const Builder& builder, const std::string& name, double rate, Index rows_per_sample,
              double scale = 1)
      : dropout_{.rate = static_cast<float>(rate),
                 .key = builder.layout.dropout_key.at(name),
                 .scale = static_cast<float>(scale)},
        rows_per_sample_(rows_per_sample) {}

  bool is_active() const { return dropout_.active(); }
  ops::Dropout mask(const Pass& pass) const;
  // In place.
  void forward(const Pass& pass, Tensor x) const;
  // The gradient of the input: `d_y` itself if the site is not active, or else in `buffer`.
  ConstTensor backward(const Pass& pass, ConstTensor d_y, Tensor buffer) const;

 private:
  ops::Dropout dropout_;
  Index rows_per_sample_;
};

}  // namespace lockstep::model
