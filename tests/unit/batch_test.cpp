#include <gmock/gmock.h>

#include "batch/slurm.hpp"
#include "batch/stop_rules.hpp"
#include "support/scratch.hpp"

namespace lockstep::batch {
namespace {

TEST(SlurmDuration, ReadsWhatSqueuePrints) {
  EXPECT_EQ(parse_slurm_duration("0:59"), 59);
  EXPECT_EQ(parse_slurm_duration("11:08:09"), 40089);
  EXPECT_EQ(parse_slurm_duration("2-00:01:00"), 172860);
  for (const char* text : {"", "UNLIMITED", "NOT_SET", "1:", "-1:00", "1:00:00:00", "99999999999:00"}) {
    EXPECT_EQ(parse_slurm_duration(text), std::nullopt) << text;
  }
}

class StopRulesTest : public ::testing::Test {
 protected:
  // Far longer than this process lives, so that only the durations that a test states matter.
  static constexpr double kWalltime = 1e6;

  StopRules rules(std::optional<Index> stop_after = {}) const {
    return {alone_, {.run_dir = run_.path(), .walltime = kWalltime, .stop_after = stop_after}, Log(false)};
  }

  comm::Communicator alone_ = comm::Communicator::self();
  testing::Scratch run_;
};

TEST_F(StopRulesTest, LeavesTimeForAStepAnEvaluationAndTwoSaves) {
  EXPECT_FALSE(rules().after_step(1, {.step = 1e5, .evaluation = 1e5, .save = 1e5}));
  for (const Durations& slow : {Durations{.step = 8e5}, {.evaluation = 8e5}, {.save = 4e5}}) {
    const std::optional<Stop> stop = rules().after_step(1, slow);
    ASSERT_TRUE(stop);
    EXPECT_FALSE(stop->by_user);
  }
}

TEST_F(StopRulesTest, RemembersASlowStepForAWhile) {
  for (const Index quick_steps : {1, 100}) {
    StopRules stop_rules = rules();
    Index step = 1;
    ASSERT_FALSE(stop_rules.after_step(step, {.step = 5e5}));
    while (++step <= quick_steps) ASSERT_FALSE(stop_rules.after_step(step, {}));
    EXPECT_EQ(stop_rules.after_step(step, {.evaluation = 4e5}).has_value(), quick_steps == 1);
  }
}

TEST_F(StopRulesTest, StopAfterStopsOnce) {
  StopRules first = rules(2);
  EXPECT_FALSE(first.before_start());
  EXPECT_FALSE(first.after_step(1, {}));
  EXPECT_TRUE(first.after_step(2, {}).value().by_user);

  StopRules resumed = rules(2);
  EXPECT_FALSE(resumed.before_start());
  EXPECT_FALSE(resumed.after_step(3, {}));
}

TEST_F(StopRulesTest, TheStopFileOutranksTheClock) {
  run_.write("STOP", "");
  EXPECT_TRUE(rules().before_start().value().by_user);
  EXPECT_TRUE(rules().after_step(1, {.step = kWalltime}).value().by_user);
}

}  // namespace
}  // namespace lockstep::batch
