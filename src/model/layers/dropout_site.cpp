#include "model/layers/dropout_site.hpp"

namespace lockstep::model {

ops::Dropout DropoutSite::mask(const Pass& pass) const {
  ops::Dropout dropout = dropout_;
  if (!pass.batch.training) dropout.rate = 0;
  dropout.first_row = pass.batch.first_sample * rows_per_sample_;
  return dropout;
}

void DropoutSite::forward(const Pass& pass, Tensor x) const {
  if (const ops::Dropout dropout = mask(pass); dropout.active()) pass.kernels.dropout(dropout, x, {}, x);
}

ConstTensor DropoutSite::backward(const Pass& pass, ConstTensor d_y, Tensor buffer) const {
  if (!is_active()) return d_y;
  pass.kernels.dropout(mask(pass), d_y, {}, buffer);
  return buffer;
}

}  // namespace lockstep::model
