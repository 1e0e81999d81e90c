#include "kernel_suite.hpp"
#include "ops/integer_sum.hpp"

namespace lockstep::testing {
namespace {

template <class T>
class DeviceVector {
 public:
  explicit DeviceVector(const std::vector<T>& values)
      : allocation_("test", std::ssize(values) * Index{sizeof(T)}) {
    ops::copy_to_device(values.data(), view());
  }
  Vector<T> view() const { return vector_of<T>(allocation_.memory()); }
  std::vector<T> read() const {
    std::vector<T> values(view().size);
    ops::copy_to_host(view(), values.data());
    return values;
  }

 private:
  ops::Allocation allocation_;
};

// Five terms of three blocks, the last of them short, each block with a grid of its own.
struct RoundingCase {
  static constexpr Index kTerms = 5;
  static constexpr Index kSize = 2 * ops::kBlock + 37;

  RoundingCase(Doubles values, Precision precision, float fine)
      : terms(std::move(values)), on_device(terms, precision), fine_scale(fine) {
    for (Index t = 0; t < kTerms; ++t) rows.push_back(ConstTensor(on_device).slice_rows({t, t + 1}).data);
  }

  // Adds `each` terms at a time, in the order of `rows`.
  void add(const ops::Kernels& kernels, Index each) {
    const Matrix<ops::Word> sums{words.view().data, fine_scale > 0 ? 2 : 1, kSize, kSize};
    for (Index done = 0; done < kTerms; done += each) {
      const bool is_last = done + each >= kTerms;
      kernels.add_rounded({.precision = on_device.precision(),
                           .terms = &rows[done],
                           .count = std::min(each, kTerms - done),
                           .elements = {0, kSize},
                           .grids = {expected.view(), kTerms, 8},
                           .fine_scale = fine_scale,
                           .earlier = done > 0 ? sums : Matrix<ops::Word>{},
                           .words = is_last ? Matrix<ops::Word>{} : sums,
                           .floats = is_last ? floats.row() : Vector<float>{},
                           .block_squares = is_last ? squares.row() : Vector<float>{},
                           .block_checksums = is_last ? checksums.view() : Vector<ops::Word>{},
                           .bounds = bounds.view(),
                           .adds_to_bounds = done > 0});
    }
  }

  // 5 * 8 times the expected bounds lie just above 2^7, 2^12 and 2^25.
  static double scale(Index element) { return std::array{0x1p23, 0x1p18, 0x1p5}[element / ops::kBlock]; }
  DeviceVector<float> expected{{4, 128, 1e6}};

  Doubles terms;
  OnDevice on_device;
  float fine_scale;
  std::vector<const std::byte*> rows;
  DeviceVector<ops::Word> words{std::vector<ops::Word>(2 * kSize)};
  DeviceVector<ops::Word> checksums{{1, 1, 1}};
  DeviceVector<double> bounds{{-1, -1, -1}};
  OnDevice floats{1, kSize}, squares{1, 3};
};

TEST_P(Kernel, RoundedSumsHaveTheBitsOfTheirDefinitionInAnyOrder) {
  for (const float fine_scale : {0.0F, 0x1p28F}) {
    RoundingCase sum(random(RoundingCase::kTerms, RoundingCase::kSize), precision, fine_scale);
    Doubles expected{1, RoundingCase::kSize}, squares{1, 3}, largest{RoundingCase::kTerms, 3};
    std::vector<ops::Word> checksums(3);
    for (Index i = 0; i < expected.cols; ++i) {
      double coarse = 0, fine = 0;
      for (Index t = 0; t < RoundingCase::kTerms; ++t) {
        const double steps = sum.terms(t, i) * RoundingCase::scale(i);
        coarse += std::rint(steps);
        fine += std::rint((steps - std::rint(steps)) * fine_scale);
        largest(t, i / ops::kBlock) = std::max(largest(t, i / ops::kBlock), std::ceil(std::abs(steps)));
      }
      const float rest = fine_scale > 0 ? static_cast<float>(fine) / fine_scale : 0;
      expected(0, i) = (static_cast<float>(coarse) + rest) / RoundingCase::scale(i);
      squares(0, i / ops::kBlock) += expected(0, i) * expected(0, i);
      checksums[i / ops::kBlock] += reinterpret_bits<ops::Word>(static_cast<float>(expected(0, i)));
    }
    std::vector<double> bounds(3);
    for (Index i = 0; i < 3 * RoundingCase::kTerms; ++i) bounds[i % 3] += largest.values[i];

    for (Index each = 1; each <= (is_cuda() ? 2 : RoundingCase::kTerms); ++each) {
      std::shuffle(sum.rows.begin(), sum.rows.end(), generator);
      sum.add(kernels(), each);
      EXPECT_EQ(sum.floats.read().values, expected.values) << each;
      EXPECT_EQ(sum.bounds.read(), bounds) << each;
      EXPECT_EQ(sum.checksums.read(), checksums) << each;
      EXPECT_LT(relative_error(sum.squares, squares), kRounding);
    }
  }
}

TEST_P(Kernel, ABoundShowsAnOverflowAndATermThatIsNotFinite) {
  for (const double lost : {NAN, -INFINITY}) {
    Doubles terms = random(RoundingCase::kTerms, RoundingCase::kSize);
    terms(1, 7) = terms(4, 7) = 128;
    terms(2, RoundingCase::kSize - 1) = lost;
    RoundingCase sum(terms, precision, 0);
    sum.add(kernels(), 2);
    const DeviceVector<Range> tensors({{0, 1}, {1, 2}, {1, 3}, {3, 3}});
    const DeviceVector<ops::Survey> surveys(std::vector<ops::Survey>(4));
    kernels().survey_bounds(
        {{sum.expected.view(), RoundingCase::kTerms, 8}, sum.bounds.view(), tensors.view()}, surveys.view());
    const std::vector<ops::Survey> found = surveys.read();
    EXPECT_EQ(found[0].misfits, 1);
    EXPECT_NEAR(found[0].largest, (2 * 128 + 3 * 3.8) / 5, 0.5);
    EXPECT_EQ(found[1].misfits, 0);
    EXPECT_EQ(found[2].blocks, 2);
    EXPECT_EQ(found[2].largest, INFINITY);
    EXPECT_EQ(found[3].blocks, 0);
  }
}

TEST_P(Kernel, ExactSumsWrapAround) {
  const auto bytes = [](auto numbers) {
    return Memory{reinterpret_cast<std::byte*>(numbers.data), numbers.size * Index{sizeof(numbers[0])}};
  };
  const DeviceVector<ops::Word> words(std::vector<ops::Word>(101, 0xff800001));
  kernels().add_exactly(ops::Summand::word, bytes(words.view()), bytes(words.view()));
  EXPECT_EQ(words.read(), std::vector<ops::Word>(101, 0xff000002));
  const DeviceVector<double> doubles({0x1p40 + 1, INFINITY});
  kernels().add_exactly(ops::Summand::whole_double, bytes(doubles.view()), bytes(doubles.view()));
  EXPECT_EQ(doubles.read(), (std::vector<double>{0x1p41 + 2, INFINITY}));
}

}  // namespace
}  // namespace lockstep::testing
