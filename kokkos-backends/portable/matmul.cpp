// For CPUs without tuned kernels, and for the products that a GPU's library refuses.
#include "portable/kernels.hpp"
#include "portable/launch.hpp"
#include "portable/passes.hpp"

namespace lockstep::portable {
namespace {

// A factor as the product sees it, transposed or not.
template <class Real>
struct Strided {
  const Real* data;
  Index row_stride;
  Index col_stride;

  explicit Strided(const ops::Factor& factor)
      : data(factor.matrix.as<Real>().data),
        row_stride(factor.transposed ? 1 : factor.matrix.stride),
        col_stride(factor.transposed ? factor.matrix.stride : 1) {}
  KOKKOS_FUNCTION float operator()(Index r, Index c) const { return data[r * row_stride + c * col_stride]; }
};

template <class Real, class Out>
struct Finish {
  Matrix<Out> out;
  bool accumulate;
  Matrix<const Real> bias;
  Matrix<const Real> residual;
  ops::Dropout dropout;
  Matrix<Real> activated;
  Matrix<Real> z;
  Matrix<Real> gate;
  ops::Activation activation;
  float cap;

  KOKKOS_FUNCTION void operator()(Index i, Index j, float value) const {
    if (accumulate) value += float(out(i, j));
    if (!bias.empty()) value += float(bias(0, j));
    if (!residual.empty()) value = float(residual(i, j)) + value * dropout.factor(i, j);
    if (!activated.empty()) {
      activated(i, j) = Real(gate.empty() ? ops::activate(activation, value).value
                                          : ops::activate(activation, gate(i, j)).value * value);
    }
    if (!z.empty()) value = activation_backward(i, j, value);
    out(i, j) = Out(ops::capped(value, cap));
  }

  KOKKOS_FUNCTION float activation_backward(Index i, Index j, float d_activated) const {
    const float input = z(i, j);
    if (gate.empty()) {
      const ops::Activated f = ops::activate(activation, input);
      z(i, j) = Real(f.value);
      return d_activated * f.slope;
    }
    const ops::Activated f = ops::activate(activation, gate(i, j));
    z(i, j) = Real(f.value * input);
    gate(i, j) = Real(d_activated * input * f.slope);
    return d_activated * f.value;
  }
};

template <class Real, class Out, class B = Real>
void multiply(const ops::Product& product) {
  const Strided<Real> a(product.a);
  const Strided<B> b(product.b);
  const ops::Epilogue& epilogue = product.epilogue;
  const Finish<Real, Out> finish{product.out.as<Out>(),
                                 product.accumulate,
                                 product.bias.as<Real>(),
                                 epilogue.residual.as<Real>(),
                                 epilogue.dropout,
                                 epilogue.activated.as<Real>(),
                                 epilogue.activation_backward.as<Real>(),
                                 epilogue.gate.as<Real>(),
                                 epilogue.activation,
                                 epilogue.cap};
  const Index m = product.out.rows;
  const Index n = product.out.cols;
  const Index depth = product.a.cols();

  constexpr int kTile = 4;  // a thread's outputs, each way
  const Index tiles_across = ceil_div(n, kTile);
  for_each(
      "ops::matmul", ceil_div(m, kTile) * tiles_across, KOKKOS_LAMBDA(Index tile) {
        const Range rows = piece_of(m, kTile, tile / tiles_across);
        const Range cols = piece_of(n, kTile, tile % tiles_across);
        float sums[kTile][kTile] = {};
        for (Index k = 0; k < depth; ++k) {
          float b_row[kTile];
          for (int j = 0; j < kTile; ++j) b_row[j] = j < cols.size() ? b(k, cols.begin + j) : 0;
          for (int i = 0; i < kTile; ++i) {
            const float a_value = i < rows.size() ? a(rows.begin + i, k) : 0;
            for (int j = 0; j < kTile; ++j) sums[i][j] += a_value * b_row[j];
          }
        }
        for (int i = 0; i < rows.size(); ++i) {
          for (int j = 0; j < cols.size(); ++j) finish(rows.begin + i, cols.begin + j, sums[i][j]);
        }
      });

  const Matrix<Real> row_sums = product.a_row_sums.as<Real>();
  if (row_sums.empty()) return;
  for_each(
      "ops::matmul::row_sums", m, KOKKOS_LAMBDA(Index i) {
        float sum = 0;
        for (Index k = 0; k < depth; ++k) sum += a(i, k);
        row_sums(0, i) = Real(sum);
      });
}

}  // namespace

void Kernels::matmul(const ops::Product& product) const {
  if (!product.thin_a.empty()) {
    for (const ops::Product& step : ops::in_two_steps(product)) matmul(step);
    return;
  }
  if (product.out.empty()) {
    if (!product.a_row_sums.empty())
      sum_rows(target(), product.a.matrix, product.a.matrix.rows, product.a_row_sums);
    return;
  }
  with_storage_type(product.b.matrix.precision, [&](auto real) {
    using Real = decltype(real);
    if (product.a.matrix.precision == Precision::fp32) return multiply<float, float, Real>(product);
    product.out.precision == Precision::fp32 ? multiply<Real, float>(product) : multiply<Real, Real>(product);
  });
}

}  // namespace lockstep::portable
