// The elementwise ops against their plain definitions.
#include <array>
#include <bit>
#include <numeric>
#include <string>

#include "kernel_fixture.hpp"
#include "kernel_suite.hpp"
#include "ops/graph.hpp"

namespace lockstep::testing {
namespace {

std::vector<Variant> variants() {
  using enum ops::InstructionSet;
  std::vector<Variant> all;
  for (const ops::InstructionSet set : instruction_sets()) {
    for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::fp16}) {
      if (ops::used_part(set, precision) == set) all.push_back({set, precision});
    }
  }
  for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::fp16}) {
    all.push_back({portable, precision, ops::Target::gpu});
    if (!ops::is_gpu_program()) all.push_back({portable, precision, ops::Target::rehearsal});
  }
  return all;
}

// For the other files of this suite too.
INSTANTIATE_TEST_SUITE_P(, Kernel, ::testing::ValuesIn(variants()), [](const auto& test) {
  const ops::Target target = test.param.target;
  const std::string_view kernels = target == ops::Target::cpu   ? ops::name_of(test.param.set)
                                   : target == ops::Target::gpu ? "cuda"
                                                                : "rehearsal";
  std::string name = std::string(kernels) + "_in_" + std::string(name_of(test.param.precision));
  std::ranges::replace(name, '-', '_');
  return name;
});

template <class T>
std::vector<T> converted(const ops::Kernels& kernels, const auto& from, Precision source, Precision target) {
  const Index n = std::ssize(from);
  const ops::Allocation in("test", n * bytes_per_element(source)), out("test", n * bytes_per_element(target));
  ops::copy_bytes_to_device(from.data(), in.memory().data, in.memory().size);
  kernels.convert(dense_tensor(in.memory().data, source, 1, n),
                  dense_tensor(out.memory().data, target, 1, n));
  std::vector<T> result(n);
  ops::copy_to_host(vector_of<T>(out.memory()), result.data());
  return result;
}

TEST_P(Kernel, ConversionsHaveTheBitsOfTheScalarTypes) {
  if (precision == Precision::fp32) GTEST_SKIP();
  std::vector<std::uint16_t> halves(65'536 + 5);
  std::iota(halves.begin(), halves.end(), 0);
  // Every upper half of a float, with lower halves at and beside the ties of both types.
  std::vector<std::uint32_t> floats;
  const std::array<std::uint32_t, 9> lower{0, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff};
  for (const std::uint32_t upper : halves) {
    for (const Index pick : {upper / 2, upper / 2 + 3}) floats.push_back(upper << 16 | lower[pick % 9]);
  }
  const auto narrowed = converted<std::uint16_t>(kernels(), floats, Precision::fp32, precision);
  const auto widened = converted<float>(kernels(), halves, precision, Precision::fp32);
  Index wrong = 0;
  const auto count_wrong = [&]<class Real>(Real /*zero*/) {
    for (std::size_t i = 0; i < floats.size(); ++i)
      wrong += narrowed[i] != std::bit_cast<std::uint16_t>(Real(std::bit_cast<float>(floats[i])));
    for (std::size_t i = 0; i < halves.size(); ++i) {
      const float exact = std::bit_cast<Real>(halves[i]);
      wrong += std::isnan(exact)
                   ? !std::isnan(widened[i])
                   : std::bit_cast<std::uint32_t>(exact) != std::bit_cast<std::uint32_t>(widened[i]);
    }
  };
  precision == Precision::bf16 ? count_wrong(Bfloat16{}) : count_wrong(Float16{});
  EXPECT_EQ(wrong, 0);
}

TEST_P(Kernel, ConversionOfManyRows) {
  const Doubles values = random_matrix(generator, 300, 77);
  const OnDevice to(300, 77, precision);
  kernels().convert(OnDevice(values), to);
  EXPECT_EQ(relative_error(to, values), 0);
}

TEST_P(Kernel, DropoutMasksAreIndependentAndAtTheirRate) {
  const Index n = 500;
  const OnDevice x(Doubles{n, n, std::vector<double>(n * n, 1)}, precision);
  kernels().dropout(dropout, x, {}, x);
  const Doubles factors = x.read();
  EXPECT_EQ(factors.values, tabulate(n, n, [&](Index r, Index c) {
                              return rounded(dropout.factor(r, c), precision);
                            }).values);
  if (precision != Precision::fp32) return;
  // The factors have mean 1 and variance 1/3, so these means have a deviation of about 0.001.
  EXPECT_NEAR(std::accumulate(factors.values.begin(), factors.values.end(), 0.0) / (n * n), 1, 0.005);
  for (const Index apart : {Index{1}, Index{2}, Index{16}, n, n + 1}) {
    double covariance = 0;
    for (Index i = apart; i < n * n; ++i)
      covariance += (factors.values[i] - 1) * (factors.values[i - apart] - 1);
    EXPECT_NEAR(covariance / (n * n), 0, 0.003) << apart;
  }
}

TEST_P(Kernel, AGraphReplaysItsLaunchesUnlessTheHostHasAPart) {
  if (kernels().target() == ops::Target::cpu) GTEST_SKIP() << "the tuned kernels are not captured";
  for (const bool host_reads : {false, true}) {
    const OnDevice ones(tabulate(2, 9, [](Index /*row*/, Index /*col*/) { return 1; }), precision),
        sum(2, 9, precision);
    kernels().convert(ones, sum);
    ops::Graph graph;
    int calls = 0;
    for (int run = 0; run < 4; ++run) {
      graph.run([&] {
        ++calls;
        kernels().dropout({}, ones, sum, sum);
        if (host_reads) sum.read();
      });
    }
    EXPECT_EQ(calls, host_reads ? 4 : 2);
    EXPECT_EQ(sum.read().values, std::vector<double>(18, 5));
  }
}

TEST_P(Kernel, OrderedSumAddsRowsInTurnAndTensorsInPairs) {
  const Index n = 5 * ops::kBlock + 77;
  const Doubles terms = random(10, n), start = random(1, n);
  const OnDevice device_terms(terms, precision);
  for (const auto& [count, first_rows] : {std::pair<Index, Index>{1, 3}, {2, 1}, {3, 2}, {8, 3}}) {
    const bool accumulate = count == 3;
    const Index block = count == 2 ? 64 : ops::kBlock;
    const OnDevice sum(start), squares(1, ceil_div(n, block));
    ops::OrderedSum operands{{}, accumulate, sum.row(), squares.row(), block};
    for (Index term = 0; term < count; ++term)
      operands.terms[term] =
          ConstTensor(device_terms).slice_rows({term == 0 ? 0 : first_rows + term - 1, first_rows + term});
    kernels().ordered_sum(operands);
    Doubles expected{1, n}, expected_squares{1, ceil_div(n, block)};
    for (Index i = 0; i < n; ++i) {
      std::array<float, 8> x{accumulate ? static_cast<float>(start(0, i)) : 0};
      for (Index row = 0; row < first_rows + count - 1; ++row)
        x[std::max<Index>(row - first_rows + 1, 0)] += static_cast<float>(terms(row, i));
      expected(0, i) = ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
      expected_squares(0, i / block) += expected(0, i) * expected(0, i);
    }
    EXPECT_EQ(relative_error(sum, expected), 0) << count;
    EXPECT_LT(relative_error(squares, expected_squares), kRounding) << count;
  }
}

TEST_P(Kernel, NormalDrawsDependOnlyOnTheirNumber) {
  if (precision != Precision::fp32) GTEST_SKIP();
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
