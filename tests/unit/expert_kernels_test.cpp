#include <fmt/core.h>

#include <deque>
#include <numeric>

#include "kernel_suite.hpp"
#include "ops/routing.hpp"

namespace lockstep::testing {
namespace {

constexpr Index kRoutedSequence = 75;
constexpr Index kRoutedTokens = 2 * kRoutedSequence;
constexpr Index kFirstPadding = 60;  // of the first sample

struct RouterKind {
  Index experts, choices;
  bool sigmoid, normalises, biased;
  Index grain;
};

bool is_routed(Index token) { return token < kFirstPadding || token >= kRoutedSequence; }

// A router's operands on the device, after it has chosen.
class Routed {
 public:
  Routed(const ops::Kernels& kernels, const RouterKind& kind, const Doubles& logits, ConstTensor bias)
      : counts(kind.experts), logits_(logits) {
    std::vector<std::int32_t> targets(kRoutedTokens, -1);
    targets[kFirstPadding - 1] = 0;
    targets.back() = 1;
    const Vector<std::int32_t> target_of_token = vector<std::int32_t>(kRoutedTokens);
    ops::copy_to_device(targets.data(), target_of_token);
    const Index chunks = ceil_div(kRoutedTokens, ops::Routing::kChunk);
    routing = {ConstTensor(logits_).as<float>(),
               bias,
               kind.sigmoid,
               kind.normalises,
               target_of_token,
               kRoutedSequence,
               kind.grain,
               {matrix<std::int32_t>(kRoutedTokens, kind.choices), matrix<float>(kRoutedTokens, kind.choices),
                vector<std::int32_t>(kRoutedTokens * kind.experts)},
               vector<float>(ops::Load{kind.experts}.size()),
               vector<std::int32_t>(2),
               matrix<std::int32_t>(kRoutedTokens, kind.choices),
               matrix<float>(kRoutedTokens, kind.experts + 1),
               matrix<std::int32_t>(chunks + 1, kind.experts),
               matrix<float>(chunks, kind.experts + 2)};
    kernels.route(routing, counts.data());
  }

  template <class T>
  static std::vector<T> read(T* device, Index count) {
    std::vector<T> host(count);
    ops::copy_to_host(Vector<T>{device, count}, host.data());
    return host;
  }

  std::vector<std::int32_t> counts;
  ops::Routing routing;

 private:
  template <class T>
  Vector<T> vector(Index size) {
    return vector_of<T>(memory_.emplace_back("test", size * sizeof(T)).memory());
  }
  template <class T>
  Matrix<T> matrix(Index rows, Index cols) {
    return {vector<T>(rows * cols).data, rows, cols, cols};
  }

  OnDevice logits_;
  std::vector<ops::Allocation> memory_;
};

// Of one token, by the definition.
struct Choice {
  Choice(const RouterKind& kind, const double* logits, const Doubles& bias) : experts(kind.experts) {
    for (Index e = 0; e < kind.experts; ++e) sum += std::exp(logits[e]);
    for (Index e = 0; e < kind.experts; ++e)
      scores.push_back(kind.sigmoid ? 1 / (1 + std::exp(-logits[e])) : std::exp(logits[e]) / sum);
    std::iota(experts.begin(), experts.end(), 0);
    std::ranges::stable_sort(experts, {},
                             [&](Index e) { return -scores[e] - (kind.biased ? bias(0, e) : 0); });
    experts.resize(kind.choices);
    double chosen = 0;
    for (const Index e : experts) chosen += scores[e];
    for (const Index e : experts) weights.push_back(scores[e] / (kind.normalises ? chosen : 1));
  }

  double sum = 0;
  std::vector<double> scores, weights;
  std::vector<Index> experts;
};

TEST_P(Kernel, RoutersSortTokensByExpertAndFindTheirGradient) {
  for (const RouterKind& kind : std::vector<RouterKind>{{5, 2, false, true, false, 1},
                                                        {11, 3, false, false, true, 64},
                                                        {9, 1, true, false, false, 0},
                                                        {4, 4, true, true, true, 1}}) {
    SCOPED_TRACE(fmt::format("{} of {}", kind.choices, kind.experts));
    // All take expert 1, and if they can none takes expert 2. In a tie the first wins.
    Doubles logits = random_matrix(generator, kRoutedTokens, kind.experts);
    for (Index t = 0; t < kRoutedTokens; ++t) std::tie(logits(t, 1), logits(t, 2)) = std::pair(5, -9);
    std::fill_n(&logits(7, 0), kind.experts, 0.5);
    const Doubles bias = random(1, kind.experts, 0.01F);
    const OnDevice device_bias(bias, precision);
    const Routed routed(kernels(), kind, logits, kind.biased ? device_bias : ConstTensor{});
    const ops::Dispatch& dispatch = routed.routing.dispatch;

    std::vector<std::int32_t> token_of;
    std::vector<std::int32_t> row_of(kRoutedTokens * kind.choices, -1);
    std::vector<double> weights(row_of.size());
    for (Index e = 0; e < kind.experts; ++e) {
      const Index first = std::ssize(token_of);
      for (std::int32_t t = 0; t < kRoutedTokens; ++t) {
        const Choice choice(kind, &logits(t, 0), bias);
        const Index j = std::ranges::find(choice.experts, e) - choice.experts.begin();
        if (j == kind.choices || !is_routed(t)) continue;
        row_of[t * kind.choices + j] = static_cast<std::int32_t>(token_of.size());
        weights[t * kind.choices + j] = choice.weights[j];
        token_of.push_back(t);
      }
      EXPECT_EQ(routed.counts[e], std::ssize(token_of) - first);
      token_of.resize(first + ops::rows_of_expert(routed.counts[e], kind.grain, kRoutedTokens), -1);
    }
    EXPECT_EQ(Routed::read(dispatch.token_of.data, std::ssize(token_of)), token_of);
    EXPECT_EQ(Routed::read(dispatch.row_of.data, std::ssize(row_of)), row_of);
    EXPECT_LT(relative_error(Routed::read(dispatch.weights.data, std::ssize(weights)), weights), kRounding);

    // The gradient of sum(d * log(weights)) + 30 * the balance loss + 2 * the z-loss, by differences.
    const Doubles d = random_matrix(generator, kRoutedTokens, kind.choices);
    constexpr double kTokens = kRoutedTokens - (kRoutedSequence - kFirstPadding);
    const auto loss_of = [&](Index t, Index moved, double step) {
      std::vector<double> row(&logits(t, 0), &logits(t, 0) + kind.experts);
      const std::vector<Index> experts = Choice(kind, row.data(), bias).experts;
      row[moved] += step;
      const Choice choice(kind, row.data(), bias);
      const double all = std::accumulate(choice.scores.begin(), choice.scores.end(), 0.0);
      double chosen = 0;
      for (const Index e : experts) chosen += choice.scores[e];
      double loss = 2 * std::pow(std::log(choice.sum), 2) / kTokens;
      for (Index j = 0; j < kind.choices; ++j)
        loss += d(t, j) * std::log(choice.scores[experts[j]] / (kind.normalises ? chosen : 1));
      for (Index e = 0; e < kind.experts; ++e)
        loss += 30.0 * kind.experts * routed.counts[e] / kTokens * choice.scores[e] / all / kTokens;
      return loss;
    };
    const OnDevice device_d(d);
    const OnDevice d_logits(kRoutedTokens, kind.experts, precision);
    const OnDevice d_bias(1, kind.experts, precision);
    const Vector<float> load = routed.routing.load;
    kernels().route_backward(routed.routing, {ConstTensor(device_d).as<float>(),
                                              {load.data, 1, load.size, load.size},
                                              0,
                                              30,
                                              2,
                                              d_logits,
                                              d_bias,
                                              0.25});
    const auto derivative = [&](Index t, Index e) {
      return is_routed(t) ? (loss_of(t, e, 1e-5) - loss_of(t, e, -1e-5)) / 2e-5 : 0;
    };
    EXPECT_LT(relative_error(d_logits, tabulate(kRoutedTokens, kind.experts, derivative)), kRounding);
    const auto excess = [&](Index /*row*/, Index e) {
      return 0.25 * (routed.counts[e] * kind.experts - kTokens * kind.choices);
    };
    EXPECT_LT(relative_error(d_bias, tabulate(1, kind.experts, excess)), kRounding);
  }
}

TEST_P(Kernel, ARouterThatIsNotFiniteStillChoosesDistinctExperts) {
  const Routed routed(
      kernels(), {3, 3, false, true, false, 0},
      tabulate(kRoutedTokens, 3, [](Index t, Index e) { return t % 4 >= e ? NAN : INFINITY; }), {});
  EXPECT_EQ(routed.counts, std::vector<std::int32_t>(3, kRoutedTokens - (kRoutedSequence - kFirstPadding)));
}

TEST_P(Kernel, CombinesEachTokensRows) {
  constexpr Index kCols = 37;
  constexpr Index kChoices = 3;
  const Routed routed(kernels(), {7, kChoices, false, true, false, 16}, random(kRoutedTokens, 7), {});
  const ops::Dispatch& dispatch = routed.routing.dispatch;
  Index count = 0;
  for (const std::int32_t tokens : routed.counts) count += ops::rows_of_expert(tokens, 16, kRoutedTokens);
  const auto row_of = Routed::read(dispatch.row_of.data, kRoutedTokens * kChoices);
  const auto weights = Routed::read(dispatch.weights.data, kRoutedTokens * kChoices);
  const Doubles rows = random(count, kCols);
  const Doubles d_y = random(kRoutedTokens, kCols);
  Doubles y{kRoutedTokens, kCols};
  Doubles sum = y;
  Doubles d_rows{count, kCols};
  Doubles d_log_weights{kRoutedTokens, kChoices};
  for (Index pair = 0; pair < std::ssize(row_of); ++pair) {
    const Index t = pair / kChoices;
    for (Index h = 0; h < kCols && row_of[pair] >= 0; ++h) {
      y(t, h) += weights[pair] * rows(row_of[pair], h);
      sum(t, h) += rows(row_of[pair], h);
      d_rows(row_of[pair], h) = weights[pair] * d_y(t, h);
      d_log_weights.values[pair] += d_rows(row_of[pair], h) * rows(row_of[pair], h);
    }
  }

  const OnDevice device_rows(rows, precision);
  const OnDevice result(kRoutedTokens, kCols, precision);
  kernels().combine_forward(dispatch, device_rows, result);
  EXPECT_LT(relative_error(result, y), kRounding);
  kernels().combine_forward({dispatch.row_of}, device_rows, result);
  EXPECT_LT(relative_error(result, sum), kRounding);
  const OnDevice d(Doubles{kRoutedTokens, kChoices});
  kernels().combine_backward(dispatch, OnDevice(d_y, precision), device_rows, Tensor(d).as<float>());
  EXPECT_LT(relative_error(device_rows, d_rows), kRounding);
  EXPECT_LT(relative_error(d, d_log_weights), kRounding);
}

// Few rows and many, in all three orientations, and one whose output is frozen.
TEST_P(Kernel, GroupedProductsHaveTheBitsOfSingleOnes) {
  std::deque<OnDevice> matrices;
  const auto add = [&](Index rows, Index cols) -> Tensor {
    return matrices.emplace_back(random(rows, cols), precision);
  };
  std::vector<ops::Product> products;
  for (const Index rows : {1, 5, 70}) {
    products.push_back({ops::plain(add(rows, 64)), ops::transposed(add(101, 64)), add(rows, 101)});
    products.push_back({ops::plain(add(rows, 33)), ops::plain(add(33, 70)), add(rows, 70)});
    products.push_back({.a = ops::transposed(add(rows, 19)),
                        .b = ops::plain(add(rows, 40)),
                        .out = add(19, 40),
                        .may_round = true});
  }
  products.push_back(
      {.a = ops::transposed(add(9, 19)), .b = ops::plain(add(9, 40)), .a_row_sums = add(1, 19)});
  const auto all_values = [&] {
    std::vector<std::vector<double>> values;
    values.reserve(matrices.size());
    for (const OnDevice& matrix : matrices) values.push_back(matrix.read().values);
    return values;
  };
  kernels().grouped_matmul(std::ssize(products), [&](Index number) { return products[number]; });
  const auto grouped = all_values();
  for (const ops::Product& product : products) kernels().matmul(product);
  EXPECT_TRUE(all_values() == grouped);
}

}  // namespace
}  // namespace lockstep::testing
