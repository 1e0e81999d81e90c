#include <fmt/core.h>

#include <array>

#include "kernel_suite.hpp"

namespace lockstep::testing {
namespace {

TEST_P(Kernel, ProductsOfAnyShape) {
  // Past a slice of the depth, a block of b and a slab of a; then whatever the generator gives.
  std::vector<std::array<Index, 3>> shapes = {
      {1, 1, 1}, {13, 1700, 70}, {7, 700, 900}, {3300, 760, 3}, {64, 64, 64}};
  for (int trial = 0; trial < 25; ++trial) {
    std::uniform_int_distribution<Index> size(1, 90);
    shapes.push_back({size(generator), size(generator), size(generator)});
  }
  for (const auto [m, k, n] : shapes) {
    const Doubles a = random(m, k), b = random(k, n), start = random(m, n);
    const Doubles product = multiply(a, b);
    const OnDevice plain_a(a), plain_b(b), turned_a(transpose(a)), turned_b(transpose(b));
    for (const int form : {0, 1, 2, 3}) {
      SCOPED_TRACE(fmt::format("{} x {} x {}, form {}", m, k, n, form));
      const bool accumulate = (form + m) % 2 == 0;
      const OnDevice out(start), row_sums(1, m);
      kernels().matmul({.a = form < 2 ? ops::plain(plain_a) : ops::transposed(turned_a),
                        .b = form % 2 == 0 ? ops::plain(plain_b) : ops::transposed(turned_b),
                        .out = out,
                        .accumulate = accumulate,
                        .a_row_sums = form < 2 ? Tensor{} : row_sums});
      EXPECT_LT(relative_error(out, tabulate(m, n,
                                             [&](Index i, Index j) {
                                               return product(i, j) + (accumulate ? start(i, j) : 0);
                                             })),
                kRounding);
      if (form < 2) continue;
      const Doubles ones{k, 1, std::vector<double>(k, 1)};
      EXPECT_LT(relative_error(row_sums, multiply(a, ones)), kRounding);
    }
  }
}

double plain_activation(ops::Activation activation, double z, double gate) {
  using enum ops::Activation;
  if (activation == gelu_tanh)
    return z / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (z + 0.044715 * z * z * z)));
  if (activation == gelu) return z / 2 * (1 + std::erf(z / std::sqrt(2)));
  if (activation == squared_relu) return z > 0 ? z * z : 0;
  return gate / (1 + std::exp(-gate)) * z;
}

TEST_P(Kernel, ProductEpilogues) {
  for (const auto [m, k, n] : {std::array<Index, 3>{17, 9, 83}, {8, 800, 200}}) {
    const Doubles a = random(m, k, 3 / std::sqrt(k)), b = random(k, n), bias = random(1, n),
                  other = random(m, n, 4);
    const Doubles product = multiply(a, b);
    const auto affine = [&](Index i, Index j) { return product(i, j) + bias(0, j); };
    const OnDevice device_a(a), device_b(b), device_bias(bias), out(m, n);
    const auto run = [&](const ops::Epilogue& epilogue) {
      kernels().matmul({ops::plain(device_a), ops::plain(device_b), out, false, device_bias, epilogue});
    };
    const auto error = [&, m = m, n = n](const OnDevice& actual, const auto& expected) {
      return relative_error(actual, tabulate(m, n, expected));
    };

    const OnDevice side(other);
    run({.residual = side});
    EXPECT_LT(error(out, [&](Index i, Index j) { return other(i, j) + affine(i, j); }), kRounding);
    run({.residual = side, .dropout = dropout});
    EXPECT_LT(error(out, [&](Index i, Index j) { return other(i, j) + affine(i, j) * dropout.factor(i, j); }),
              kRounding);

    using enum ops::Activation;
    for (const ops::Activation activation : {gelu_tanh, gelu, squared_relu, swiglu}) {
      SCOPED_TRACE(static_cast<int>(activation));
      const auto f = [&](double z, double gate) { return plain_activation(activation, z, gate); };
      const Doubles gates = random(m, n, 4);
      const OnDevice z(other), activated(m, n), device_gates(gates);
      const Tensor gate = activation == swiglu ? device_gates : Tensor{};
      run({.activated = activated, .activation = activation, .gate = gate});
      EXPECT_LT(error(out, affine), kRounding);
      EXPECT_LT(error(activated, [&](Index i, Index j) { return f(affine(i, j), gates(i, j)); }), kRounding);

      run({.activation_backward = z, .activation = activation, .gate = gate});
      const auto gradient_along = [&](double d_z, double d_gate) {
        return [&, d_z, d_gate](Index i, Index j) {
          const auto at = [&](double step) {
            return f(other(i, j) + step * d_z, gates(i, j) + step * d_gate);
          };
          return affine(i, j) * (at(1e-6) - at(-1e-6)) / 2e-6;
        };
      };
      EXPECT_LT(error(out, gradient_along(1, 0)), kRounding);
      EXPECT_LT(error(z, [&](Index i, Index j) { return f(other(i, j), gates(i, j)); }), kRounding);
      if (activation == swiglu) {
        EXPECT_LT(error(device_gates, gradient_along(0, 1)), kRounding);
      }
    }
  }
}

}  // namespace
}  // namespace lockstep::testing
