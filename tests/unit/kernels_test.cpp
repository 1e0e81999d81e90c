// The elementwise ops against their plain definitions.
#include <array>
#include <numeric>

#include "kernel_suite.hpp"

namespace lockstep::testing {
namespace {

// For the other files of this suite too.
LOCKSTEP_FOR_EACH_BACK_END(Kernel);

TEST_P(Kernel, DropoutMasksAreIndependentAndAtTheirRate) {
  const Index n = 500;
  const OnDevice x(Doubles{n, n, std::vector<double>(n * n, 1)});
  kernels().dropout(dropout, x, x);
  const Doubles factors = x.read();
  EXPECT_EQ(factors.values, tabulate(n, n, [&](Index r, Index c) { return dropout.factor(r, c); }).values);
  // The factors have mean 1 and variance 1/3, so these means have a deviation of about 0.001.
  EXPECT_NEAR(std::accumulate(factors.values.begin(), factors.values.end(), 0.0) / (n * n), 1, 0.005);
  for (const Index apart : {Index{1}, Index{2}, Index{16}, n, n + 1}) {
    double covariance = 0;
    for (Index i = apart; i < n * n; ++i)
      covariance += (factors.values[i] - 1) * (factors.values[i - apart] - 1);
    EXPECT_NEAR(covariance / (n * n), 0, 0.003) << apart;
  }
}

TEST_P(Kernel, OrderedSumAddsFromLeftToRight) {
  const Index n = 5 * ops::kBlock + 77;
  const Doubles terms = random(5, n), start = random(1, n);
  const OnDevice device_terms(terms);
  const ConstTensor rows = device_terms;
  for (const Index count : {1, 2, 5}) {
    for (const bool accumulate : {false, true}) {
      const OnDevice sum(start), squares(1, 6);
      const Index own = count / 2;
      kernels().ordered_sum(
          {{rows.slice_rows({0, own}), rows.slice_rows({own, own + 1}), rows.slice_rows({own + 1, count})},
           accumulate,
           sum.row(),
           squares.row()});
      Doubles expected{1, n}, expected_squares{1, 6};
      for (Index i = 0; i < n; ++i) {
        float total = accumulate ? start(0, i) : 0;
        for (Index k = 0; k < count; ++k) total += static_cast<float>(terms(k, i));
        expected(0, i) = total;
        expected_squares(0, i / ops::kBlock) += double{total} * total;
      }
      EXPECT_EQ(relative_error(sum, expected), 0);
      EXPECT_LT(relative_error(squares, expected_squares), kRounding);
    }
  }
}

TEST_P(Kernel, AdamWHasTheBitsOfItsScalarDefinition) {
  const Index n = 20'003;
  const ops::AdamW rule{0.5, 1e-2, 0.9, 0.1, 3.69, 0.99, 0.01, 33.7, 1e-8, 0.1};
  const Doubles gradient = random(1, n);
  Doubles weights = random(1, n), first = random(1, n), second = random(1, n);
  for (double& value : second.values) value = std::abs(value);
  const OnDevice device_weights(weights), device_first(first), device_second(second);
  kernels().adamw(rule, OnDevice(gradient).row(), device_weights.row(), device_first.row(),
                  device_second.row(), {});
  for (Index i = 0; i < n; ++i) {
    float w = weights(0, i), m = first(0, i), v = second(0, i);
    rule.apply(gradient(0, i), w, m, v);
    weights(0, i) = w;
    first(0, i) = m;
    second(0, i) = v;
  }
  EXPECT_EQ(relative_error(device_weights, weights), 0);
  EXPECT_EQ(relative_error(device_first, first), 0);
  EXPECT_EQ(relative_error(device_second, second), 0);
}

TEST_P(Kernel, NormalDrawsDependOnlyOnTheirNumber) {
  const Index n = 100'000;
  const OnDevice whole(1, n), part(1, 10);
  kernels().fill_normal(RandomKey(9), 0, 1, 2, whole.row());
  kernels().fill_normal(RandomKey(9), 333, 1, 2, part.row());
  const std::vector<double> values = whole.read().values;
  EXPECT_EQ(part.read().values, std::vector<double>(values.begin() + 333, values.begin() + 343));
  std::array<double, 5> moments{};
  for (const double value : values) {
    for (const int power : {1, 2, 4}) moments[power] += std::pow((value - 1) / 2, power) / n;
  }
  EXPECT_NEAR(moments[1], 0, 0.015);
  EXPECT_NEAR(moments[2], 1, 0.02);
  EXPECT_NEAR(moments[4], 3, 0.15);
}

}  // namespace
}  // namespace lockstep::testing
