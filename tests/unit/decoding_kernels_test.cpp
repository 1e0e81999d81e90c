#include <algorithm>
#include <numeric>
#include <span>

#include "kernel_fixture.hpp"
#include "ops/gpu.hpp"

namespace lockstep::testing {
namespace {

constexpr std::array kPrecisions = {Precision::fp32, Precision::bf16, Precision::fp16};

class DecodingKernels : public EachBackEnd {};
// The dot products of bf16 have ways of their own to stream weights.
INSTANTIATE_TEST_SUITE_P(, DecodingKernels,
                         ::testing::ValuesIn(instruction_sets(ops::InstructionSet::avx512_bf16)),
                         [](const auto& test) {
                           std::string name(name_of(test.param));
                           std::ranges::replace(name, '-', '_');
                           return name;
                         });

TEST_P(DecodingKernels, FewRowsOfAProductHaveTheBitsOfMany) {
  constexpr Index kRows = 65;
  constexpr Index kCols = 37;
  std::mt19937 random(1);
  for (const Precision precision : kPrecisions) {
    for (const Index depth : {32, 1056}) {
      const auto matrix = [&](Index rows, Index cols) {
        return random_matrix(random, rows, cols, 1, precision);
      };
      const Doubles a = matrix(kRows, depth);
      const Doubles b = matrix(kCols, depth);
      const OnDevice tokens(a, precision);
      const OnDevice weights(b, precision, /*gap=*/2);
      const OnDevice bias(matrix(1, kCols), precision);
      const OnDevice residual(matrix(kRows, kCols), precision);
      const auto product = [&](Index rows, bool plain) {
        OnDevice out(rows, kCols, plain ? Precision::fp32 : precision);
        ops::Product call{ops::plain(ConstTensor(tokens).slice_rows({0, rows})), ops::transposed(weights),
                          out};
        if (!plain) call.bias = bias;
        if (!plain) call.epilogue.residual = ConstTensor(residual).slice_rows({0, rows});
        kernels().matmul(call);
        return out.read().values;
      };
      for (const bool plain : {true, false}) {
        const std::vector<double> many = product(kRows, plain);
        if (plain) {
          EXPECT_LT(relative_error(many, multiply(a, transpose(b)).values), 1e-5);
        }
        for (const Index rows : {1, 2, 7}) {
          EXPECT_TRUE(std::ranges::equal(product(rows, plain), std::span(many).first(rows * kCols)))
              << rows << " rows, depth " << depth << ", " << name_of(precision);
        }
      }
    }
  }
}

// Two sequences with the same keys and values, whose caches begin as NaN.
class CacheCase {
 public:
  CacheCase(Index length, Index kv_heads, Index group, Index size, Precision precision, std::mt19937& random,
            ops::Scoring scoring = {}, Index capacity = 0)
      : group_(group),
        scoring_(scoring),
        shape_{2, kv_heads, round_up(capacity > 0 ? capacity : length, ops::kCacheBlock), size},
        q_(random_matrix(random, length, kv_heads * group * size, 2, precision)),
        k_(random_matrix(random, length, kv_heads * size, 1, precision)),
        v_(random_matrix(random, length, kv_heads * size, 1, precision)),
        cache_(2, shape_.elements(), precision) {}

  OnDevice attend(const ops::Kernels& kernels, const std::vector<std::int32_t>& slots,
                  const std::vector<std::int32_t>& positions) const {
    const Index tokens = std::ssize(slots);
    const auto rows_of = [&](const Doubles& all) {
      Doubles some{tokens, all.cols};
      for (Index t = 0; t < tokens; ++t)
        std::copy_n(&all.values[positions[t] * all.cols], all.cols, &some(t, 0));
      return OnDevice(some, cache_.precision());
    };
    const ops::Allocation allocation("test", 8 * tokens);
    const auto indices = vector_of<std::int32_t>(allocation.memory());
    ops::copy_to_device(slots.data(), indices.slice({0, tokens}));
    ops::copy_to_device(positions.data(), indices.slice({tokens, 2 * tokens}));
    OnDevice out(tokens, q_.cols, cache_.precision());
    kernels.cached_attention({{rows_of(q_), rows_of(k_), rows_of(v_)},
                              indices.slice({0, tokens}),
                              indices.slice({tokens, 2 * tokens}),
                              shape_,
                              cache_,
                              out,
                              scoring_});
    return out;
  }

  Doubles definition(const std::vector<std::int32_t>& positions) const {
    const Index size = shape_.head_size;
    Doubles out{std::ssize(positions), q_.cols};
    for (Index i = 0; i < out.rows * out.cols; i += size) {
      const Index position = positions[i / out.cols];
      const Index col = i % out.cols;
      const Index kv_col = col / size / group_ * size;
      double total = 0;
      for (Index key = scoring_.window > 0 ? std::max<Index>(position + 1 - scoring_.window, 0) : 0;
           key <= position; ++key) {
        double dot = 0;
        for (Index c = 0; c < size; ++c) dot += q_(position, col + c) * k_(key, kv_col + c);
        const double score = dot / std::sqrt(size);
        const double weight =
            std::exp(scoring_.cap > 0 ? scoring_.cap * std::tanh(score / scoring_.cap) : score);
        for (Index c = 0; c < size; ++c) out.values[i + c] += weight * v_(key, kv_col + c);
        total += weight;
      }
      for (Index c = 0; c < size; ++c) out.values[i + c] /= total;
    }
    return out;
  }

 private:
  Index group_;
  ops::Scoring scoring_;
  ops::CacheShape shape_;
  Doubles q_, k_, v_;
  OnDevice cache_;
};

TEST_P(DecodingKernels, CachedAttentionMatchesItsDefinitionInAnyCompany) {
  struct Sizes {
    std::int32_t length;
    Index kv_heads, group, size;
  };
  std::mt19937 random(2);
  for (const Precision precision : kPrecisions) {
    for (const auto [length, kv_heads, group, size] :
         {Sizes{530, 1, 2, 6}, {70, 2, 3, 32}, {5, 1, 50, 130}}) {
      const CacheCase subject(length, kv_heads, group, size, precision, random);
      std::vector<std::int32_t> all(length);
      std::iota(all.begin(), all.end(), 0);
      const Doubles prompt = subject.attend(kernels(), std::vector(length, 1), all).read();
      subject.attend(kernels(), {0, 0}, {1, 0});

      const std::vector<std::int32_t> positions = {length - 1, 2, 0, length / 2};
      const OnDevice mixed = subject.attend(kernels(), {1, 0, 1, 1}, positions);
      EXPECT_LT(relative_error(mixed, subject.definition(positions)), 1e-5) << length << name_of(precision);
      const Doubles again = mixed.read();
      for (Index i = 0; i < again.rows * again.cols; ++i) {
        ASSERT_EQ(again.values[i], prompt(positions[i / again.cols], i % again.cols)) << length << " " << i;
      }
    }
  }
}

TEST_P(DecodingKernels, AWindowNeedsOnlyARingAndHasTheBitsOfAWholeCache) {
  constexpr std::int32_t kLength = 600, kPass = 25;
  std::mt19937 random(4), same(4);
  const ops::Scoring scoring{.cap = 4, .window = 39};
  const CacheCase whole(kLength, 1, 2, 6, Precision::fp32, random, scoring);
  const CacheCase ring(kLength, 1, 2, 6, Precision::fp32, same, scoring, scoring.window + kPass);
  std::vector<std::int32_t> all(kLength);
  std::iota(all.begin(), all.end(), 0);
  const OnDevice at_once = whole.attend(kernels(), std::vector(kLength, 1), all);
  EXPECT_LT(relative_error(at_once, whole.definition(all)), 1e-5);
  std::vector<double> in_passes;
  for (auto first = all.begin(); first != all.end(); first += kPass) {
    const Doubles some = ring.attend(kernels(), std::vector(kPass, 1), {first, first + kPass}).read();
    in_passes.insert(in_passes.end(), some.values.begin(), some.values.end());
  }
  EXPECT_EQ(in_passes, at_once.read().values);
}

// The portable kernel takes 1024 positions at a time.
TEST(CachedAttention, OfALongTextInTeamsOfThreads) {
  constexpr std::int32_t kLength = 1100;
  std::mt19937 random(3);
  const CacheCase subject(kLength, 1, 1, 3, Precision::fp32, random);
  std::vector<std::int32_t> all(kLength);
  std::iota(all.begin(), all.end(), 0);
  const auto kernels = ops::make_kernels(ops::InstructionSet::portable);
  subject.attend(*kernels, std::vector(kLength, 0), all);
  const std::vector<std::int32_t> positions = {5, 1023, 1024, kLength - 1};
  const auto in_teams = ops::make_gpu_kernels(Precision::fp32, /*reproducible=*/true, {});
  const OnDevice out = subject.attend(*in_teams, {0, 0, 0, 0}, positions);
  EXPECT_LT(relative_error(out, subject.definition(positions)), 1e-5);
}

}  // namespace
}  // namespace lockstep::testing
