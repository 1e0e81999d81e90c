#include <gmock/gmock.h>

#include <cmath>

#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

std::vector<std::string> fp16_with(std::vector<std::string> overrides) {
  overrides.insert(overrides.end(), {"--train.precision=fp16", "--train.eval_every=0", "--model.layers=1",
                                     "--model.sequence=8", "--train.global_batch=6"});
  return overrides;
}

TEST(LossScale, SkipsTheSameStepsOnAnyLayoutAndAcrossRestarts) {
  const TinyRun run;
  const auto train = [&](const std::string& dir, int ranks, const std::string& stage,
                         const std::string& stop) {
    const Outcome outcome = run.train(
        dir,
        fp16_with({"--train.steps=30", "--train.initial_loss_scale=4194304", "--train.loss_scale_window=2",
                   "--zero.stage=" + stage, "--run.stop_after=" + stop}),
        {.ranks = ranks});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  };
  train("unbroken", 1, "0", "30");
  // The first stop comes when the hysteresis has just been used up.
  train("broken", 2, "3", "1");
  train("broken", 3, "0", "13");
  train("broken", 2, "2", "30");
  EXPECT_EQ(run.difference("unbroken", "broken"), "");

  std::vector<double> scales;
  for (const std::string& scale : run.column("broken", "loss_scale")) scales.push_back(std::stod(scale));
  EXPECT_THAT(std::vector(scales.begin(), scales.begin() + 3),
              ::testing::ElementsAre(0x1p22, 0x1p22, 0x1p21));
  EXPECT_NE(std::ranges::adjacent_find(scales, std::less()), scales.end()) << "the scale never grew again";

  const std::vector<std::string> norms = run.column("broken", "grad_norm"),
                                 rates = run.column("broken", "lr");
  for (std::size_t step = 0; step + 1 < norms.size(); ++step)
    EXPECT_EQ(rates[step + 1] == rates[step], !std::isfinite(std::stod(norms[step]))) << "step " << step + 1;
}

TEST(LossScale, NamesTheTensorThatOverflowsAtTheSmallestScale) {
  const TinyRun run;
  const Outcome outcome = run.train(
      "run", fp16_with({"--train.initial_loss_scale=4e9", "--train.min_loss_scale=1e9"}), {.ranks = 2});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err,
              AllOf(ContainsRegex("in step 4 .* the gradient of final_norm.[a-z]+ is not finite"),
                    HasSubstr("even at the smallest loss scale")));
  EXPECT_EQ(run.status("run"), "failed");
}

TEST(LossScale, AFixedOneThatAlwaysOverflowsEndsTheRun) {
  const TinyRun run;
  const Outcome outcome =
      run.train("run", fp16_with({"--train.loss_scale=1e9", "--train.loss_scale_window=2"}));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("in step 3"), HasSubstr("a lower train.loss_scale")));
}

}  // namespace
}  // namespace lockstep::testing
