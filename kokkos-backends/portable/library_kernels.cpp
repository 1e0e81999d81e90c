#include "portable/library_kernels.hpp"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "portable/passes.hpp"

namespace lockstep::portable {
namespace {

constexpr Index kPartialRows = 32;
constexpr Index kPartialCols = 16'384;

}  // namespace

LibraryKernels::LibraryKernels()
    : partial_sums_("ops::partial_sums", kPartialRows * kPartialCols * Index{sizeof(float)}) {}

void LibraryKernels::matmul(const ops::Product& product) const {
  if (product.out.empty() || !product.thin_a.empty() || is_quantised(product.b.matrix.precision))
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
  Kernels::matmul({product.a, product.b, product.out, accumulate, product.bias,
                   ops::Epilogue{.residual = accumulate ? ConstTensor{} : product.addend}});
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
