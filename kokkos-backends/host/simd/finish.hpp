#pragma once

#include "host/simd/activations.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

// Applies a product's epilogue to a part of its output that has just been completed.
class Finish {
 public:
  explicit Finish(const ops::Product& product)
      : out_(product.out.as<float>()),
        residual_(product.epilogue.residual.as<float>()),
        activated_(product.epilogue.activated.as<float>()),
        activation_backward_(product.epilogue.activation_backward.as<float>()),
        gate_(product.epilogue.gate.as<float>()),
        activation_(product.epilogue.activation),
        dropout_(product.epilogue.dropout) {}

  // The matrices beside the output that apply() touches. other() is empty if there is no epilogue.
  Matrix<const float> other() const {
    if (!residual_.empty()) return residual_;
    return activated_.empty() ? activation_backward_ : activated_;
  }
  Matrix<const float> gate() const { return gate_; }

  void apply(Range rows, Range cols) const {
    for (Index r = rows.begin; r < rows.end; ++r) {
      float* const out = &out_(r, cols.begin);
      if (!residual_.empty()) add_residual(out, r, cols);
      float* const gate = gate_.empty() ? nullptr : &gate_(r, cols.begin);
      if (!activated_.empty()) activate_row(activation_, out, gate, &activated_(r, cols.begin), cols.size());
      if (!activation_backward_.empty())
        activate_row_backward(activation_, out, gate, &activation_backward_(r, cols.begin), cols.size());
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
  Matrix<float> activated_;
  Matrix<float> activation_backward_;
  Matrix<float> gate_;
  ops::Activation activation_;
  ops::Dropout dropout_;
};

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
