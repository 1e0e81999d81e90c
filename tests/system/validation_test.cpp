// What a run's validations cover, and the checkpoint that they choose.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "support/dataset_files.hpp"
#include "support/event_files.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;

// The training data has only the id 1, and the validation data also 2. So its loss falls while the run learns
// that the other ids do not occur, and then rises.
class Validation : public ::testing::Test {
 protected:
  Validation() {
    write_entries(path("ones"), {IdList(101, 1)});
    IdList held(4 * 25 + 1, 1);
    for (std::size_t at = 0; at < held.size(); at += 3) held[at] = 2;
    write_entries(path("held"), {held});
    tiny_.scratch().write("tiny.ini", R"(
        model.layers = 1
        model.hidden = 8
        model.heads = 1
        model.sequence = 4
        model.vocabulary = 9
        data.train_path = ones
        data.valid_path = held
        train.steps = 30
        train.global_batch = 2
        train.eval_every = 1
        optimizer.lr = 0.05
        optimizer.schedule = constant
        run.keep = 1)");
  }

  fs::path path(const std::string& name) const { return tiny_.scratch() / name; }
  Outcome lockstep(Words arguments) const {
    return run_lockstep(std::move(arguments), {.directory = path("")});
  }
  std::string train(const std::string& dir, Words words = {}, int ranks = 0) const {
    const Outcome outcome = tiny_.train(dir, std::move(words), {.ranks = ranks});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.out;
  }
  json summary(const std::string& dir) const { return json::parse(read_file(path(dir + "/summary.json"))); }
  double loss_of(const std::string& model) const {
    return json::parse(lockstep({"eval", model, "--data=held", "--json"}).out).at("loss");
  }
  Index lowest_step(const std::string& dir) const {
    const std::vector<std::string> losses = tiny_.column(dir, "valid_loss");
    return std::ranges::min_element(losses, {}, [](const auto& loss) { return std::stod(loss); }) -
           losses.begin() + 1;
  }
  static std::string name_of(Index step) { return fmt::format("checkpoints/step-{:08}.h5", step); }

  TinyRun tiny_;
};

TEST_F(Validation, ComesFirstForAModelsWeightsAndCoversASmallSet) {
  EXPECT_THAT(train("base", {"--train.steps=2"}), Not(HasSubstr("before the first step")));
  EXPECT_TRUE(summary("base").at("initial_valid_loss").is_null());
  const double whole = loss_of("base");
  const auto initial = [&](const std::string& dir, const Words& words) -> double {
    train(dir, Words{"--model.from=base", "--run.stop_after=1"} + words);
    return summary(dir).at("initial_valid_loss");
  };
  // The set has 25 samples.
  EXPECT_NEAR(initial("ten", {"--train.global_batch=3"}), whole, 1e-6);
  EXPECT_NEAR(initial("rare", {"--train.steps=52", "--train.eval_every=100"}), whole, 1e-6);
  const double drawn = initial("often", {});
  EXPECT_GT(std::abs(drawn - whole), 1e-4);
  EXPECT_EQ(initial("given", {"--train.steps=52", "--train.eval_every=100", "--train.eval_batches=10"}),
            drawn);

  const Words words = {"--model.from=base", "--zero.stage=3"};
  EXPECT_THAT(train("whole", words, 2),
              HasSubstr(fmt::format("validation loss {:.4f} before the first step\nstep", drawn)));
  EXPECT_THAT(train("often", words), Not(HasSubstr("before the first step")));
  EXPECT_EQ(summary("often").at("initial_valid_loss"), drawn);
  EXPECT_EQ(tiny_.difference("whole", "often"), "");
  EXPECT_EQ(tiny_.column("often", "step").front(), "1");
  EXPECT_EQ(read_events(path("often/tensorboard"))["lm-loss-validation/lm loss validation"].size(), 31);
  train("blind", words + Words{"--train.eval_every=0"});
  EXPECT_EQ(tiny_.column("blind", "loss"), tiny_.column("whole", "loss"));
}

TEST_F(Validation, KeepsTheBestCheckpointAcrossJobsUnderItsName) {
  const Words all = {"--train.eval_batches=13"};
  const std::string log = train("whole", all);
  const Index best = lowest_step("whole");
  ASSERT_THAT(best, AllOf(::testing::Gt(2), ::testing::Lt(20)));
  EXPECT_THAT(log, HasSubstr(fmt::format("whole/best is the best checkpoint, of step {}:", best)));
  EXPECT_EQ(summary("whole").at("best_step"), best);
  EXPECT_NEAR(loss_of("whole/best"), summary("whole").at("best_valid_loss"), 1e-6);
  EXPECT_THAT(lockstep({"inspect", "whole"}).out, HasSubstr("whole/best, which is " + name_of(best)));

  train("first", all + Words{"--run.stop_after=2"});
  fs::copy(path("first"), path("broken"), fs::copy_options::recursive);  // which follows the link
  train("broken", all + Words{"--run.stop_after=22"}, 2);
  fs::remove(path("broken/best"));
  train("broken", all);
  for (const std::string dir : {"whole", "broken"}) {
    EXPECT_THAT(tiny_.checkpoints(dir), ElementsAre(EndsWith(name_of(best)), EndsWith(name_of(30))));
    EXPECT_EQ(fs::read_symlink(path(dir + "/best")), name_of(best));
  }
  EXPECT_THAT(train("branch", all + Words{"--run.resume_from=whole/best"}),
              HasSubstr(fmt::format("Resuming after step {}", best)));

  // Losses on fewer samples are not compared with it, and it is not lost.
  train("whole", {"--train.steps=32", "--train.eval_batches=1"});
  EXPECT_EQ(fs::read_symlink(path("whole/best")), name_of(31));
  EXPECT_THAT(tiny_.checkpoints("whole").front(), EndsWith(name_of(best)));

  train("plain", all + Words{"--run.keep_best=false"});
  EXPECT_THAT(tiny_.checkpoints("plain"), ElementsAre(EndsWith(name_of(30))));
  EXPECT_EQ(tiny_.difference("plain", "broken"), "");
  EXPECT_THAT(lockstep({"export", "plain/best", "--output=out"}).err,
              HasSubstr("has kept no checkpoint for"));
}

TEST_F(Validation, ALongRunSavesForItOnlyOnceInAHundredthOfItsSteps) {
  const std::string log =
      train("run", {"--data.valid_path=ones", "--optimizer.lr=0.005", "--train.steps=1000",
                    "--run.stop_after=25", "--run.save_interval=0"});
  ASSERT_EQ(lowest_step("run"), 25);
  for (Index step = 1; step <= 25; ++step)
    EXPECT_EQ(log.find("Saved run/" + name_of(step)) != std::string::npos, step % 10 == 0 || step == 25)
        << step;
}

TEST_F(Validation, TheLinkReplacesNoFileOfTheUser) {
  fs::create_directory(path("run"));
  tiny_.scratch().write("run/best", "notes");
  EXPECT_THAT(tiny_.train("run", {"--train.steps=1"}).err, HasSubstr("cannot make run/best a link"));
  EXPECT_EQ(read_file(path("run/best")), "notes");
}

TEST_F(Validation, AFullDiskSparesTheBest) {
  fs::create_directory(path("run"));
  const auto on_small_disk = [&](const std::string& commands) {
    return Process({"unshare", "--map-root-user", "--mount", "sh", "-c",
                    "mount -t tmpfs -o size=1m none run && " + commands, LOCKSTEP_PROGRAM},
                   {.directory = path("")})
        .wait();
  };
  if (on_small_disk("true").status != 0) GTEST_SKIP() << "this system does not let a user mount a tmpfs";
  train("roomy");
  const Index best = lowest_step("roomy");
  const Outcome crowded = on_small_disk(
      R"("$0" train tiny.ini --run.dir=run --run.save_every=1 --run.keep=30 && "$0" inspect run/best)");
  EXPECT_EQ(crowded.status, 0) << crowded.err;
  EXPECT_THAT(crowded.err, HasSubstr(fmt::format("the checkpoint of step {} makes room", best + 1)));
  EXPECT_THAT(crowded.out, HasSubstr("Checkpoint run/" + name_of(best)));
}

}  // namespace
}  // namespace lockstep::testing
