// The keys of [data], and the epochs that depend on them.
#include <gmock/gmock.h>

#include "parameter_samples.hpp"
#include "plan/batch_sizes.hpp"

namespace lockstep::input {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

TEST(DataKeys, ABlendIsWeightsAndPrefixes) {
  const Parameters parameters = load(kMinimal, {"--data.path= 7e-1  my\\ web\t.3 2024 "});
  const data::Source& source = parameters.job().data.path;
  EXPECT_THAT(source.weights, ElementsAre(0.7, 0.3));
  EXPECT_THAT(source.prefixes, ElementsAre("my web", "2024"));
  EXPECT_THAT(parameters.effective_text(), HasSubstr(R"(path = "0.7 my\ web 0.3 2024")"));
  EXPECT_EQ(load(parameters.effective_text()).job().data.path.prefixes, source.prefixes);
  EXPECT_THAT(load(kMinimal, {"--data.path=./2024 news"}).job().data.path.prefixes,
              ElementsAre("./2024 news"));
}

TEST(DataKeys, WhatDoesNotGoTogetherIsRefused) {
  const auto refused = [](const std::string& more, const Arguments& overrides, const std::string& reason) {
    EXPECT_THAT([&] { load(kMinimal + more, overrides); },
                ::testing::ThrowsMessage<InputError>(HasSubstr(reason)));
  };
  refused("", {"--data.path=-1 a 2 b"}, "has the weight -1");
  refused("", {"--data.path=0 a 0 b"}, "only weights of 0");
  refused("", {"--data.valid_path=b"}, "name the training data in data.train_path");
  refused("", {"--data.order=megatron", "--train.seed=4294967296"}, "use at most 4294967295");
  refused("[data]\ntrain_path = b", {}, "data.train_path = b contradicts");
  refused("[train]\nepochs = 2", {}, "train.epochs = 2 contradicts");
}

TEST(DataKeys, EpochsAreRoundedUpToWholeStepsOfAGrowingBatch) {
  const auto steps = [](const Arguments& overrides) {
    Parameters parameters = load(kMinimal, overrides);
    parameters.settle_steps(plan::steps_of(parameters.job().train, 0, 0, /*epoch=*/80, 0));
    EXPECT_EQ(parameters.job().optimizer.decay_steps, parameters.job().train.steps);
    return parameters.job().train.steps;
  };
  EXPECT_EQ(steps({}), 1000);
  EXPECT_EQ(steps({"--train.epochs=1.1"}), 11);
  EXPECT_EQ(steps({"--train.epochs=1.11"}), 12);
  EXPECT_EQ(steps({"--train.epochs=1e-9"}), 1);
  EXPECT_EQ(steps({"--train.samples=95"}), 11);
  EXPECT_EQ(steps({"--train.epochs=1", "--train.rampup_start=4", "--train.rampup_increment=4",
                   "--train.rampup_samples=16"}),
            4 + 8);
}

}  // namespace
}  // namespace lockstep::input
