// For the products that a GPU's library refuses, and its rehearsal.
#include "core/quantisation.hpp"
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
                                          : ops::activate(activation, gate(i, j)).value *
                                                ops::gated_factor(activation, value).value);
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
    const ops::Activated factor = ops::gated_factor(activation, input);
    z(i, j) = Real(f.value * factor.value);
    gate(i, j) = Real(d_activated * factor.value * f.slope);
    return d_activated * f.value * factor.slope;
  }
};

template <class Real, class Out>
Finish<Real, Out> finish_of(const ops::Product& product) {
  const ops::Epilogue& epilogue = product.epilogue;
  return {product.out.as<Out>(),
          product.accumulate,
          product.bias.as<Real>(),
          epilogue.residual.as<Real>(),
          epilogue.dropout,
          epilogue.activated.as<Real>(),
          epilogue.activation_backward.as<Real>(),
          epilogue.gate.as<Real>(),
          epilogue.activation,
          epilogue.cap};
}

template <class Real, class Out, class B = Real>
void multiply(const ops::Product& product) {
  const Strided<Real> a(product.a);
  const Strided<B> b(product.b);
  const Finish<Real, Out> finish = finish_of<Real, Out>(product);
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

// Returns the block's scale.
template <class Real>
KOKKOS_FUNCTION float round_block(const Real* values, std::int8_t* codes) {
  float largest = 0;
  for (int i = 0; i < kQuantisedBlock; ++i) largest = std::fmax(largest, std::fabs(float(values[i])));
  const ActivationScale scaling(largest);
  float scale = scaling.scale;
  for (int i = 0; i < kQuantisedBlock; ++i) {
    const float rounded = std::fma(float(values[i]), scaling.inverse, float{ActivationScale::kRounder});
    codes[i] = static_cast<std::int8_t>(reinterpret_bits<std::uint32_t>(rounded));
    scale += 0 * rounded;  // NaN, if the value is not finite
  }
  return scale;
}

// Of two blocks of codes.
KOKKOS_FORCEINLINE_FUNCTION int dot_of(const std::int8_t* a, const std::int8_t* b) {
  int sum = 0;
#ifdef __CUDA_ARCH__
  for (int i = 0; i < kQuantisedBlock / 4; ++i)
    sum = __dp4a(reinterpret_cast<const int*>(a)[i], reinterpret_cast<const int*>(b)[i], sum);
#else
  for (int i = 0; i < kQuantisedBlock; ++i) sum += a[i] * b[i];
#endif
  return sum;
}

// A team has a panel's outputs of one token. Its lanes share out the blocks of a span of the depth, so that
// even one token occupies a GPU, and only the last additions go in order.
template <class Real, class Out>
void multiply_in_integers(ops::Target target, const ops::Product& product) {
  const Matrix<const Real> a = product.a.matrix.as<Real>();
  const ConstTensor b = product.b.matrix;
  const Finish<Real, Out> finish = finish_of<Real, Out>(product);
  constexpr int kOutputs = kPanelRows;
  constexpr int kSpan = 64;  // blocks
  constexpr int kFloats = kSpan * (kQuantisedBlock / 4 + 1 + 2 * kOutputs) + kOutputs;
  const int across = static_cast<int>(ceil_div(b.rows, kOutputs));
  const Index blocks = b.cols / kQuantisedBlock;
  for_each_team(
      target, "ops::matmul::quantised", {a.rows * across, kFloats}, KOKKOS_LAMBDA(const Team& team) {
        float* const sums = shared_floats(team, kFloats);  // [kSpan, kOutputs]
        float* const factors = sums + kSpan * kOutputs;    // likewise
        float* const totals = factors + kSpan * kOutputs;
        float* const scales = totals + kOutputs;
        auto* const rounded = reinterpret_cast<std::int8_t*>(scales + kSpan);
        const Index t = team.league_rank() / across;
        const Range outputs = piece_of(b.rows, kOutputs, team.league_rank() % across);
        for (Index number = 0; number < ceil_div(blocks, kSpan); ++number) {
          const Range span = piece_of(blocks, kSpan, number);
          team_for(team, span.size(), [&](int block) {
            scales[block] =
                round_block(&a(t, (span.begin + block) * kQuantisedBlock), rounded + block * kQuantisedBlock);
          });
          team.team_barrier();
          team_for(team, span.size() * kOutputs, [&](int item) {
            const int block = item / kOutputs;
            if (item % kOutputs >= outputs.size()) return;
            const QuantisedBlock weights(b, outputs.begin + item % kOutputs, span.begin + block);
            alignas(int) std::int8_t codes[kQuantisedBlock];
            weights.read(codes);
            sums[item] = float(dot_of(codes, rounded + block * kQuantisedBlock));
            factors[item] = weights.scale() * scales[block];
          });
          team.team_barrier();
          team_for(team, outputs.size(), [&](int j) {
            float total = number == 0 ? 0 : totals[j];
            for (int item = j; item < span.size() * kOutputs; item += kOutputs)
              total = std::fma(sums[item], factors[item], total);
            totals[j] = total;
            if (span.end == blocks) finish(t, outputs.begin + j, total);
          });
        }
      });
}

// A thread has one block's columns of one token.
template <class Real, class Out>
void multiply_widened(const ops::Product& product) {
  const Strided<Real> a(product.a);
  const ConstTensor b = product.b.matrix;
  const Finish<Real, Out> finish = finish_of<Real, Out>(product);
  const Index blocks = b.cols / kQuantisedBlock;
  for_each(
      "ops::matmul::widened", product.out.rows * blocks, KOKKOS_LAMBDA(Index task) {
        float sums[kQuantisedBlock] = {};
        for (Index k = 0; k < b.rows; ++k) {
          float weights[kQuantisedBlock];
          QuantisedBlock(b, k, task % blocks).widen(weights);
          for (int j = 0; j < kQuantisedBlock; ++j) sums[j] += a(task / blocks, k) * weights[j];
        }
        for (int j = 0; j < kQuantisedBlock; ++j)
          finish(task / blocks, task % blocks * kQuantisedBlock + j, sums[j]);
      });
}

template <class Real, class Out>
void multiply_quantised(ops::Target target, const ops::Product& product) {
  product.b.transposed ? multiply_in_integers<Real, Out>(target, product)
                       : multiply_widened<Real, Out>(product);
}

}  // namespace

void Kernels::matmul(const ops::Product& product) const {
  if (!product.more.empty())
    return ops::term_by_term(product, [&](const ops::Product& term) { matmul(term); });
  if (product.out.empty()) {
    if (!product.a_row_sums.empty())
      sum_rows(target(), product.a.matrix, product.a.matrix.rows, product.a_row_sums);
    return;
  }
  if (is_quantised(product.b.matrix.precision)) {
    return with_storage_type(product.a.matrix.precision, [&](auto real) {
      using Real = decltype(real);
      product.out.precision == Precision::fp32 ? multiply_quantised<Real, float>(target(), product)
                                               : multiply_quantised<Real, Real>(target(), product);
    });
  }
  with_storage_type(product.b.matrix.precision, [&](auto real) {
    using Real = decltype(real);
    if (product.a.matrix.precision == Precision::fp32) return multiply<float, float, Real>(product);
    product.out.precision == Precision::fp32 ? multiply<Real, float>(product) : multiply<Real, Real>(product);
  });
}

}  // namespace lockstep::portable
