#include "portable/library_kernels.hpp"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "ops/stream.hpp"
#include "portable/passes.hpp"

namespace lockstep::portable {
namespace {

constexpr Index kPartialRows = 32;
constexpr Index kPartialCols = 16'384;

template <class TensorType>
TensorType moved(TensorType tensor, Index elements) {
  return tensor.slice_cols({elements, elements + tensor.cols});
}

}  // namespace

Memory Workspace::at_least(Index bytes) {
  if (!allocation_ || allocation_->memory().size < bytes) {
    ops::wait_for_kernels();  // freeing would too, but out of the watchdog's sight
    allocation_.emplace("ops::attention", bytes);
  }
  return allocation_->memory().slice({0, bytes});
}

LibraryKernels::LibraryKernels()
    : partial_sums_("ops::partial_sums", kPartialRows * kPartialCols * Index{sizeof(float)}) {}

void LibraryKernels::matmul(const ops::Product& product) const {
  if (product.out.empty() || !product.more.empty() || is_quantised(product.b.matrix.precision))
    return Kernels::matmul(product);
  BareProduct bare{product.a, product.b, product.out};
  ops::Epilogue rest = product.epilogue;
  ConstTensor bias = product.bias;
  const Precision precision = product.out.precision;
  // The bare product would overwrite a residual that dropout keeps it from adding.
  const bool overwrites_residual = rest.residual.data == product.out.data;

  // cuBLASLt has been known to pick a kernel that faults on a bias that is not aligned.
  if (bias.precision == precision && reinterpret_cast<std::uintptr_t>(bias.data) % 16 == 0)
    std::swap(bias, bare.bias);
  if (product.accumulate) {
    bare.addend = product.out;
  } else if (!rest.dropout.active() && rest.residual.precision == precision) {
    std::swap(rest.residual, bare.addend);
  }
  if (overwrites_residual && !rest.residual.empty()) return Kernels::matmul(product);

  multiply(bare);
  finish_product(target(), product.out, bias, rest);
  if (!product.a_row_sums.empty()) sum_over_tokens(product.a.matrix, product.a_row_sums);
}

void LibraryKernels::multiply(const BareProduct& product) const {
  const bool accumulate = product.addend.data == product.out.data;
  const BareProduct::Batch& batch = product.batch;
  for (Index i = 0; i < batch.count; ++i) {
    Kernels::matmul({{moved(product.a.matrix, i * batch.a), product.a.transposed},
                     {moved(product.b.matrix, i * batch.b), product.b.transposed},
                     moved(product.out, i * batch.out),
                     accumulate,
                     product.bias,
                     ops::Epilogue{.residual = accumulate ? ConstTensor{} : product.addend}});
  }
}

// In two passes, since a bias has too few columns to occupy a GPU.
void LibraryKernels::sum_over_tokens(ConstTensor terms, Tensor sums) const {
  constexpr Index kFewest = 64;
  const Index each = std::max(ceil_div(terms.rows, kPartialRows), kFewest);
  for (Index piece = 0; piece < ceil_div(terms.cols, kPartialCols); ++piece) {
    const Range cols = piece_of(terms.cols, kPartialCols, piece);
    const Tensor partial =
        dense_tensor(partial_sums_.memory().data, Precision::fp32, ceil_div(terms.rows, each), cols.size());
    sum_rows(target(), terms.slice_cols(cols), each, partial);
    sum_rows(target(), partial, partial.rows, sums.slice_cols(cols));
  }
}

}  // namespace lockstep::portable
