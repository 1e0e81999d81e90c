#include "infer/sampler.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "infer/request.hpp"
#include "infer/text_stream.hpp"

namespace lockstep::infer {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::Pointwise;

std::vector<double> frequencies(const Sampling& sampling, const std::vector<std::int32_t>& banned = {}) {
  constexpr int kDraws = 20'000;
  const std::vector<float> logits = {std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};
  Sampler sampler(4, banned);
  std::vector<double> shares(4);
  for (int draw = 0; draw < kDraws; ++draw) {
    std::vector<float> copy = logits;
    shares[sampler.pick(copy, sampling, RandomKey(1).at(draw))] += 1.0 / kDraws;
  }
  return shares;
}

// Within four standard deviations, and never an id that has no chance.
void expect_shares(const std::vector<double>& shares, std::vector<double> weights) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= total;
  EXPECT_THAT(shares, Pointwise(DoubleNear(0.014), weights));
  for (std::size_t id = 0; id < weights.size(); ++id) EXPECT_EQ(shares[id] == 0, weights[id] == 0) << id;
}

TEST(Sampler, DrawsFromTheDistributionThatItsRulesLeave) {
  expect_shares(frequencies({}), {0, 1, 0, 0});
  expect_shares(frequencies({.temperature = 1}), {1, 4, 2, 3});
  expect_shares(frequencies({.temperature = 0.5}), {1, 16, 4, 9});
  expect_shares(frequencies({.temperature = 1e-300}), {0, 1, 0, 0});
  expect_shares(frequencies({.temperature = 1, .top_k = 2}), {0, 4, 0, 3});
  expect_shares(frequencies({.temperature = 1, .top_k = 9}), {1, 4, 2, 3});
  expect_shares(frequencies({.temperature = 1, .top_p = 0.75}), {0, 4, 2, 3});
  expect_shares(frequencies({.temperature = 1, .top_p = 1e-9}), {0, 1, 0, 0});
  // Top-p sees the probabilities that top-k leaves: 4/9 + 3/9.
  expect_shares(frequencies({.temperature = 1, .top_k = 3, .top_p = 0.75}), {0, 4, 0, 3});
  expect_shares(frequencies({.temperature = 1}, {1}), {1, 0, 2, 3});
  expect_shares(frequencies({}, {1}), {0, 0, 0, 1});
}

TEST(Sampler, TopKFindsTheLikeliestAmongMany) {
  std::vector<float> logits(1000);
  std::iota(logits.begin(), logits.end(), 0.0F);
  std::ranges::shuffle(logits, std::mt19937(1));
  Sampler sampler(1000, {});
  std::vector<int> seen(5);
  for (int draw = 0; draw < 100; ++draw) {
    const float logit = logits[sampler.pick(logits, {.temperature = 1000, .top_k = 5}, RandomKey(draw))];
    ASSERT_GE(logit, 995);
    ++seen[static_cast<int>(logit) - 995];
  }
  EXPECT_GT(std::ranges::min(seen), 0);
}

// Over several chunks and a part of one, with many ids far below the likeliest.
TEST(Sampler, ALongVocabularyFollowsTheDefinition) {
  constexpr int kIds = 1100;
  std::vector<float> logits(kIds);
  for (int id = 0; id < kIds; ++id) logits[id] = 9 - 2 * std::log(1.0F + static_cast<float>(id));
  std::ranges::shuffle(logits, std::mt19937(2));
  std::vector<std::int32_t> order(kIds);
  std::iota(order.begin(), order.end(), 0);
  const std::vector<std::int32_t> ids = order;
  std::ranges::sort(order, std::greater(), [&](std::int32_t id) { return logits[id]; });
  const auto weight_of = [&](std::span<const std::int32_t> some) {
    double sum = 0;
    for (const std::int32_t id : some) sum += std::exp(double{logits[id]});
    return sum;
  };
  Sampler sampler(kIds, {});
  for (const int top : {3, 40}) {
    const Logprobs found = sampler.logprobs(logits, kIds - 1, top);
    EXPECT_NEAR(found.chosen, logits.back() - std::log(weight_of(ids)), 2e-6);
    ASSERT_EQ(found.top.size(), top);
    for (int place = 0; place < top; ++place) EXPECT_EQ(found.top[place].first, order[place]);
  }

  // A draw walks through the ids that are left, and through a nucleus from the likeliest on.
  for (const double top_p : {1.0, 0.5, 0.99, 0.9999}) {
    std::span<const std::int32_t> left = top_p < 1 ? order : ids;
    while (weight_of(left.first(left.size() - 1)) >= top_p * weight_of(ids))
      left = left.first(left.size() - 1);
    for (int draw = 1; draw < 300; ++draw) {
      const RandomKey key(draw);
      const double goal = static_cast<double>(key.bits() >> 11) * 0x1p-53 * weight_of(left);
      const auto place =
          std::ranges::find(left, sampler.pick(logits, {.temperature = 1, .top_p = top_p}, key));
      ASSERT_NE(place, left.end());
      EXPECT_LT(weight_of({left.begin(), place}), goal * 1.00001);
      EXPECT_GT(weight_of({left.begin(), place + 1}), goal * 0.99999);
    }
  }
}

TEST(Sampler, PenalizesEachIdOfTheHistoryOnce) {
  std::vector<float> logits = {4, -1, 3, 3};
  const std::vector<std::int32_t> history = {0, 1, 0};
  apply_rules({.repetition_penalty = 2}, history, logits);
  EXPECT_THAT(logits, ElementsAre(2, -2, 3, 3));
}

TEST(Sampler, RefusesLogitsThatAreNoNumbers) {
  std::vector<float> logits(20, std::nanf(""));
  EXPECT_THROW(Sampler(20, {}).pick(logits, {}, {}), std::runtime_error);
  std::ranges::fill(logits, kNever);
  EXPECT_THAT([&] { Sampler(20, {}).pick(logits, {}, {}); },
              ::testing::ThrowsMessage<std::runtime_error>(::testing::HasSubstr("forbid every token")));
}

std::vector<std::string> pieces(const std::vector<std::string>& tokens,
                                const std::vector<std::string>& stops = {}) {
  TextStream stream(stops);
  std::vector<std::string> shown;
  for (const std::string& token : tokens) {
    if (!stream.stopped()) shown.push_back(stream.add(token));
  }
  shown.push_back(stream.finish());
  return shown;
}

TEST(TextStream, NeverSplitsACharacter) {
  EXPECT_THAT(pieces({"a\xF0\x9F", "\x98", "\x80 \xC3", "\xA9"}), ElementsAre("a", "", "😀 ", "é", ""));
}

// As Python's bytes.decode(errors="replace") does.
TEST(TextStream, ReplacesWhatIsNoCharacter) {
  EXPECT_THAT(pieces({"\xE2\x82", "a", "\x80\xC0", "\xED\xA0", "\xF4\x90", "\xF0\x9F"}),
              ElementsAre("", "�a", "��", "��", "��", "", "�"));
}

TEST(TextStream, HoldsBackWhatMayBeAStopText) {
  EXPECT_THAT(pieces({"a\n", "b\n", "\nc", "d"}, {"\n\n"}), ElementsAre("a", "\nb", "", ""));
  EXPECT_THAT(pieces({"aa", "aa", "b!"}, {"aab"}), ElementsAre("", "aa", "", ""));
  EXPECT_THAT(pieces({"xEN"}, {"END"}), ElementsAre("x", "EN"));
  EXPECT_THAT(pieces({"-abcd"}, {"abcd", "bc"}), ElementsAre("-a", ""));
}

}  // namespace
}  // namespace lockstep::infer
