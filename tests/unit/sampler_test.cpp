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
