// `lockstep branch`.
#include <gmock/gmock.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;

class Branch : public ::testing::Test {
 protected:
  Outcome command(const Words& words, int ranks = 0) const {
    return run_lockstep(words, {.ranks = ranks, .directory = run.scratch().path()});
  }
  void succeed(const Words& words, int ranks = 0) const {
    const Outcome outcome = command(words, ranks);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }
  std::vector<double> rates(const std::string& dir) const {
    std::vector<double> values;
    for (const std::string& rate : run.column(dir, "lr")) values.push_back(std::stod(rate));
    return values;
  }

  TinyRun run;
};

TEST_F(Branch, ACooldownIsTheRunThatWouldHaveEndedThereAndOutlivesItsParent) {
  const Words wsd = {"train", "tiny.ini", "--optimizer.schedule=wsd", "--run.save_every=1", "--lora.rank=2"};
  succeed(wsd + Words{"--run.dir=short", "--train.steps=7", "--optimizer.cooldown_steps=4"});
  succeed(wsd + Words{"--run.dir=parent", "--train.steps=100", "--run.stop_after=4"});
  const Words branch = {"branch", "parent", "cool", "--step=3", "--cooldown=4"};
  succeed(branch + Words{"--no-train"});
  std::filesystem::remove_all(run.scratch() / "parent");

  succeed({"train", "cool/branch.ini", "--run.stop_after=5", "--zero.stage=3"}, 2);
  std::filesystem::remove_all(run.scratch() / "cool/parent");
  succeed(branch, 3);
  EXPECT_EQ(run.status("cool"), "finished");
  for (const char* name : {"step", "lr", "loss"}) {
    const Words all = run.column("short", name);
    EXPECT_EQ(run.column("cool", name), Words(all.begin() + 3, all.end())) << name;
  }
  EXPECT_EQ(run.column("cool", "valid_loss").back(), run.column("short", "valid_loss").back());
  EXPECT_EQ(nlohmann::json::parse(read_file(run.scratch() / "cool/summary.json"))["parent"],
            nlohmann::json({{"run", "parent"}, {"step", 3}}));
}

TEST_F(Branch, CoolsDownFromTheCurrentRateOfAnyScheduleAndAlsoOfABranch) {
  const Words schedules[] = {{"--optimizer.schedule=cosine", "--train.epochs=1"},
                             {"--optimizer.warmup_steps=5"},
                             {"--optimizer.convention=deepspeed-log", "--optimizer.schedule=linear"},
                             {"--optimizer.warmup_steps=0", "--optimizer.decay_samples=60"}};
  for (const Words& schedule : schedules) {
    SCOPED_TRACE(schedule.front());
    for (const char* dir : {"a", "b", "c"}) std::filesystem::remove_all(run.scratch() / dir);
    succeed(Words{"train", "tiny.ini", "--run.dir=a", "--run.keep_every=3", "--run.stop_after=4"} + schedule);
    succeed({"branch", "a", "b", "--step=3", "--cooldown=4", "--optimizer.cooldown_shape=linear",
             "--run.stop_after=5"});
    succeed({"branch", "b", "c", "--cooldown=5"});
    const double rate = rates("a").back();
    EXPECT_THAT(rates("b"), ::testing::Pointwise(::testing::DoubleNear(1e-15), {rate, 0.75 * rate}));
    EXPECT_THAT(rates("c"),
                ::testing::Pointwise(::testing::DoubleNear(1e-15),
                                     {0.5 * rate, 0.4 * rate, 0.3 * rate, 0.2 * rate, 0.1 * rate}));
  }
}

TEST_F(Branch, RefusesWhatCouldNotWorkAndLeavesNothing) {
  succeed({"train", "tiny.ini", "--run.dir=a", "--run.keep_every=3"});
  succeed({"branch", "a", "b", "--step=3", "--no-train"});
  const std::pair<Words, std::string> faults[] = {
      {{"a", "new", "--cooldown=4"}, "after step 6 the learning rate is 0"},
      {{"a", "new", "--step=1"}, "has no checkpoint of step 1; use one of"},
      {{"a", "new", "--step=3", "--model.layers=3"}, "model.layers = 3, but the checkpoint has 2"},
      {{"a", "new", "--cooldown=0"}, "--cooldown 0 is not"},
      {{"a", "new", "--cooldown=4", "--train.steps=9"}, "remove it, or --train.steps"},
      {{"absent", "new"}, "absent is no run"},
      {{"a", "a"}, "a is a run already"},
      {{"a", "b", "--step=3", "--cooldown=4"}, "b is another branch"}};
  for (const auto& [words, message] : faults) {
    const Outcome outcome = command(Words{"branch"} + words);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }
  EXPECT_FALSE(std::filesystem::exists(run.scratch() / "new"));

  EXPECT_EQ(command({"branch", "a", "new", "--step=3", "--data.path=misspelt"}).status, 2);
  succeed({"branch", "a", "new", "--step=3"});
}

}  // namespace
}  // namespace lockstep::testing
