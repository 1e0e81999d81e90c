#include "host/simd/functions.hpp"
#include "host/simd/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// Elements in a task: whole blocks, and long enough for the hardware's prefetcher.
constexpr Index kRun = 4 * ops::kBlock;

float add_block(const ops::OrderedSum& operands, Range block) {
  float* const sum = operands.sum.data + block.begin;
  // Two terms a pass, so that two ranks' first round reads each once and never reads the sum.
  const float* left = operands.accumulate ? sum : nullptr;
  for (const ConstTensor& terms : operands.terms) {
    for (Index row = 0; row < terms.rows; ++row) {
      const float* const right = &terms.as<float>()(row, block.begin);
      if (left != nullptr)
        for_each_vector(block.size(),
                        [&](auto at) HWY_ATTR { at.store(at.load(left) + at.load(right), sum); });
      left = left == nullptr ? right : sum;
    }
  }
  Floats squares = zeros();
  for_each_vector(block.size(), [&](auto at) HWY_ATTR {
    const Floats total = at.load(left);
    if (left != sum) at.store(total, sum);
    squares = hn::MulAdd(total, total, squares);
  });
  return sum_of(squares);
}

// The compiler vectorises this, and may not change a rounding in doing so.
void update(ops::AdamW rule, Index count, const float* HWY_RESTRICT gradient_sum, float* HWY_RESTRICT weights,
            float* HWY_RESTRICT first_moment, float* HWY_RESTRICT second_moment) {
  for (Index i = 0; i < count; ++i)
    rule.apply(gradient_sum[i], weights[i], first_moment[i], second_moment[i]);
}

}  // namespace

void Kernels::dropout(const ops::Dropout& dropout, ConstTensor x, Tensor y) const {
  workers_.run_pieces("host::dropout", x.rows, 8, [&](Range rows) HWY_ATTR {
    const DropoutFactors factors(dropout);
    for (Index t = rows.begin; t < rows.end; ++t) {
      const ops::Dropout::RowKey key = dropout.row_key(t);
      const float* const from = x.as<float>().row(t);
      float* const to = y.as<float>().row(t);
      for_each_vector(
          x.cols, [&](auto at) HWY_ATTR { at.store(at.load(from) * factors.along_row(key, at.column), to); });
    }
  });
}

void Kernels::ordered_sum(const ops::OrderedSum& sum) const {
  workers_.run_pieces("host::ordered_sum", sum.sum.size, kRun, [&](Range run) {
    for (Index block = run.begin / ops::kBlock; block < ceil_div(run.end, ops::kBlock); ++block) {
      const float squares = add_block(sum, piece_of(sum.sum.size, ops::kBlock, block));
      if (!sum.block_squares.empty()) sum.block_squares[block] = squares;
    }
  });
}

void Kernels::adamw(const ops::AdamW& rule, Vector<const float> gradient_sum, Vector<float> weights,
                    Vector<float> first_moment, Vector<float> second_moment, Tensor rounded) const {
  workers_.run_pieces("host::adamw", weights.size, kRun, [&](Range run) {
    update(rule, run.size(), &gradient_sum[run.begin], &weights[run.begin], &first_moment[run.begin],
           &second_moment[run.begin]);
  });
  if (!rounded.empty()) convert(row_of(weights), rounded);
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
