#include <fmt/core.h>

#include <array>

#include "kernel_suite.hpp"

namespace lockstep::testing {
namespace {

TEST_P(Kernel, ProductsOfAnyShape) {
  // Past a slice of the depth, a block of b and the sums that can wait; then whatever the generator gives.
  std::vector<std::array<Index, 3>> shapes = {{1, 1, 1},       {13, 1700, 70}, {2, 1030, 1800},
                                              {3200, 1030, 1}, {64, 64, 64},   {110, 530, 48}};
  for (int trial = 0; trial < 25; ++trial) {
    std::uniform_int_distribution<Index> size(1, 90);
    shapes.push_back({size(generator), size(generator), size(generator)});
  }
  for (const auto [m, k, n] : shapes) {
    const Doubles a = random(m, k), b = random(k, n), start = random(m, n);
    const Doubles product = multiply(a, b);
    const OnDevice plain_a(a, precision, /*gap=*/n % 2 + 1), plain_b(b, precision),
        turned_a(transpose(a), precision), turned_b(transpose(b), precision);
    for (const int form : {0, 1, 2, 3}) {
      // The two largest are there for their sums, which wait in the same way in every form.
      if (m * n > 3000 && k > 1000 && form != 2) continue;
      SCOPED_TRACE(fmt::format("{} x {} x {}, form {}", m, k, n, form));
      const bool accumulate = (form + m) % 2 == 0;
      const OnDevice out(start, form == n % 4 && m < 100 ? Precision::fp32 : precision),
          row_sums(1, m, precision);
      kernels().matmul({.a = form < 2 ? ops::plain(plain_a) : ops::transposed(turned_a),
                        .b = form % 2 == 0 ? ops::plain(plain_b) : ops::transposed(turned_b),
                        .out = out,
                        .accumulate = accumulate,
                        .a_row_sums = form < 2 ? Tensor{} : row_sums});
      EXPECT_LT(relative_error(out, tabulate(m, n,
                                             [&](Index i, Index j) {
                                               return product(i, j) + (accumulate ? start(i, j) : 0);
                                             })),
                product_rounding());
      if (form < 2) continue;
      const Doubles ones{k, 1, std::vector<double>(k, 1)};
      EXPECT_LT(relative_error(row_sums, multiply(a, ones)), kRounding);
      const OnDevice sums_alone(1, m, precision);
      kernels().matmul({.a = ops::transposed(turned_a), .b = ops::plain(plain_b), .a_row_sums = sums_alone});
      EXPECT_LT(relative_error(sums_alone, multiply(a, ones)), kRounding);
    }
  }
}

// Wide enough for several blocks of b, each of several bands.
TEST_P(Kernel, WideProductsOfATransposedFactorWithBias) {
  const Index m = 7, k = 500, n = 1500;
  const Doubles a = random(m, k), b = random(k, n), bias = random(1, n);
  const Doubles product = multiply(a, b);
  const OnDevice turned_a(transpose(a), precision), plain_b(b, precision), out(m, n, precision);
  kernels().matmul({ops::transposed(turned_a), ops::plain(plain_b), out, false, OnDevice(bias, precision)});
  EXPECT_LT(relative_error(out, tabulate(m, n, [&](Index i, Index j) { return product(i, j) + bias(0, j); })),
            epilogue_rounding());
}

// As a large vocabulary's logits are, which are packed in another way.
TEST_P(Kernel, ProductsOfATransposedFactorWithRowsFarApart) {
  const Doubles a = random(110, 9), b = random(9, 70);
  const OnDevice turned_a(transpose(a), precision, /*gap=*/Index{1} << 16), out(110, 70, precision);
  kernels().matmul({ops::transposed(turned_a), ops::plain(OnDevice(b, precision)), out});
  EXPECT_LT(relative_error(out, multiply(a, b)), product_rounding());
}

TEST_P(Kernel, ProductsOfMixedPrecisions) {
  if (GetParam().target != ops::Target::cpu) GTEST_SKIP() << "its factors have one precision";
  const Doubles wide = random_matrix(generator, 9, 601), narrow = random(601, 70), bias = random(1, 70);
  const Doubles product = multiply(wide, narrow);
  const OnDevice a(wide), b(transpose(narrow), precision), out(9, 70), turned_out(70, 9, precision);
  kernels().matmul({ops::plain(a), ops::transposed(b), out, false, OnDevice(bias, precision)});
  EXPECT_LT(
      relative_error(out, tabulate(9, 70, [&](Index i, Index j) { return product(i, j) + bias(0, j); })),
      kRounding);
  kernels().matmul({ops::plain(b), ops::transposed(a), turned_out});
  EXPECT_LT(relative_error(turned_out, transpose(product)), kRounding);
}

// Threads, alignment and edges change how a product is cut up and whether its factors are read in place.
TEST_P(Kernel, ProductsHaveTheSameBitsInParts) {
  if (is_cuda()) GTEST_SKIP() << "cuBLASLt's order of sums depends on the shape";
  const Index m = 75, k = 1100, n = 150;
  const Doubles values = random(m, k);
  const OnDevice a(values, precision, /*gap=*/2), odd_a(values, precision), b(random(n, k), precision);
  const OnDevice whole(m, n), parts(m, n);
  for (const bool may_round : {false, true}) {
    kernels().matmul({.a = ops::plain(a), .b = ops::transposed(b), .out = whole, .may_round = may_round});
    for (const Range rows : {Range{0, 1}, {1, 40}, {40, m}}) {
      for (const Range cols : {Range{0, 19}, {19, n}}) {
        kernels().matmul({.a = ops::plain(ConstTensor(odd_a).slice_rows(rows)),
                          .b = ops::transposed(ConstTensor(b).slice_rows(cols)),
                          .out = Tensor(parts).slice_rows(rows).slice_cols(cols),
                          .may_round = may_round});
      }
    }
    EXPECT_EQ(relative_error(parts, whole.read()), 0);
  }
}

// One row takes the slices of the depth two at a time.
TEST_P(Kernel, OneRowHasTheBitsThatItHasAmongMany) {
  if (is_cuda()) GTEST_SKIP() << "cuBLASLt's order of sums depends on the shape";
  for (const Index k : {1024, 1536, 2080}) {
    const OnDevice a(random(20, k), precision), b(random(64, k), precision), many(20, 64), one(1, 64);
    kernels().matmul({.a = ops::plain(a), .b = ops::transposed(b), .out = many});
    kernels().matmul(
        {.a = ops::plain(ConstTensor(a).slice_rows({0, 1})), .b = ops::transposed(b), .out = one});
    const std::vector<double> all = many.read().values;
    EXPECT_EQ(one.read().values, std::vector(all.begin(), all.begin() + 64)) << k;
  }
}

ops::ProductTerms one_more(ConstTensor a, const ops::Factor& b) { return {{{{a, b}}}, 1}; }

// Each row of a and each column of b has a size of its own, as gradients do, and keeps its relative error.
TEST_P(Kernel, ProductsThatMayRoundErrLessThanTheirFactorsDo) {
  std::vector<std::array<Index, 3>> shapes = {{1, 1, 1}, {13, 1700, 70}, {100, 256, 300}, {7, 1024, 1100}};
  for (int trial = 0; trial < 8; ++trial) {
    std::uniform_int_distribution<Index> size(1, 90);
    shapes.push_back({size(generator), 3 * size(generator), size(generator)});
  }
  const auto size_of = [&](Index line) {
    return std::ldexp(1.0, line % 3 * (precision == Precision::fp16 ? 2 : -20));
  };
  for (const auto [m, k, n] : shapes) {
    const Doubles x = random(m, k), y = random(k, n), u = random(m, 5), v = random(5, n);
    const auto by_rows = [&](const Doubles& matrix) {
      return tabulate(matrix.rows, matrix.cols, [&](Index i, Index j) { return matrix(i, j) * size_of(i); });
    };
    const Doubles a = by_rows(x), b = transpose(by_rows(transpose(y))), product = multiply(x, y),
                  thin = multiply(u, v);
    const OnDevice plain_a(a, precision), plain_b(b, precision), turned_a(transpose(a), precision),
        turned_b(transpose(b), precision), thin_a(by_rows(u), precision),
        thin_b(by_rows(transpose(v)), precision);
    for (const int form : {0, 1, 2, 3}) {
      const OnDevice out(m, n);
      kernels().matmul({.a = form < 2 ? ops::plain(plain_a) : ops::transposed(turned_a),
                        .b = form % 2 == 0 ? ops::plain(plain_b) : ops::transposed(turned_b),
                        .out = out,
                        .more = form < 2 ? one_more(thin_a, ops::transposed(thin_b)) : ops::ProductTerms{},
                        .may_round = true});
      const Doubles result = out.read();
      double worst = 0;
      for (Index i = 0; i < m; ++i) {
        for (Index j = 0; j < n; ++j) {
          const double error =
              std::abs(result(i, j) / size_of(i) / size_of(j) - product(i, j) - (form < 2 ? thin(i, j) : 0));
          if (!(error <= worst)) worst = error;
        }
      }
      EXPECT_LT(worst, 0x1p-10 * std::sqrt(k + 5)) << fmt::format("{} x {} x {}, form {}", m, k, n, form);
    }
  }
}

TEST_P(Kernel, ProductsThatMayRoundNeitherOverflowNorHideAnOverflow) {
  const Index k = 600;
  // Equal numbers, one number alone, none, and two that are not finite.
  const Doubles a = tabulate(5, k, [](Index i, Index j) {
    return std::array{3.0, j == 300 ? -3.0 : 0, 0.0, j == 599 ? INFINITY : 1.0, j == 7 ? NAN : 1.0}[i];
  });
  const OnDevice plain(a, precision), turned(transpose(a), precision);
  for (const bool down : {false, true}) {
    const OnDevice out(5, 5);
    kernels().matmul({.a = down ? ops::transposed(turned) : ops::plain(plain),
                      .b = down ? ops::plain(turned) : ops::transposed(plain),
                      .out = out,
                      .may_round = true});
    const Doubles result = out.read();
    EXPECT_NEAR(result(0, 0), 9 * k, 9e-3 * k);
    EXPECT_NEAR(result(1, 1), 9, 9e-3);
    EXPECT_EQ(result(2, 0), 0);
    for (Index at = 0; at < 25; ++at)
      EXPECT_EQ(std::isfinite(result.values[at]), at < 15 && at % 5 < 3) << at;
  }
}

TEST(Amx, IsUsedOnlyIfItAgreesWithAvx512Bf16) {
  if (ops::widest_instruction_set() < ops::InstructionSet::avx512_bf16) GTEST_SKIP() << "no avx512-bf16";
  EXPECT_TRUE(start_up_accepts_modelled_amx(/*faulty=*/false));
  EXPECT_FALSE(start_up_accepts_modelled_amx(/*faulty=*/true));
}

double plain_activation(ops::Activation activation, double z, double gate) {
  using enum ops::Activation;
  if (activation == gelu_tanh)
    return z / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (z + 0.044715 * z * z * z)));
  if (activation == gelu) return z / 2 * (1 + std::erf(z / std::sqrt(2)));
  if (activation == geglu_tanh || activation == geglu)
    return plain_activation(activation == geglu ? gelu : gelu_tanh, gate, 0) * z;
  if (activation == squared_relu) return z > 0 ? z * z : 0;
  if (activation == swiglu_clamped)
    return plain_activation(swiglu, std::clamp(z, -7.0, 7.0) + 1, 1.702 * std::min(gate, 7.0)) / 1.702;
  return gate / (1 + std::exp(-gate)) * z;
}

TEST_P(Kernel, ProductEpilogues) {
  const double tolerance = epilogue_rounding();
  for (const auto [m, k, n] : {std::array<Index, 3>{17, 9, 83}, {8, 1100, 200}}) {
    const Doubles a = random(m, k, 3 / std::sqrt(k)), b = random(k, n), bias = random(1, n),
                  other = random(m, n, 4);
    const Doubles product = multiply(a, b);
    const auto affine = [&](Index i, Index j) { return product(i, j) + bias(0, j); };
    const OnDevice device_a(a, precision), device_b(b, precision), device_bias(bias, precision),
        out(m, n, precision);
    const auto run = [&](const ops::Epilogue& epilogue) {
      kernels().matmul({ops::plain(device_a), ops::plain(device_b), out, false, device_bias, epilogue});
    };
    const auto error = [&, m = m, n = n](const OnDevice& actual, const auto& expected) {
      return relative_error(actual, tabulate(m, n, expected));
    };

    const OnDevice side(other, precision);
    run({.residual = side});
    EXPECT_LT(error(out, [&](Index i, Index j) { return other(i, j) + affine(i, j); }), tolerance);
    run({.residual = side, .dropout = dropout});
    EXPECT_LT(error(out, [&](Index i, Index j) { return other(i, j) + affine(i, j) * dropout.factor(i, j); }),
              tolerance);
    for (const float cap : {6.0F, 30.0F}) {
      run({.cap = cap});
      EXPECT_LT(error(out, [&](Index i, Index j) { return cap * std::tanh(affine(i, j) / cap); }), tolerance);
    }

    using enum ops::Activation;
    for (const ops::Activation activation :
         {gelu_tanh, gelu, squared_relu, swiglu, geglu_tanh, geglu, swiglu_clamped}) {
      SCOPED_TRACE(static_cast<int>(activation));
      const auto f = [&](double z, double gate) { return plain_activation(activation, z, gate); };
      const Doubles gates = random(m, n, 4);
      const OnDevice z(other, precision), activated(m, n, precision), device_gates(gates, precision);
      const Tensor gate = ops::is_gated(activation) ? device_gates : Tensor{};
      run({.activated = activated, .activation = activation, .gate = gate});
      EXPECT_LT(error(out, affine), tolerance);
      // A square has the rounding of its argument twice, and its own.
      EXPECT_LT(error(activated, [&](Index i, Index j) { return f(affine(i, j), gates(i, j)); }),
                activation == squared_relu ? 1.5 * tolerance : tolerance);

      run({.activation_backward = z, .activation = activation, .gate = gate});
      const auto gradient_along = [&](double d_z, double d_gate) {
        return [&, d_z, d_gate](Index i, Index j) {
          const auto at = [&](double step) {
            return f(other(i, j) + step * d_z, gates(i, j) + step * d_gate);
          };
          // At a clamp's limit, PyTorch takes the slope from within.
          const double value = d_z * other(i, j) + d_gate * gates(i, j);
          const double inwards = std::abs(value) == 7 ? -std::copysign(1e-6, value) : 0;
          return affine(i, j) * (at(inwards + 1e-6) - at(inwards - 1e-6)) / 2e-6;
        };
      };
      EXPECT_LT(error(out, gradient_along(1, 0)), tolerance);
      EXPECT_LT(error(z, [&](Index i, Index j) { return f(other(i, j), gates(i, j)); }), tolerance);
      if (ops::is_gated(activation)) {
        EXPECT_LT(error(device_gates, gradient_along(0, 1)), tolerance);
      }
    }
  }
}

// Thin enough to be fused, or not, and beside one slice of the depth or several.
TEST_P(Kernel, ProductsWithAThinTerm) {
  for (const auto [m, k, n, rank] :
       {std::array<Index, 4>{17, 9, 83, 3}, {40, 1100, 200, 16}, {7, 20, 2100, 5}, {9, 33, 70, 101}}) {
    const Doubles a = random(m, k), b = random(k, n), u = random(m, rank), v = random(rank, n),
                  bias = random(1, n), other = random(m, n);
    const Doubles wide = multiply(a, b), thin = multiply(u, v);
    const OnDevice device_a(a, precision), device_b(b, precision), device_u(u, precision),
        plain_v(v, precision), turned_v(transpose(v), precision), device_bias(bias, precision),
        side(other, precision), out(m, n, precision);
    const double tolerance = epilogue_rounding() + unit_roundoff(precision);
    ops::Product product{.a = ops::plain(device_a),
                         .b = ops::plain(device_b),
                         .out = out,
                         .bias = device_bias,
                         .epilogue = {.residual = side},
                         .more = one_more(device_u, ops::transposed(turned_v))};
    kernels().matmul(product);
    EXPECT_LT(relative_error(out, tabulate(m, n,
                                           [&](Index i, Index j) {
                                             return wide(i, j) + thin(i, j) + bias(0, j) + other(i, j);
                                           })),
              tolerance);
    kernels().matmul({.a = product.a,
                      .b = product.b,
                      .out = side,
                      .accumulate = true,
                      .more = one_more(device_u, ops::plain(plain_v))});
    EXPECT_LT(
        relative_error(
            side, tabulate(m, n, [&](Index i, Index j) { return wide(i, j) + thin(i, j) + other(i, j); })),
        tolerance);
  }
}

// As tensor ranks would form it: each has its share of every term's depth, and the first has the bias.
TEST_P(Kernel, AProductInPartsHasTheBitsOfItsRanksTerms) {
  if (GetParam().target != ops::Target::cpu) GTEST_SKIP() << "only a CPU heeds the parts";
  // Parts that share a pass over b, that are deeper than a slice, that wait, and that are empty.
  for (const auto [m, k, n, grain] :
       {std::array<Index, 4>{29, 200, 37, 4}, {7, 9000, 20, 64}, {50, 1500, 600, 1}, {5, 3, 9, 1}}) {
    const Doubles a = random(m, k), b = random(k, n), bias = random(1, n);
    const OnDevice device_a(a, precision), device_b(b, precision), device_bias(bias, precision);
    const auto multiply_share = [&, k = k, grain = grain](Index ranks, Index rank, Tensor out) {
      const Range depth = ops::part_of_sum(k, ranks, rank, grain);
      const ops::ProductTerm term{ConstTensor(device_a).slice_cols(depth),
                                  ops::plain(ConstTensor(device_b).slice_rows(depth)), grain};
      ops::Product product{.a = ops::plain(term.a),
                           .b = term.b,
                           .out = out,
                           .bias = rank == 0 ? ConstTensor(device_bias) : ConstTensor{},
                           .parts = {ops::kMostParts / ranks, grain},
                           .may_round = true};
      product.more.add(term);
      if (!depth.empty()) kernels().matmul(product);
    };
    const OnDevice whole(m, n), rounded(m, n, precision), converted(m, n, precision);
    multiply_share(1, 0, whole);
    const Doubles once = multiply(a, b);
    EXPECT_LT(
        relative_error(whole, tabulate(m, n, [&](Index i, Index j) { return 2 * once(i, j) + bias(0, j); })),
        precision == Precision::fp32 ? kRounding : 0x1p-10)
        << k;
    multiply_share(1, 0, rounded);
    kernels().convert(whole, converted);
    EXPECT_EQ(rounded.read().values, converted.read().values) << k;

    for (const Index ranks : {2, 4, 8}) {
      const OnDevice terms(Doubles{ranks, m * n}), sum(1, m * n);
      ops::OrderedSum all{.sum = sum.row()};
      for (Index rank = 0; rank < ranks; ++rank) {
        const Tensor term = Tensor(terms).slice_rows({rank, rank + 1});
        multiply_share(ranks, rank, dense_tensor(term.data, Precision::fp32, m, n));
        all.terms[rank] = term;
      }
      kernels().ordered_sum(all);
      EXPECT_EQ(sum.read().values, whole.read().values) << k << " on " << ranks;
    }
  }
}

// Sums that lie next to a tie between two floats, where rounding twice would show, and sums of denormals.
TEST_P(Kernel, ProductsRoundAsFusedMultiplyAddsDo) {
  if (GetParam().target != ops::Target::cpu || precision != Precision::fp32) GTEST_SKIP();
  const std::vector<std::array<float, 3>> cases = {{1 + 0x1p-23F, 0x1p-24F - 0x1p-47F, 1 + 0x1p-23F},
                                                   {1 + 0x1p-12F, 1 + 0x1p-12F, 0x1p-80F},
                                                   {1 + 0x1p-12F, -1 - 0x1p-12F, -0x1p-80F},
                                                   {0x1p-100F, 0x1.8p-40F, 0x1p-145F},
                                                   {0x1p-140F, 0x1p20F, 0},
                                                   {0x1p-75F + 0x1p-98F, 0x1p-75F - 0x1p-98F, 0x1p-149F}};
  for (const auto& [x, y, z] : cases) {
    const OnDevice a(Doubles{1, 2, {z, x}}), b(Doubles{2, 1, {1, y}}), out(1, 1);
    kernels().matmul({ops::plain(a), ops::plain(b), out});
    EXPECT_EQ(out.read()(0, 0), std::fma(x, y, z)) << x << " " << y << " " << z;
  }
}

// Aligned as a model's are, which is what tensor cores need. Each of a linear layer's three products.
TEST_P(Kernel, ProductsOfAlignedRows) {
  const Index tokens = 136, in = 40, out = 24;
  const Doubles x = random(tokens, in), weight = random(out, in), bias = random(1, out),
                other = random(tokens, out);
  const auto aligned = [&](const Doubles& values) { return OnDevice(values, precision, /*gap=*/8); };
  const OnDevice y = aligned({tokens, out}), d_x = aligned(x), d_weight = aligned({out, in}),
                 d_bias = aligned({1, out});
  kernels().matmul({ops::plain(aligned(x)),
                    ops::transposed(aligned(weight)),
                    y,
                    false,
                    aligned(bias),
                    {.residual = aligned(other)}});
  kernels().matmul({ops::plain(aligned(other)), ops::plain(aligned(weight)), d_x, /*accumulate=*/true});
  kernels().matmul({.a = ops::transposed(aligned(other)),
                    .b = ops::plain(aligned(x)),
                    .out = d_weight,
                    .a_row_sums = d_bias});

  const Doubles forward = multiply(x, transpose(weight)), backward = multiply(other, weight);
  // A library may round the product before it adds anything.
  const double tolerance = is_cuda() ? product_rounding() + unit_roundoff(precision) : kRounding;
  EXPECT_LT(
      relative_error(y, tabulate(tokens, out,
                                 [&](Index t, Index j) { return forward(t, j) + bias(0, j) + other(t, j); })),
      tolerance);
  EXPECT_LT(
      relative_error(d_x, tabulate(tokens, in, [&](Index t, Index j) { return x(t, j) + backward(t, j); })),
      tolerance);
  EXPECT_LT(relative_error(d_weight, multiply(transpose(other), x)), product_rounding());
  EXPECT_LT(relative_error(d_bias, multiply({1, tokens, std::vector<double>(tokens, 1)}, other)), kRounding);
}

}  // namespace
}  // namespace lockstep::testing
