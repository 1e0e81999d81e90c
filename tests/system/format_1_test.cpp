// The runs and datasets of tests/data/format-1, as the first release left them.
#include <gmock/gmock.h>

#include <cmath>
#include <filesystem>

#include "core/file.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::Contains;
using ::testing::EndsWith;
using ::testing::HasSubstr;

class FormatOne : public ::testing::Test {
 protected:
  FormatOne() {
    fs::copy(LOCKSTEP_SOURCE_DIR "/tests/data/format-1", run.scratch() / "old", fs::copy_options::recursive);
  }

  Outcome lockstep(const Words& words, int ranks = 0) const {
    return run_lockstep(words, {.ranks = ranks, .directory = run.scratch() / "old"});
  }

  // With the metrics that the release itself went on to.
  void expect_its_own_course(const std::string& name, double tolerance) const {
    run.scratch().write("known/metrics.csv", read_file(run.scratch() / ("old/" + name + ".csv")));
    EXPECT_EQ(run.column("old/" + name, "tokens"), run.column("known", "tokens"));
    for (const char* column : {"loss", "lr", "loss_scale", "valid_loss"}) {
      const std::vector<std::string> known = run.column("known", column);
      const std::vector<std::string> found = run.column("old/" + name, column);
      for (std::size_t row = 0; row < known.size(); ++row) {
        if (found.at(row) == known[row]) continue;
        EXPECT_NEAR(std::stod(found[row]), std::stod(known[row]), tolerance) << column << " in row " << row;
      }
    }
  }

  TinyRun run;
};

TEST_F(FormatOne, RunsExportGenerateAndResume) {
  for (const std::string name : {"run", "blend", "chats", "onebit", "megatron"}) {
    SCOPED_TRACE(name);
    for (const Words& words : {Words{"inspect", name},
                               {"export", name, "--output", name + "-exported"},
                               {"generate", name, "--prompt", "the", "--tokens", "2"}}) {
      const Outcome outcome = lockstep(words);
      EXPECT_EQ(outcome.status, 0) << outcome.err;
    }
    const Outcome outcome = lockstep({"train", name + "/input.ini"}, 2);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.out, HasSubstr("Resuming after step"));
    expect_its_own_course(name, name == "megatron" ? 5e-3 : 1e-5);
  }
}

TEST_F(FormatOne, OnlyNewStepsHaveFingerprintsAndCanBeReplayed) {
  const Outcome refused = lockstep({"replay", "run"});
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.err, HasSubstr("has no fingerprint"));
  ASSERT_EQ(lockstep({"train", "run/input.ini"}).status, 0);
  const Words fingerprints = run.column("old/run", "fingerprint");
  EXPECT_EQ(fingerprints.front(), "");
  EXPECT_EQ(fingerprints.back().size(), 16);
  EXPECT_THAT(lockstep({"replay", "run"}, 2).out, HasSubstr("have the same bits"));
}

TEST_F(FormatOne, ABlendGoesOnWhereItWasWithOtherWeightsAndMovedFiles) {
  for (const std::string suffix : {".bin", ".idx", ".json"})
    fs::rename(run.scratch() / ("old/corpus" + suffix), run.scratch() / ("old/moved" + suffix));
  const Words words = {"train", "blend/input.ini", "--data.train_path=0.25 moved 0.75 code",
                       "--run.keep_every=", "--run.keep=1"};
  EXPECT_THAT(lockstep(words).err, HasSubstr("in other shares"));
  ASSERT_EQ(lockstep(words + Words{"--run.allow_changes=data.train_path"}).status, 0);
  // 8 and 4 of the first 12 samples, and then 2 and 6.
  const std::string out = lockstep({"inspect", "blend"}).out;
  EXPECT_THAT(out, HasSubstr("10 samples of moved"));
  EXPECT_THAT(out, HasSubstr("10 samples of code"));
  EXPECT_THAT(run.checkpoints("old/blend"), Contains(EndsWith("03.h5")));
}

TEST_F(FormatOne, OtherDataIsRefusedUnlessItIsMeant) {
  ASSERT_EQ(lockstep({"prepare", run.scratch() / "text.txt", "--output", "corpus"}).status, 0);
  EXPECT_THAT(lockstep({"train", "run/input.ini"}).err, HasSubstr("holds other tokens"));
  EXPECT_EQ(lockstep({"train", "run/input.ini", "--run.allow_changes=data.path"}).status, 0);
}

}  // namespace
}  // namespace lockstep::testing
