// Between the experts' rows and their tokens.
#include "host/simd/kernels.hpp"
#include "host/simd/vectors.hpp"
#include "ops/routing.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

void Kernels::combine_forward(const ops::Dispatch& dispatch, ConstTensor rows, Tensor y) const {
  workers_.run_pieces("host::combine::forward", y.rows, ops::kNormChunkRows, [&](Range tokens) HWY_ATTR {
    for (Index t = tokens.begin; t < tokens.end; ++t) {
      const Index choices = dispatch.row_of(t, 0) < 0 ? 0 : dispatch.row_of.cols;
      const Row to = row_in(y, t);
      for_each_vector(y.cols, [&](auto at) HWY_ATTR {
        Floats sum = zeros();
        for (Index j = 0; j < choices; ++j) {
          sum = hn::MulAdd(splat(dispatch.weights.empty() ? 1 : dispatch.weights(t, j)),
                           at.load(row_in(rows, dispatch.row_of(t, j))), sum);
        }
        at.store(sum, to);
      });
    }
  });
}

void Kernels::combine_backward(const ops::Dispatch& dispatch, ConstTensor d_y, Tensor rows,
                               Matrix<float> d_log_weights) const {
  workers_.run_pieces("host::combine::backward", rows.rows, ops::kNormChunkRows, [&](Range some) HWY_ATTR {
    for (Index r = some.begin; r < some.end; ++r) {
      const Row row = row_in(rows, r);
      const Index t = dispatch.token_of[r];
      if (t < 0) {
        for_each_vector(rows.cols, [&](auto at) HWY_ATTR { at.store(zeros(), row); });
        continue;
      }
      const Index j = dispatch.choice_of(r);
      const ConstRow d_token = row_in(d_y, t);
      const Floats weight = splat(dispatch.weights(t, j));
      d_log_weights(t, j) = sum_along(rows.cols, [&](auto at, Floats& dot) HWY_ATTR {
        const Floats d_row = weight * at.load(d_token);
        dot = hn::MulAdd(d_row, at.load(ConstRow(row)), dot);
        at.store(d_row, row);
      });
    }
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
