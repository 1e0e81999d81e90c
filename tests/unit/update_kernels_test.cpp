#include <numeric>

#include "kernel_suite.hpp"
#include "ops/update.hpp"

namespace lockstep::testing {
namespace {

constexpr ops::AdamW kAdamW{{0.9, 0.1}, {0.99, 0.01}, 3.69, 33.7, 1e-8};
constexpr ops::UpdateRates kRates{.gradient_scale = 0.5, .lr = 1e-2, .weight_decay = 0.1};
constexpr auto kRules = std::to_array<ops::UpdateRule>({kAdamW, ops::Adam{kAdamW}, ops::Sgd{}, ops::SignSgd{},
                                                        ops::MomentumSgd{0.9, 1, 0.9}, ops::Adagrad{1e-10},
                                                        ops::Lion{{0.9, 0.1}, {0.99, 0.01}}});
static_assert(kRules.size() == std::variant_size_v<ops::UpdateRule>);

// Random operands, and what the rule's scalar definition makes of them.
struct UpdateCase {
  static constexpr Index kSize = 20'003;

  UpdateCase(const ops::UpdateRule& chosen, std::mt19937& generator)
      : rule(chosen),
        gradient(random_matrix(generator, 1, kSize)),
        weights(random_matrix(generator, 1, kSize)),
        moments(random_matrix(generator, ops::kMostMoments, kSize)) {
    const bool has_squares_first = std::holds_alternative<ops::Adagrad>(rule);
    for (Index i = has_squares_first ? 0 : kSize; i < std::ssize(moments.values); ++i)
      moments.values[i] = std::abs(moments.values[i]);
    for (Index i = 0; i < kSize; ++i) {
      const auto weight = static_cast<float>(weights(0, i));
      float state[] = {static_cast<float>(moments(0, i)), static_cast<float>(moments(1, i))};
      const float direction = std::visit(
          [&](auto one) { return kRates.direction(one, static_cast<float>(gradient(0, i)), weight, state); },
          rule);
      directions(0, i) = direction;
      new_weights(0, i) = weight - kRates.lr * direction;
      for (int m = 0; m < ops::kMostMoments; ++m) new_moments(m, i) = state[m];
    }
  }

  ops::UpdateRule rule;
  Doubles gradient, weights, moments;
  Doubles directions{1, kSize}, new_weights{1, kSize}, new_moments{ops::kMostMoments, kSize};
};

struct UpdateOnDevice {
  explicit UpdateOnDevice(const UpdateCase& given)
      : gradient(given.gradient),
        weights(given.weights),
        moments(given.moments),
        update{given.rule, kRates, gradient.row(), weights.row(), Tensor(moments).as<float>()} {
    update.moments.rows = std::visit([](auto rule) { return decltype(rule)::kMoments; }, given.rule);
  }

  OnDevice gradient, weights, moments;
  ops::Update update;
};

TEST_P(Kernel, MomentsDecayToZeroAndNotToADenormal) {
  if (precision != Precision::fp32) GTEST_SKIP();
  const OnDevice gradient(Doubles{1, 3}), weights(Doubles{1, 3}),
      moments(Doubles{2, 3, {0x1p-125, 0x1p-126, -0x1p-149, 0x1p-125, 0x1p-126, 0x1p-149}});
  kernels().update({kAdamW, kRates, gradient.row(), weights.row(), Tensor(moments).as<float>()});
  EXPECT_EQ(moments.read().values, (std::vector<double>{0x1p-125F * 0.9F, 0, 0, 0x1p-125F * 0.99F, 0, 0}));
}

Doubles squares_by_halving(const Doubles& values) {
  return tabulate(1, ceil_div(values.cols, ops::kBlock), [&](Index /*row*/, Index block) {
    const Range part = piece_of(values.cols, ops::kBlock, block);
    std::vector<float> terms(ops::kBlock);
    for (Index i = part.begin; i < part.end; ++i)
      terms[i - part.begin] = static_cast<float>(values(0, i) * values(0, i));
    for (Index half = ops::kBlock / 2; half > 0; half /= 2) {
      for (Index i = 0; i < half; ++i) terms[i] += terms[half + i];
    }
    return terms[0];
  });
}

TEST_P(Kernel, AnUpdateHasTheBitsOfItsRulesScalarDefinition) {
  for (const ops::UpdateRule& rule : kRules) {
    SCOPED_TRACE(rule.index());
    const UpdateCase expected(rule, generator);
    UpdateOnDevice actual(expected);
    const OnDevice copy(1, UpdateCase::kSize, precision);
    if (precision != Precision::fp32) actual.update.rounded = copy;
    kernels().update(actual.update);
    EXPECT_EQ(relative_error(actual.weights, expected.new_weights), 0);
    EXPECT_EQ(relative_error(actual.moments, expected.new_moments), 0);
    if (precision != Precision::fp32) {
      EXPECT_EQ(relative_error(copy, expected.new_weights), 0);
    }
  }
}

TEST_P(Kernel, MeasuringAnUpdateAddsInOneOrderAndChangesNothing) {
  if (precision != Precision::fp32) GTEST_SKIP();
  for (const ops::UpdateRule& rule : kRules) {
    SCOPED_TRACE(rule.index());
    const UpdateCase expected(rule, generator);
    const UpdateOnDevice actual(expected);
    const Index blocks = ceil_div(UpdateCase::kSize, ops::kBlock);
    const OnDevice of_weights(1, blocks), of_directions(1, blocks);
    kernels().measure_update(actual.update, {of_weights.row(), of_directions.row()});
    EXPECT_EQ(relative_error(of_weights, squares_by_halving(expected.weights)), 0);
    EXPECT_EQ(relative_error(of_directions, squares_by_halving(expected.directions)), 0);
    EXPECT_EQ(relative_error(actual.weights, expected.weights), 0);
    EXPECT_EQ(relative_error(actual.moments, expected.moments), 0);
  }
}

TEST_P(Kernel, MomentumAdvancesAndBlends) {
  const Doubles sums = random_matrix(generator, 1, 20'003), before = random_matrix(generator, 1, sums.cols);
  const auto after = [&](Index /*row*/, Index i) { return 0.75 * before(0, i) + 0.25 * 0.5 * sums(0, i); };
  const auto blend = [&](Index /*row*/, Index i) { return 0.875 * after(0, i) + 0.125 * 0.5 * sums(0, i); };
  const OnDevice values(before), blended(1, sums.cols, precision);
  kernels().advance_momentum(
      {{0.75, 0.25}, {0.875, 0.125}, 0.5, OnDevice(sums).row(), values.row(), blended});
  EXPECT_LT(relative_error(values, tabulate(1, sums.cols, after)), kRounding);
  EXPECT_LT(relative_error(blended, tabulate(1, sums.cols, blend)), kRounding);
}

TEST_P(Kernel, NormalisesAMatrixUnlessItIsTooSmall) {
  for (const auto& [rows, cols] : {std::pair<Index, Index>{1100, 5}, {7, 1100}}) {
    const Doubles x = random(rows, cols);
    const double norm =
        std::sqrt(std::inner_product(x.values.begin(), x.values.end(), x.values.begin(), 0.0));
    for (const float least : {1e-7F, 1000.0F}) {
      const OnDevice y(x, precision), scratch(1, rows + 1);
      kernels().normalise(y, 300, least, y, scratch.row());
      const auto expected = [&](Index i, Index j) { return 300 * x(i, j) / std::max<double>(norm, least); };
      EXPECT_LT(relative_error(y, tabulate(rows, cols, expected)), kRounding);
    }
  }
}

TEST_P(Kernel, Transposes) {
  const Doubles from = random(70, 37);
  const OnDevice to(37, 70, precision);
  kernels().transpose(OnDevice(from, precision), to);
  EXPECT_EQ(to.read().values, transpose(from).values);
}

}  // namespace
}  // namespace lockstep::testing
