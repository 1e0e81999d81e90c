#include <gmock/gmock.h>

#include "core/file.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;

TEST(Resume, AFinishedRunDoesNothingUntilItIsExtended) {
  const TinyRun run;
  ASSERT_EQ(run.train("run").status, 0);
  const auto files = [&] {
    return read_file(run.scratch() / "run/metrics.csv") + read_file(run.scratch() / "run/summary.json");
  };
  const std::string before = files();
  const Outcome again = run.train("run", {}, {.ranks = 2});
  EXPECT_EQ(again.status, 0);
  EXPECT_THAT(again.out, HasSubstr("nothing to do"));
  EXPECT_EQ(files(), before);

  EXPECT_THAT(run.train("run", {"--train.steps=8"}).out,
              AllOf(HasSubstr("this extends the run"), HasSubstr("--optimizer.decay_steps=6")));
  EXPECT_EQ(run.column("run", "step").size(), 8);
}

TEST(Resume, NamesWhatWouldChangeTheResult) {
  const TinyRun run;
  ASSERT_EQ(run.train("run", {"--run.stop_after=2"}).status, 0);
  const std::string text = run.scratch().write("other.txt", std::string(9000, 'x'));
  ASSERT_EQ(run_lockstep({"prepare", text, "--output", run.scratch() / "other"}).status, 0);
  for (const std::string change :
       {"model.layers=3", "optimizer.lr=0.5", "train.micro_batch=1", "train.seed=2", "data.path=other"}) {
    const Outcome outcome = run.train("run", {"--" + change}, {.ranks = 2});
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(change.substr(0, change.find('=')) + " = "));
    EXPECT_EQ(run.status("run"), "stopped");
  }

  for (const std::string suffix : {".bin", ".idx", ".json", ".sums"})
    fs::rename(run.scratch() / ("corpus" + suffix), run.scratch() / ("moved" + suffix));
  EXPECT_EQ(run.train("run", {"--data.path=moved", "--run.stop_after=3"}).status, 0);
  EXPECT_THAT(run.train("run", {"--data.path=other", "--run.allow_changes=data.path"}).out,
              HasSubstr("the data changes after step 3"));
}

TEST(Resume, KeepsTheTokenizerOfDataThatHasLostIt) {
  const TinyRun run;
  ASSERT_EQ(run.train("run", {"--model.vocabulary=257", "--run.stop_after=1"}).status, 0);
  fs::remove(run.scratch() / "corpus.json");
  ASSERT_EQ(run.train("run", {"--model.vocabulary=257", "--run.stop_after=2"}).status, 0);
  const Outcome outcome = run_lockstep({"generate", run.scratch() / "run", "--prompt", "a", "--tokens", "1"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST(Resume, FallsBackPastDamagedCheckpointsToTheSameBits) {
  const TinyRun run;
  ASSERT_EQ(run.train("unbroken").status, 0);
  ASSERT_EQ(run.train("run", {"--run.save_every=1", "--run.keep=4", "--run.stop_after=5"}).status, 0);
  const std::vector<std::string> saved = run.checkpoints("run");
  fs::resize_file(saved.at(3), fs::file_size(saved[3]) / 2);
  std::string bytes = read_file(saved[2]);
  bytes[bytes.size() / 2] ^= 1;
  replace_file(saved[2], bytes);
  fs::copy_file(LOCKSTEP_SOURCE_DIR "/tests/data/gpt-reference.h5", saved[1],
                fs::copy_options::overwrite_existing);

  const Outcome outcome = run.train("run", {"--zero.stage=3"}, {.ranks = 3});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("Resuming after step 2"));
  for (const int damaged : {1, 2, 3}) EXPECT_TRUE(fs::exists(saved[damaged] + ".damaged"));
  EXPECT_EQ(run.difference("unbroken", "run"), "");
}

TEST(Resume, NeverStartsOverSilently) {
  const TinyRun run;
  ASSERT_EQ(run.train("run", {"--run.stop_after=2"}).status, 0);
  fs::resize_file(run.checkpoints("run").at(0), 100);
  for (int attempt = 0; attempt < 2; ++attempt) {
    const Outcome outcome = run.train("run", {}, {.ranks = 2});
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr("no whole one is left"));
  }
  EXPECT_EQ(run.column("run", "step").size(), 2);
  EXPECT_THAT(run.train("new", {"--run.resume_from=absent.h5"}).err,
              HasSubstr("run.resume_from = absent.h5 does not exist"));
}

}  // namespace
}  // namespace lockstep::testing
