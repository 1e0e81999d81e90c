#pragma once

#include "host/simd/activations.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

// Applies a product's epilogue to sums that have just been completed, and rounds them into its output.
class Finish {
 public:
  explicit Finish(const ops::Product& product) : out_(product.out), epilogue_(product.epilogue) {}

  // The matrices beside the output that apply() touches. other() is empty if there is no epilogue.
  ConstTensor other() const {
    if (!epilogue_.residual.empty()) return epilogue_.residual;
    return epilogue_.activated.empty() ? epilogue_.activation_backward : epilogue_.activated;
  }
  ConstTensor gate() const { return epilogue_.gate; }

  // `sums` belong to these rows and columns of the output, and may be that part of it.
  void apply(Matrix<const float> sums, Range rows, Range cols) const {
    for (Index r = rows.begin; r < rows.end; ++r) {
      const float* const sum = sums.row(r - rows.begin);
      const Row out = row_in(out_, r, cols.begin);
      const Row gate = row_in(epilogue_.gate, r, cols.begin);
      if (!epilogue_.residual.empty()) {
        add_residual(sum, out, r, cols);
      } else if (!epilogue_.activation_backward.empty()) {
        const Row z = row_in(epilogue_.activation_backward, r, cols.begin);
        activate_row_backward(epilogue_.activation, sum, out, gate, z, cols.size());
      } else if (static_cast<const void*>(sum) != out.data) {
        for_each_vector(cols.size(), [&](auto at) HWY_ATTR { at.store(at.load(sum), out); });
      }
      if (!epilogue_.activated.empty())
        activate_row(epilogue_.activation, sum, gate, row_in(epilogue_.activated, r, cols.begin),
                     cols.size());
    }
  }

 private:
  HWY_INLINE void add_residual(const float* sum, Row out, Index row, Range cols) const {
    const ConstRow residual = row_in(epilogue_.residual, row, cols.begin);
    if (!epilogue_.dropout.active()) {
      for_each_vector(cols.size(),
                      [&](auto at) HWY_ATTR { at.store(at.load(sum) + at.load(residual), out); });
      return;
    }
    const DropoutFactors factors(epilogue_.dropout);
    const ops::Dropout::RowKey key = epilogue_.dropout.row_key(row);
    for_each_vector(cols.size(), [&](auto at) HWY_ATTR {
      at.store(hn::MulAdd(at.load(sum), factors.along_row(key, cols.begin + at.column), at.load(residual)),
               out);
    });
  }

  Tensor out_;
  const ops::Epilogue& epilogue_;
};

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
