#pragma once

#include "host/simd/functions.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

// Applies a product's epilogue to a part of its output that has just been completed.
class Finish {
 public:
  explicit Finish(const ops::Product& product)
      : out_(product.out.as<float>()),
        residual_(product.epilogue.residual.as<float>()),
        gelu_(product.epilogue.gelu.as<float>()),
        gelu_backward_(product.epilogue.gelu_backward.as<float>()),
        dropout_(product.epilogue.dropout) {}

  // The one matrix beside the output that apply() touches; empty if there is no epilogue.
  Matrix<const float> other() const {
    if (!residual_.empty()) return residual_;
    return gelu_.empty() ? gelu_backward_ : gelu_;
  }

  void apply(Range rows, Range cols) const {
    for (Index r = rows.begin; r < rows.end; ++r) {
      float* const out = &out_(r, cols.begin);
      if (!residual_.empty()) add_residual(out, r, cols);
      if (!gelu_.empty()) {
        float* const activation = &gelu_(r, cols.begin);
        for_each_vector(cols.size(),
                        [&](auto at) HWY_ATTR { at.store(Gelu(at.load(out)).value(), activation); });
      }
      if (!gelu_backward_.empty()) {
        float* const z = &gelu_backward_(r, cols.begin);
        for_each_vector(cols.size(), [&](auto at) HWY_ATTR {
          const Gelu gelu(at.load(z));
          at.store(at.load(out) * gelu.slope(), out);
          at.store(gelu.value(), z);
        });
      }
    }
  }

 private:
  HWY_INLINE void add_residual(float* out, Index row, Range cols) const {
    const float* const residual = &residual_(row, cols.begin);
    if (!dropout_.active()) {
      for_each_vector(cols.size(),
                      [&](auto at) HWY_ATTR { at.store(at.load(out) + at.load(residual), out); });
      return;
    }
    const DropoutFactors factors(dropout_);
    const ops::Dropout::RowKey key = dropout_.row_key(row);
    for_each_vector(cols.size(), [&](auto at) HWY_ATTR {
      at.store(hn::MulAdd(at.load(out), factors.along_row(key, cols.begin + at.column), at.load(residual)),
               out);
    });
  }

  Matrix<float> out_;
  Matrix<const float> residual_;
  Matrix<float> gelu_;
  Matrix<float> gelu_backward_;
  ops::Dropout dropout_;
};

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
