#include <gmock/gmock.h>

#include "batch/scheduler.hpp"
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
    return {
        alone_, {.stop_files = {run_ / "STOP"}, .walltime = kWalltime, .stop_after = stop_after}, Log(false)};
  }

  comm::Communicator alone_ = comm::Communicator::self();
  testing::Scratch run_;
};

TEST_F(StopRulesTest, LeavesTimeForAStepAnEvaluationAndTheSavesAhead) {
  EXPECT_FALSE(rules().after_step(1, {.step = 1e5, .evaluation = 1e5, .save = 4e5}).stop);
  for (const Durations& slow :
       {Durations{.step = 8e5}, {.evaluation = 8e5}, {.save = 8e5}, {.save = 4e5, .is_saving = true}})
    EXPECT_FALSE(rules().after_step(1, slow).stop.value().by_user);
}

TEST_F(StopRulesTest, SavingByTheClockTakesAHundredthOfTheTime) {
  EXPECT_EQ(usual_save_interval(0), 60);
  EXPECT_EQ(usual_save_interval(18), 1800);
  const auto is_due = [&](double interval, bool is_saving) {
    return StopRules(alone_, {.save_interval = interval}, Log(false))
        .after_step(1, {.is_saving = is_saving})
        .save_is_due;
  };
  EXPECT_TRUE(is_due(1e-12, false));
  EXPECT_FALSE(is_due(1e-12, true));
  EXPECT_FALSE(is_due(0, false));
  EXPECT_FALSE(is_due(kWalltime, false));
}

TEST_F(StopRulesTest, RemembersASlowStepForAWhile) {
  for (const Index quick_steps : {1, 100}) {
    StopRules stop_rules = rules();
    Index step = 1;
    ASSERT_FALSE(stop_rules.after_step(step, {.step = 5e5}).stop);
    while (++step <= quick_steps) ASSERT_FALSE(stop_rules.after_step(step, {}).stop);
    EXPECT_EQ(stop_rules.after_step(step, {.evaluation = 4e5}).stop.has_value(), quick_steps == 1);
  }
}

TEST_F(StopRulesTest, StopAfterStopsOnce) {
  StopRules first = rules(2);
  EXPECT_FALSE(first.before_start());
  EXPECT_FALSE(first.after_step(1, {}).stop);
  EXPECT_TRUE(first.after_step(2, {}).stop.value().by_user);

  StopRules resumed = rules(2);
  EXPECT_FALSE(resumed.before_start());
  EXPECT_FALSE(resumed.after_step(3, {}).stop);
}

TEST_F(StopRulesTest, TheStopFileOutranksTheClock) {
  run_.write("STOP", "");
  EXPECT_TRUE(rules().before_start().value().by_user);
  EXPECT_TRUE(rules().after_step(1, {.step = kWalltime}).stop.value().by_user);
}

}  // namespace
}  // namespace lockstep::batch
