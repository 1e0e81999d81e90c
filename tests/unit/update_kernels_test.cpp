#include "kernel_suite.hpp"
#include "ops/update.hpp"

namespace lockstep::testing {
namespace {

constexpr ops::AdamW kAdamW{{0.9, 0.1}, {0.99, 0.01}, 3.69, 33.7, 1e-8};
constexpr ops::UpdateRates kRates{.gradient_scale = 0.5, .lr = 1e-2, .weight_decay = 0.1};
constexpr std::array<ops::UpdateRule, std::variant_size_v<ops::UpdateRule>> kRules = {
    kAdamW,
    ops::Adam{kAdamW},
    ops::Sgd{},
    ops::MomentumSgd{0.9, 1, 0.9},
    ops::Adagrad{1e-10},
    ops::Lion{{0.9, 0.1}, {0.99, 0.01}}};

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

}  // namespace
}  // namespace lockstep::testing
