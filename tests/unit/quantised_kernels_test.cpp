#include <fmt/core.h>

#include <array>
#include <cstring>

#include "core/quantise.hpp"
#include "kernel_suite.hpp"

namespace lockstep::testing {
namespace {

// A matrix in the kernels' memory, and the numbers that its GGUF blocks stand for.
class Quantised {
 public:
  Quantised(const Doubles& source, Precision type)
      : values{source.rows, source.cols},
        allocation_("test", matrix_bytes(type, source.rows, source.cols)),
        tensor_(dense_tensor(allocation_.memory().data, type, source.rows, source.cols)) {
    const std::vector<float> floats(source.values.begin(), source.values.end());
    std::vector<std::byte> bytes(allocation_.memory().size);
    const auto read = [&](Range rows, float* to) {
      std::copy_n(&floats[rows.begin * source.cols], rows.size() * source.cols, to);
    };
    // In pieces that end anywhere, as shards do.
    for (Index part = 0; part < 3; ++part) {
      const Range range = share_of(std::ssize(bytes), 3, part);
      quantise_matrix(type, source.rows, source.cols, read, range, &bytes[range.begin]);
    }
    ops::copy_bytes_to_device(bytes.data(), tensor_.data, std::ssize(bytes));

    quantise(type, floats, bytes.data());
    for (Index at = 0; at < std::ssize(floats); ++at) {
      const std::byte* const block = &bytes[bytes_of(type, at)];
      Float16 scale{};
      std::memcpy(&scale, block, sizeof(scale));
      const Index i = at % kQuantisedBlock;
      const int code = type == Precision::q8_0
                           ? static_cast<std::int8_t>(block[2 + i])
                           : (std::to_integer<int>(block[2 + i % 16]) >> (i / 16 * 4) & 15) - 8;
      values.values[at] = double{scale} * code;
    }
  }

  ConstTensor rows(Range range) const { return tensor_.slice_rows(range); }
  ConstTensor all() const { return tensor_; }

  Doubles values;

 private:
  ops::Allocation allocation_;
  Tensor tensor_;
};

Doubles rounded_to_bytes(Doubles matrix) {
  for (auto block = matrix.values.begin(); block != matrix.values.end(); block += kQuantisedBlock) {
    const std::span values(block, kQuantisedBlock);
    const auto largest =
        static_cast<float>(std::abs(std::ranges::max(values, {}, [](double x) { return x * x; })));
    for (double& value : values) value = std::nearbyint(value * (127 / largest)) * largest / 127;
  }
  return matrix;
}

constexpr std::array kQuantisedTypes = {Precision::q8_0, Precision::q4_0};

TEST(Quantisation, ErrsByHalfAStepAtMost) {
  std::mt19937 generator(3);
  const Doubles source = random_matrix(generator, 40, 96);
  // Q4_0 has no code for the far end of its range.
  EXPECT_LT(relative_error(Quantised(source, Precision::q8_0).values.values, source.values),
            0.51 / 127 + 5e-4);
  EXPECT_LT(relative_error(Quantised(source, Precision::q4_0).values.values, source.values), 1.0 / 8);
}

TEST_P(Kernel, QuantisedProductsOfAnyShape) {
  // Past a strip of tokens, a band of panels and a task.
  std::vector<std::array<Index, 3>> shapes = {{1, 32, 1}, {110, 64, 150}, {1, 1056, 1100}, {2, 2112, 40}};
  for (Index tokens = 2; tokens < 14; ++tokens) shapes.push_back({tokens, 96, 7 * tokens});
  for (const auto [m, k, n] : shapes) {
    for (const Precision type : kQuantisedTypes) {
      SCOPED_TRACE(fmt::format("{} x {} x {} in {}", m, k, n, name_of(type)));
      const Doubles a = random(m, k), start = random(m, n), bias = random(1, n), residual = random(m, n);
      const Quantised b(random(n, k), type);
      const Doubles product = multiply(rounded_to_bytes(a), transpose(b.values));
      const bool accumulate = m % 2 == 0;
      const OnDevice out(start, m % 3 == 0 ? Precision::fp32 : precision);
      kernels().matmul({ops::plain(OnDevice(a, precision)),
                        ops::transposed(b.all()),
                        out,
                        accumulate,
                        OnDevice(bias, precision),
                        {.residual = OnDevice(residual, precision)}});
      const auto expected = [&](Index i, Index j) {
        return product(i, j) + (accumulate ? start(i, j) : 0) + bias(0, j) + residual(i, j);
      };
      EXPECT_LT(relative_error(out, tabulate(m, n, expected)), kRounding);
    }
  }
}

TEST_P(Kernel, QuantisedProductsHaveTheSameBitsInPartsAndOnEveryBackEnd) {
  const Index m = 23, k = 160, n = 150;
  for (const Precision type : kQuantisedTypes) {
    // The first token and the first row have the largest sums that there are.
    Doubles x = random(m, k), weights = random(n, k);
    for (Index i = 0; i < k; ++i) x(0, i) = weights(0, i) = -1;
    const OnDevice a(x, precision), whole(m, n), parts(m, n);
    const Quantised b(weights, type);
    // A CPU's kernels cannot reach a GPU's memory.
    const auto portable = ops::make_kernels(ops::InstructionSet::portable);
    (is_cuda() ? kernels() : *portable).matmul({ops::plain(a), ops::transposed(b.all()), whole});
    for (const Range rows : {Range{0, 1}, {1, 16}, {16, m}}) {
      for (const Range cols : {Range{0, 19}, {19, 21}, {21, 70}, {70, n}}) {
        kernels().matmul({ops::plain(ConstTensor(a).slice_rows(rows)), ops::transposed(b.rows(cols)),
                          Tensor(parts).slice_rows(rows).slice_cols(cols)});
      }
    }
    EXPECT_EQ(relative_error(parts, whole.read()), 0) << name_of(type);
  }
}

// Else an overflow would pass for a result.
TEST_P(Kernel, QuantisedProductsKeepWhatIsNotFinite) {
  for (const Precision type : kQuantisedTypes) {
    Doubles x = random(4, 64), weights = random(3, 64);
    x(0, 5) = NAN;
    x(1, 40) = -INFINITY;
    for (Index i = 0; i < 64; ++i) x(2, i) = 0;
    weights(1, 33) = INFINITY;
    const OnDevice out(4, 3);
    kernels().matmul(
        {ops::plain(OnDevice(x, precision)), ops::transposed(Quantised(weights, type).all()), out});
    const Doubles result = out.read();
    for (Index at = 0; at < 12; ++at) EXPECT_EQ(std::isnan(result.values[at]), at < 6 || at % 3 == 1) << at;
    EXPECT_EQ(result(2, 0), 0);
  }
}

TEST_P(Kernel, QuantisedWeightsAreWidenedForTheBackwardPassAndForLookups) {
  for (const auto [m, k, n] : {std::array<Index, 3>{5, 37, 32}, {9, 1100, 288}}) {
    for (const Precision type : kQuantisedTypes) {
      const Doubles a = random(m, k);
      const Quantised b(random(k, n), type);
      const OnDevice out(m, n, precision);
      kernels().matmul({ops::plain(OnDevice(a, precision)), ops::plain(b.all()), out});
      // A processor that multiplies in bf16 rounds the weights to that.
      EXPECT_LT(relative_error(out, multiply(a, b.values)),
                kRounding + (precision == Precision::bf16 ? unit_roundoff(precision) : 0));

      const OnDevice rows(3, n, precision);
      const std::vector<std::int32_t> ids = {36, 0, 31};
      kernels().embed_forward({Ids(ids), b.all()}, {}, rows);
      EXPECT_EQ(relative_error(rows, tabulate(3, n, [&](Index i, Index j) { return b.values(ids[i], j); })),
                0);
    }
  }
}

}  // namespace
}  // namespace lockstep::testing
