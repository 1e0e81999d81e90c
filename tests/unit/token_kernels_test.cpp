// The ops that work on one token at a time.
#include <array>
#include <utility>

#include "kernel_suite.hpp"

namespace lockstep::testing {
namespace {

TEST_P(Kernel, LayerAndRmsNorm) {
  for (const auto& [hidden, centred] : {std::pair<Index, bool>{5, true},
                                        {32, true},
                                        {147, true},
                                        {1030, true},
                                        {5, false},
                                        {32, false},
                                        {147, false}}) {
    const Index rows = 37;
    const Doubles x = random(rows, hidden), gain = random(1, hidden), bias = random(1, hidden);
    const Doubles d_y = random(rows, hidden), d_residual = random(rows, hidden);
    Doubles y{rows, hidden}, d_x = d_residual, d_gain{1, hidden}, d_bias{1, hidden};
    for (Index t = 0; t < rows; ++t) {
      double mean = 0, variance = 1e-3;
      for (Index h = 0; h < hidden; ++h) mean += centred * x(t, h) / hidden;
      for (Index h = 0; h < hidden; ++h) variance += (x(t, h) - mean) * (x(t, h) - mean) / hidden;
      const auto normal = [&](Index h) { return (x(t, h) - mean) / std::sqrt(variance); };
      for (Index h = 0; h < hidden; ++h) {
        y(t, h) = normal(h) * gain(0, h) + centred * bias(0, h);
        d_gain(0, h) += d_y(t, h) * normal(h);
        d_bias(0, h) += d_y(t, h);
        for (Index j = 0; j < hidden; ++j) {
          d_x(t, j) += d_y(t, h) * gain(0, h) * ((h == j) - (centred + normal(h) * normal(j)) / hidden) /
                       std::sqrt(variance);
        }
      }
    }
    const OnDevice device_x(x, precision), device_gain(gain, precision), device_bias(bias, precision),
        out(rows, hidden, precision);
    const ops::LayerNorm norm{device_gain, centred ? device_bias : ConstTensor{}, 1e-3, centred};
    kernels().layer_norm_forward(norm, device_x, out);
    EXPECT_LT(relative_error(out, y), kRounding);

    const OnDevice in_place(d_residual, precision), gain_out(1, hidden, precision),
        bias_out(1, hidden, precision), scratch(1, ops::layer_norm_scratch(rows, hidden));
    kernels().layer_norm_backward(norm, device_x, OnDevice(d_y, precision), in_place,
                                  {in_place, gain_out, centred ? bias_out : Tensor{}}, scratch.row());
    EXPECT_LT(relative_error(in_place, d_x), kRounding);
    EXPECT_LT(relative_error(gain_out, d_gain), kRounding);
    if (centred) {
      EXPECT_LT(relative_error(bias_out, d_bias), kRounding);
    }
  }
}

TEST_P(Kernel, RotationEvenAtFarPositions) {
  const std::vector<std::int32_t> positions = {0, 1, 7, 1000, 131'071, 0, 4'000'003, (1 << 24) - 1};
  const Index rows = std::ssize(positions), heads = 3;
  for (const auto [size, pairs] : {std::array<Index, 2>{2, 1}, {64, 32}, {45, 19}}) {
    ops::Rotation rotation{size, pairs};
    for (Index i = 0; i < pairs; ++i) rotation.frequencies[i] = std::pow(1e4, -1.0 * i / pairs);
    const Doubles x = random(rows, heads * size);
    Doubles turned = x;
    for (Index t = 0; t < rows; ++t) {
      for (Index c = 0; c < x.cols; ++c) {
        if (c % size >= pairs) continue;
        const double angle = static_cast<float>(positions[t]) * rotation.frequencies[c % size];
        turned(t, c) = x(t, c) * std::cos(angle) - x(t, c + pairs) * std::sin(angle);
        turned(t, c + pairs) = x(t, c + pairs) * std::cos(angle) + x(t, c) * std::sin(angle);
      }
    }
    const OnDevice in_place(x, precision);
    kernels().rotate(rotation, {Ids(positions)}, /*backwards=*/false, in_place);
    EXPECT_LT(relative_error(in_place, turned), 1e-6) << size;
    kernels().rotate(rotation, {Ids(positions)}, /*backwards=*/true, in_place);
    EXPECT_LT(relative_error(in_place, x), std::max(1e-6, 2 * unit_roundoff(precision))) << size;
  }
}

TEST_P(Kernel, Embedding) {
  const std::vector<std::int32_t> ids = {3, 259, 3, 0, 299, 3}, places = {0, 1, 0, 0, 1, 2};
  const Doubles tokens = random(300, 19), positions = random(5, 19), d_x = random(6, 19);
  const OnDevice x(6, 19, precision), table(tokens, precision), d_table(tokens);
  kernels().embed_forward({Ids(ids), table}, {Ids(places), OnDevice(positions, precision)}, x);
  EXPECT_LT(
      relative_error(
          x, tabulate(6, 19, [&](Index t, Index h) { return tokens(ids[t], h) + positions(places[t], h); })),
      kRounding);
  kernels().embed_forward({Ids(ids), table}, {}, x);
  EXPECT_EQ(relative_error(x, tabulate(6, 19, [&](Index t, Index h) { return tokens(ids[t], h); })), 0);

  for (const bool accumulate : {true, false}) {
    kernels().embed_backward({Ids(ids)}, OnDevice(d_x, precision), d_table, accumulate);
    Doubles expected = accumulate ? tokens : Doubles{300, 19};
    for (Index i = 0; i < 6 * 19; ++i) expected(ids[i / 19], i % 19) += d_x.values[i];
    EXPECT_LT(relative_error(d_table, expected), kRounding);
  }
}

// More tokens than a team searches at once, and more columns than it adds.
TEST_P(Kernel, EmbeddingAddsAnIdsTermsInTheirOrder) {
  for (const auto& [tokens, hidden] : {std::pair<Index, Index>{4200, 3}, {40, 1030}}) {
    std::vector<std::int32_t> ids(tokens);
    for (std::int32_t& id : ids) id = static_cast<std::int32_t>(generator() % 2 * 64 + generator() % 3);
    const Doubles d_x = random(tokens, hidden);
    const OnDevice d_table(70, hidden);
    kernels().embed_backward({Ids(ids)}, OnDevice(d_x, precision), d_table, /*accumulate=*/false);
    Doubles expected{70, hidden};
    for (Index i = 0; i < tokens * hidden; ++i) {
      double& sum = expected(ids[i / hidden], i % hidden);
      sum = static_cast<float>(sum) + static_cast<float>(d_x.values[i]);
    }
    EXPECT_EQ(d_table.read().values, expected.values);
  }
}

TEST_P(Kernel, EmbeddingInAPartOfTheTable) {
  const std::vector<std::int32_t> ids = {9, 10, 14, 15, 10, 200};
  const Doubles rows = random(5, 19), d_x = random(6, 19);
  const auto is_held = [&](Index t) { return ids[t] >= 10 && ids[t] < 15; };
  const OnDevice x(6, 19, precision), d_table(5, 19);
  kernels().embed_forward({Ids(ids), OnDevice(rows, precision), 10}, {}, x);
  EXPECT_EQ(relative_error(
                x, tabulate(6, 19, [&](Index t, Index h) { return is_held(t) ? rows(ids[t] - 10, h) : 0; })),
            0);

  kernels().embed_backward({Ids(ids), {}, 10}, OnDevice(d_x, precision), d_table, /*accumulate=*/false);
  Doubles expected{5, 19};
  for (Index i = 0; i < 6 * 19; ++i) {
    if (is_held(i / 19)) expected(ids[i / 19] - 10, i % 19) += d_x.values[i];
  }
  EXPECT_LT(relative_error(d_table, expected), kRounding);
}

// Each part has its summaries in a row of its own, as if they had been exchanged.
void cross_entropy_in_parts(const ops::Kernels& kernels, Tensor logits, const std::vector<Range>& parts,
                            ops::TokenIds targets, float scale, Vector<float> losses, float z_loss = 0) {
  const ops::Allocation memory("test", std::ssize(parts) * logits.rows * Index{sizeof(ops::LogitSummary)});
  const Matrix<ops::LogitSummary> summaries{vector_of<ops::LogitSummary>(memory.memory()).data,
                                            std::ssize(parts), logits.rows, logits.rows};
  const auto part = [&](Index number) {
    return ops::LogitPart{
        logits.slice_cols(parts[number]), parts[number].begin, targets, /*cap=*/0, z_loss, number};
  };
  for (Index number = 0; number < summaries.rows; ++number)
    kernels.summarise_logits(part(number), {summaries.row(number), logits.rows});
  for (Index number = 0; number < summaries.rows; ++number)
    kernels.finish_cross_entropy(part(number), summaries, scale, losses);
}

TEST_P(Kernel, ZLossChangesOnlyTheGradient) {
  const std::vector<std::int32_t> targets = {3, 70};
  const Doubles logits = random(2, 77, 3);
  Doubles losses{1, 2}, gradient = logits;
  for (Index t = 0; t < 2; ++t) {
    double sum = 0;
    for (Index v = 0; v < logits.cols; ++v) sum += std::exp(logits(t, v));
    losses(0, t) = std::log(sum) - logits(t, targets[t]);
    for (Index v = 0; v < logits.cols; ++v)
      gradient(t, v) =
          0.25 * (std::exp(logits(t, v)) / sum * (1 + 2 * 0.125 * std::log(sum)) - (v == targets[t]));
  }
  const OnDevice split(logits, precision), out(1, 2);
  cross_entropy_in_parts(kernels(), split, {{0, 40}, {40, 77}}, Ids(targets), 0.25, out.row(), 0.125);
  EXPECT_LT(relative_error(out, losses), 1e-6);
  EXPECT_LT(relative_error(split, gradient), kRounding);
}

TEST_P(Kernel, CrossEntropyEvenOfHugeLogits) {
  const std::vector<std::int32_t> targets = {0, 1002, 17, 500};
  Doubles logits = random(4, 1003, 3);
  for (Index v = 0; v < logits.cols; ++v) logits(2, v) = rounded(logits(2, v) - 300, precision);
  logits(3, 1001) = 120;
  Doubles losses{1, 4}, gradient = logits;
  for (Index t = 0; t < 4; ++t) {
    double sum = 0;
    for (Index v = 0; v < logits.cols; ++v) sum += std::exp(logits(t, v));
    losses(0, t) = std::log(sum) - logits(t, targets[t]);
    for (Index v = 0; v < logits.cols; ++v)
      gradient(t, v) = 0.25 * (std::exp(logits(t, v)) / sum - (v == targets[t]));
  }
  const OnDevice in_place(logits, precision), out(1, 4);
  kernels().cross_entropy(in_place, {}, Ids(targets), 0.25, out.row());
  EXPECT_LT(relative_error(out, losses), 2e-7);
  EXPECT_LT(relative_error(in_place, gradient), kRounding);

  const OnDevice split(logits, precision), split_out(1, 4);
  cross_entropy_in_parts(kernels(), split, {{0, 17}, {17, 18}, {18, 500}, {500, 1003}}, Ids(targets), 0.25,
                         split_out.row());
  EXPECT_LT(relative_error(split_out, losses), 2e-7);
  EXPECT_LT(relative_error(split, gradient), kRounding);
}

TEST_P(Kernel, CrossEntropyDoesNotHideANaN) {
  for (const Index column : {0, 20, 39}) {
    Doubles logits = random(1, 40);
    logits(0, column) = std::nan("");
    const OnDevice loss(Doubles{1, 1});
    kernels().cross_entropy(OnDevice(logits, precision), {}, Ids({5}), 1, loss.row());
    EXPECT_TRUE(std::isnan(loss.read()(0, 0))) << column;
    const OnDevice of_parts(Doubles{1, 1});
    cross_entropy_in_parts(kernels(), OnDevice(logits, precision), {{0, 20}, {20, 40}}, Ids({5}), 1,
                           of_parts.row());
    EXPECT_TRUE(std::isnan(of_parts.read()(0, 0))) << column;
  }
}

TEST_P(Kernel, CrossEntropyLeavesOutNegativeTargets) {
  const Doubles logits = random(3, 37);
  const OnDevice all(logits, precision), some(logits, precision), all_losses(1, 3), some_losses(1, 3);
  kernels().cross_entropy(all, {}, Ids({4, 0, 36}), 1, all_losses.row());
  kernels().cross_entropy(some, {}, Ids({4, -1, 36}), 1, some_losses.row());
  Doubles gradient = all.read(), losses = all_losses.read();
  std::fill_n(&gradient(1, 0), 37, 0);
  losses(0, 1) = 0;
  EXPECT_EQ(relative_error(some, gradient), 0);
  EXPECT_EQ(relative_error(some_losses, losses), 0);

  const OnDevice split(logits, precision), split_losses(1, 3);
  cross_entropy_in_parts(kernels(), split, {{0, 30}, {30, 37}}, Ids({4, -1, 36}), 1, split_losses.row());
  EXPECT_LT(relative_error(split, gradient), kRounding + unit_roundoff(precision));
  EXPECT_LT(relative_error(split_losses, losses), 1e-6);
}

}  // namespace
}  // namespace lockstep::testing
