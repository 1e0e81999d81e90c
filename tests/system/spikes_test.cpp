// A run that goes back from a loss spike by itself.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "core/random.hpp"
#include "support/dataset_files.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

// Easy text, in which sample 120 of each 240 is noise: that is in steps 61 and 181 of a run that skips none.
class Spikes : public ::testing::Test {
 protected:
  Spikes() {
    IdList easy(4001), noise(401);
    for (int at = 0; at < std::ssize(easy); ++at) easy[at] = at % 3;
    for (int at = 0; at < std::ssize(noise); ++at)
      noise[at] = static_cast<int>(RandomKey(1).at(at).bits() % 32);
    write_entries(run.scratch() / "easy", {easy});
    write_entries(run.scratch() / "noise", {noise});
    run.scratch().write("tiny.ini", R"(
        model.layers = 1
        model.hidden = 16
        model.heads = 1
        model.sequence = 4
        model.vocabulary = 32
        model.positions = rotary
        model.tied = false
        model.dropout = 0.1
        data.train_path = 239 easy 1 noise
        data.valid_path = easy
        train.steps = 100
        train.global_batch = 2
        train.eval_every = 50
        train.rollback_every = 20
        train.spike_steps = 1
        optimizer.lr = 0.03
        optimizer.schedule = wsd
        run.keep = 1
        )");
  }

  Outcome train(const std::string& dir, const Words& words = {}, int ranks = 0) const {
    Outcome outcome = run.train(dir, words, {.ranks = ranks});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome;
  }
  nlohmann::json rollbacks(const std::string& dir) const {
    return nlohmann::json::parse(read_file(run.scratch() / (dir + "/summary.json")))["rollbacks"];
  }

  TinyRun run;
};

TEST_F(Spikes, LeadBackToAHealthyCheckpointAndPastTheirBatches) {
  EXPECT_THAT(train("run").err, HasSubstr("the run goes back to step 40"));
  const nlohmann::json made = rollbacks("run");
  ASSERT_EQ(made.size(), 1);
  EXPECT_EQ(made[0]["from"], 61);
  EXPECT_EQ(made[0]["skipped_samples"], 2 * 21);
  EXPECT_THAT(run_lockstep({"inspect", run.checkpoints("run").back()}).out,
              AllOf(HasSubstr("241 samples of easy"), HasSubstr("1 sample of noise"),
                    HasSubstr("from step 61 to 40")));

  // One hard batch is no spike, unless the input says so.
  train("patient", {"--train.spike_steps=10"});
  EXPECT_TRUE(rollbacks("patient").empty());
  const Words losses = run.column("run", "loss"), with_spike = run.column("patient", "loss");
  ASSERT_EQ(losses.size(), 100);
  EXPECT_EQ(Words(losses.begin(), losses.begin() + 40), Words(with_spike.begin(), with_spike.begin() + 40));
  EXPECT_GT(std::stod(with_spike[60]), 2);
  for (int step = 40; step < 100; ++step) EXPECT_LT(std::stod(losses[step]), 0.5);
  EXPECT_EQ(run.column("run", "lr"), run.column("patient", "lr"));
}

TEST_F(Spikes, HaveOneResultOnAnyLayoutAfterAnyPausesAndKills) {
  // The second goes back into an earlier phase.
  for (const Words& input : {Words{}, Words{"--phase2.after=50", "--phase2.global_batch=4"}}) {
    for (const char* dir : {"whole", "broken"}) std::filesystem::remove_all(run.scratch() / dir);
    train("whole", input);
    ASSERT_EQ(rollbacks("whole").at(0)["to"], input.empty() ? 40 : 20);
    const Index to = rollbacks("whole")[0]["to"];

    train("broken", input + Words{"--run.stop_after=44", "--run.save_every=3", "--zero.stage=3"}, 2);
    train("broken", input + Words{"--run.stop_after=55", "--run.save_every=1"});
    train("broken", input + Words{fmt::format("--run.stop_after={}", to + 1), "--run.keep_every=2"}, 3);
    ASSERT_EQ(rollbacks("broken").size(), 1);
    // As after a kill between going back and the first save.
    ASSERT_THAT(run.checkpoints("broken").back(), ::testing::EndsWith(fmt::format("{}.h5", to + 1)));
    std::filesystem::remove(run.checkpoints("broken").back());
    train("broken", input + Words{"--zero.stage=2"}, 2);
    EXPECT_EQ(run.difference("whole", "broken"), "");
    EXPECT_EQ(rollbacks("whole"), rollbacks("broken"));
    EXPECT_EQ(read_file(run.scratch() / "whole/valid_loss.csv"),
              read_file(run.scratch() / "broken/valid_loss.csv"));
  }
}

TEST_F(Spikes, DoNotLeadBackPastAChangeOfTheInput) {
  train("run", {"--run.stop_after=57"});
  train("run", {"--optimizer.lr=0.02", "--run.allow_changes=optimizer.lr"});
  EXPECT_EQ(rollbacks("run").at(0)["to"], 58);
}

TEST_F(Spikes, ThatKeepComingEndTheRun) {
  for (const char* lr : {"--optimizer.lr=100", "--optimizer.lr=1e30"}) {
    const Outcome outcome = run.train(lr, {lr, "--train.spike_steps=10", "--train.rollbacks=2"});
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, AllOf(HasSubstr("has gone back 2 times"), HasSubstr("a lower optimizer.lr")));
    EXPECT_EQ(run.status(lr), "failed");
    EXPECT_EQ(rollbacks(lr).size(), 2);
  }
}

TEST_F(Spikes, DeleteNothingIfTheWayBackIsLost) {
  train("run", {"--run.stop_after=60"});
  std::filesystem::remove(run.scratch() / "run/checkpoints/step-00000040.h5");
  const Words before = run.checkpoints("run");
  EXPECT_THAT(run.train("run").err, HasSubstr("cannot go back to run/checkpoints/step-00000040.h5"));
  EXPECT_EQ(run.checkpoints("run"), before);
}

}  // namespace
}  // namespace lockstep::testing
