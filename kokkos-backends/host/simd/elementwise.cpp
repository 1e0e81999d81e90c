#include "host/simd/epilogue.hpp"
#include "host/simd/kernels.hpp"
#include "host/simd/pack.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// Elements in a task: whole blocks, and long enough for the hardware's prefetcher.
constexpr Index kRun = 4 * ops::kBlock;

// Of the `Count` tensors from `first` on.
template <Index Count>
HWY_INLINE Floats add_terms(const ops::OrderedSum& operands, Index first, Index column, auto at) {
  if constexpr (Count > 1) {
    const Floats left = add_terms<Count / 2>(operands, first, column, at);
    if (operands.terms[first + Count / 2].empty()) return left;
    return left + add_terms<Count / 2>(operands, first + Count / 2, column, at);
  } else {
    const ConstTensor& terms = operands.terms[first];
    // Adding minus zero changes no number, not even zero's sign.
    Floats sum = first == 0 && operands.accumulate ? at.load(&operands.sum[column]) : splat(-0.0F);
    for (Index row = 0; row < terms.rows; ++row) sum += at.load(row_in(terms, row, column));
    return sum;
  }
}

// Two rows are what two tensor ranks add, all the time.
void add_run(const ops::OrderedSum& operands, Range run) {
  float* const sum = &operands.sum[run.begin];
  const auto& terms = operands.terms;
  if (!operands.accumulate && terms[0].rows == 1 && terms[1].rows == 1 && terms[2].empty()) {
    const ConstRow left = row_in(terms[0], 0, run.begin);
    const ConstRow right = row_in(terms[1], 0, run.begin);
    return for_each_vector(run.size(),
                           [&](auto at) HWY_ATTR { at.store(at.load(left) + at.load(right), sum); });
  }
  for_each_vector(run.size(), [&](auto at) HWY_ATTR {
    at.store(add_terms<ops::kMostParts>(operands, 0, run.begin, at), sum);
  });
}

float squares_of(Vector<const float> values) {
  return sum_along(values.size, [&](auto at, Floats& sum) HWY_ATTR {
    sum = hn::MulAdd(at.load(values.data), at.load(values.data), sum);
  });
}

// body(token, at, f(gate)) for each vector.
template <class Body>
void run_gating(const Workers& workers, const char* label, ops::Gating f, ConstTensor gate,
                const Body& body) {
  workers.run_pieces(label, gate.rows, 8, [&](Range rows) HWY_ATTR {
    for (Index t = rows.begin; t < rows.end; ++t) {
      const ConstRow z = row_in(gate, t);
      for_each_vector(gate.cols, [&](auto at) HWY_ATTR {
        f == ops::Gating::silu ? body(t, at, Silu(at.load(z))) : body(t, at, Sigmoid(at.load(z)));
      });
    }
  });
}

}  // namespace

void Kernels::gate_forward(ops::Gating f, ConstTensor gate, ConstTensor x, Tensor y) const {
  run_gating(workers_, "host::gate::forward", f, gate, [=](Index t, auto at, const auto& share) HWY_ATTR {
    at.store(share.value() * at.load(row_in(x, t)), row_in(y, t));
  });
}

void Kernels::gate_backward(ops::Gating f, ConstTensor gate, ConstTensor x, Tensor d, Tensor d_gate) const {
  run_gating(workers_, "host::gate::backward", f, gate, [=](Index t, auto at, const auto& share) HWY_ATTR {
    const Floats d_y = at.load(row_in(d, t));
    at.store(d_y * share.value(), row_in(d, t));
    at.store(d_y * at.load(row_in(x, t)) * share.slope(), row_in(d_gate, t));
  });
}

void Kernels::dropout(const ops::Dropout& dropout, ConstTensor x, ConstTensor residual, Tensor y) const {
  workers_.run_pieces("host::dropout", x.rows, 8, [&](Range rows) HWY_ATTR {
    const DropoutFactors factors(dropout);
    for (Index t = rows.begin; t < rows.end; ++t) {
      const ops::Dropout::RowKey key = dropout.row_key(t);
      const ConstRow from = row_in(x, t);
      const Row to = row_in(y, t);
      const ConstRow beside = row_in(residual, t);
      for_each_vector(x.cols, [&](auto at) HWY_ATTR {
        const Floats factor = dropout.rate > 0 ? factors.along_row(key, at.column) : splat(dropout.scale);
        at.store(
            residual.empty() ? at.load(from) * factor : hn::MulAdd(at.load(from), factor, at.load(beside)),
            to);
      });
    }
  });
}

void Kernels::convert(ConstTensor from, Tensor to) const {
  if (from.rows * from.cols == 0) return;
  // A task is a piece of one long row, or several short rows.
  const Index across = ceil_div(from.cols, kRun);
  const Index task_rows = ceil_div(kRun, from.cols);
  workers_.run("host::convert", ceil_div(from.rows, task_rows) * across, [&](Index task, float* /*scratch*/) {
    const Range rows = piece_of(from.rows, task_rows, task / across);
    const Range cols = piece_of(from.cols, kRun, task % across);
    copy_rows(from.slice_rows(rows).slice_cols(cols), to.slice_rows(rows).slice_cols(cols));
  });
}

void Kernels::ordered_sum(const ops::OrderedSum& sum) const {
  workers_.run_pieces("host::ordered_sum", sum.sum.size, kRun, [&](Range run) {
    add_run(sum, run);
    if (sum.block_squares.empty()) return;
    for (Index block = run.begin / sum.block; block < ceil_div(run.end, sum.block); ++block)
      sum.block_squares[block] = squares_of(sum.sum.slice(piece_of(sum.sum.size, sum.block, block)));
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
