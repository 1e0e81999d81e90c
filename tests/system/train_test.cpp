#include <gmock/gmock.h>
#include <sched.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "core/file.hpp"
#include "support/hdf5_file.hpp"
#include "support/model_files.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;

void expect_one_error(const Outcome& outcome, int status, const ::testing::Matcher<std::string>& message) {
  EXPECT_EQ(outcome.status, status);
  EXPECT_THAT(outcome.err, message);
  EXPECT_EQ(outcome.err.rfind("lockstep: error"), 0) << outcome.err;
}

nlohmann::json summary_of(const TinyRun& run, const std::string& dir) {
  return nlohmann::json::parse(read_file(run.scratch() / (dir + "/summary.json")));
}

TEST(Train, LearnsAndLeavesAWholeRunDirectory) {
  const TinyRun run;
  const Outcome outcome = run.train("run",
                                    {"--train.steps=40", "--train.eval_every=30", "--run.save_every=5",
                                     "--run.keep=2", "--run.keep_every=12"},
                                    {.ranks = 2});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out,
              AllOf(HasSubstr("2 ranks of 1 thread on 1 node"), HasSubstr("1 of 2 ranks will sit out"),
                    HasSubstr("step 40/40"), HasSubstr("backward"), EndsWith("finished at step 40\n")));
  EXPECT_EQ(run.status("run"), "finished");
  EXPECT_THAT(run.checkpoints("run"),
              ElementsAre(EndsWith("012.h5"), EndsWith("024.h5"), EndsWith("036.h5"), EndsWith("040.h5")));

  const std::vector<std::string> loss = run.column("run", "loss");
  const std::vector<std::string> valid_loss = run.column("run", "valid_loss");
  ASSERT_EQ(loss.size(), 40);
  EXPECT_NEAR(std::stod(loss.front()), std::log(257), 0.2);
  EXPECT_LT(std::stod(valid_loss[39]), 2.5);
  EXPECT_LT(std::stod(valid_loss[39]), std::stod(valid_loss[29]));
  EXPECT_EQ(std::ranges::count(valid_loss, ""), 38);
  EXPECT_EQ(run.column("run", "tokens").back(), "28000");

  const nlohmann::json summary = summary_of(run, "run");
  EXPECT_GT(summary["tokens_per_s"], 0);
  EXPECT_GT(summary["peak_rss_bytes"], summary["memory"]["planned"]);
  EXPECT_EQ(summary["layout"]["ranks"], 2);
  EXPECT_EQ(run_lockstep({"inspect", run.scratch() / "run"}).status, 0);
}

TEST(Train, SaysWhenItEndsDuringItsWarmUp) {
  const TinyRun run;
  const auto says_so = HasSubstr("ends during its warm-up of 2 steps");
  EXPECT_THAT(run.train("short", {"--optimizer.warmup_steps=2", "--train.steps=2"}).out, says_so);
  EXPECT_THAT(run.train("long", {"--optimizer.warmup_steps=2", "--train.steps=3"}).out,
              AllOf(HasSubstr("finished"), ::testing::Not(says_so)));
}

TEST(Train, StartsFromMegatronsInitialWeights) {
  const TinyRun run;
  ASSERT_EQ(run.train("run", {"--run.stop_after=1"}).status, 0);  // whose rate is 0
  const Hdf5File file(run.checkpoints("run").at(0));
  const auto root_mean_square = [&](const std::string& name) {
    const std::vector<float> values = file.floats("weights/" + name);
    return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / values.size());
  };
  for (const char* name : {"embedding.tokens", "embedding.positions", "layers.0.attention.qkv.weight",
                           "layers.1.mlp.up.weight"}) {
    EXPECT_NEAR(root_mean_square(name), 0.02, 0.001) << name;
  }
  for (const char* name : {"layers.0.attention.out.weight", "layers.1.mlp.down.weight"})
    EXPECT_NEAR(root_mean_square(name), 0.01, 0.0005) << name;
  EXPECT_EQ(root_mean_square("layers.1.mlp.up.bias"), 0);
  EXPECT_EQ(root_mean_square("final_norm.weight"), 1);
  EXPECT_NE(file.floats("weights/layers.0.mlp.up.weight"), file.floats("weights/layers.1.mlp.up.weight"));
}

// By the kernel's high-water mark, so that a copy made while initialising, saving or loading would show.
// The system counts the peers' windows that a rank has read as the rank's own, so it judges only without
// them.
TEST(Train, AtStageThreeARankHoldsOnlyItsShare) {
  for (const bool shared : {false, true}) {
    const TinyRun run;
    const auto peak = [&](const std::string& layers, const std::string& steps) {
      const Outcome outcome =
          run.train(layers,
                    {"--model.layers=" + layers, "--train.steps=" + steps, "--model.hidden=192",
                     "--model.sequence=4", "--train.global_batch=2", "--train.eval_every=0", "--zero.stage=3",
                     shared ? "--run.shared_memory=true" : "--run.shared_memory=false"},
                    {.ranks = 4});
      EXPECT_EQ(outcome.status, 0) << outcome.err;
      return shared ? summary_of(run, layers)["peak_rss_bytes"].get<double>()
                    : static_cast<double>(outcome.peak_rss_bytes);
    };
    const double small = peak("2", "1");
    for (const char* steps : {"1", "2"}) {
      const double large = peak("42", steps);
      const double added = summary_of(run, "42")["parameters"].get<double>() -
                           summary_of(run, "2")["parameters"].get<double>();
      EXPECT_NEAR((large - small) / added, 16.0 / 4, 1) << "bytes a parameter, with " << steps << shared;
    }
  }
}

TEST(Train, SixteenBitsSaveTheMemoryThatThePlanSays) {
  const TinyRun run;
  const auto summary = [&](const std::string& precision) {
    const Outcome outcome =
        run.train(precision, {"--train.precision=" + precision, "--train.steps=1", "--train.eval_every=0",
                              "--model.layers=8", "--train.micro_batch=64", "--train.global_batch=64"});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return summary_of(run, precision);
  };
  const nlohmann::json wide = summary("fp32"), narrow = summary("bf16");
  const double planned = wide["memory"]["planned"];
  const double saved = planned - narrow["memory"]["planned"].get<double>();
  EXPECT_GT(saved, 0.35 * planned);
  EXPECT_NEAR(wide["peak_rss_bytes"].get<double>() - narrow["peak_rss_bytes"].get<double>(), saved,
              0.2 * saved);
}

TEST(Train, EveryExampleInputRuns) {
  const TinyRun run;
  for (const fs::path& input : fs::directory_iterator(LOCKSTEP_SOURCE_DIR "/inputs")) {
    std::vector<std::string> words = {"train",
                                      input,
                                      "--data.path=corpus",
                                      "--model.sequence=16",
                                      "--train.global_batch=12",
                                      "--train.steps=1",
                                      "--train.eval_batches=1"};
    if (read_file(input).find("family = convnet") != std::string::npos) {
      words = {"plan", input, "--ranks=2"};  // their images are not here; the convnet's tests make some up
    } else if (input.filename() == "dpo.ini") {
      words = {"plan", input, "--model.from", recorded_model("llama"),
               "--model.sequence=16"};  // nor its pairs
    } else if (input.filename() == "fine-tune.ini") {
      words.insert(words.end(), {"--model.from", recorded_model("llama"), "--train.epochs="});
    } else {
      words.insert(words.end(), {"--model.layers=1", "--model.hidden=48", "--model.head_size=4"});
    }
    if (input.filename() == "recipe.ini") {
      words.insert(words.end(), {"--data.train_path=", "--data.valid_path=", "--optimizer.warmup_steps=0",
                                 "--optimizer.cooldown_steps=1", "--train.micro_batch=4"});
    }
    const Outcome outcome = run_lockstep(words, {.directory = run.scratch().path()});
    EXPECT_EQ(outcome.status, 0) << input << outcome.err;
  }
}

TEST(Train, RanksShareTheCoresUnlessTold) {
  const TinyRun run;
  const std::string processor = std::to_string(sched_getcpu());
  const Launch launch{.ranks = 2, .directory = run.scratch().path(), .environment = {"OMP_NUM_THREADS=64"}};
  const Outcome outcome = Process({"env", "-u", "OMP_NUM_THREADS", "taskset", "-c", processor,
                                   LOCKSTEP_PROGRAM, "train", "tiny.ini", "--train.steps=1"},
                                  launch)
                              .wait();
  EXPECT_THAT(outcome.out, HasSubstr("2 ranks of 1 thread ")) << outcome.err;
}

TEST(BadInput, IsRefusedOnceAndBeforeAnythingIsWritten) {
  const TinyRun run;
  const auto refused = [&](const std::vector<std::string>& overrides,
                           const ::testing::Matcher<std::string>& message) {
    expect_one_error(run.train("run", overrides, {.ranks = 2}), 2, message);
    EXPECT_FALSE(fs::exists(run.scratch() / "run"));
  };
  refused({"--model.hiden=64"}, AllOf(HasSubstr("model.hiden"), HasSubstr("model.hidden")));
  refused({"--model.hidden=64"}, HasSubstr("tiny.ini:4: model.heads = 3 does not divide"));
  refused({"--zero.stage=4"}, HasSubstr("zero.stage = 4"));
  refused({"--data.path=absent"}, HasSubstr("data.path = absent"));
  refused({"--model.sequence=100000"}, HasSubstr("use more data or a shorter sequence"));
  refused(
      {"--model.layers=1000", "--model.hidden=49152"},
      AllOf(HasSubstr("model.hidden = 49152"), HasSubstr("29.0 T parameters"), HasSubstr("is available; ")));
  fs::resize_file(run.scratch() / "corpus.bin", 1000);
  refused({}, AllOf(HasSubstr("tiny.ini:8: data.path = corpus"), HasSubstr("corpus.bin")));
}

TEST(BadInput, ATokenBeyondTheVocabularyOnOneRankEndsAll) {
  const TinyRun run;
  std::string ids = read_file(run.scratch() / "corpus.bin");
  ids.replace(2000, 2, "\x39\x30");
  run.scratch().write("corpus.bin", ids);
  for (const char* checksums : {"corpus.json", "corpus.sums"}) fs::remove(run.scratch() / checksums);
  expect_one_error(
      run.train("run", {"--train.steps=100", "--zero.stage=3", "--model.vocabulary=257"}, {.ranks = 3}), 2,
      AllOf(HasSubstr("corpus.bin"), HasSubstr("12345")));
  EXPECT_EQ(run.status("run"), "failed");
  EXPECT_THAT(run.checkpoints("run"), ElementsAre(EndsWith("0" + run.column("run", "step").back() + ".h5")));
}

TEST(BadInput, ADivergedRunNamesTheTensorAndKeepsItsCheckpoint) {
  const TinyRun run;
  // Each update multiplies the weights by -1e4.
  const Outcome outcome = run.train("run",
                                    {"--optimizer.lr=100", "--optimizer.weight_decay=100", "--train.steps=30",
                                     "--train.eval_every=0", "--run.save_every=1"},
                                    {.ranks = 2});
  EXPECT_EQ(outcome.status, 1);
  const std::string error = outcome.err.substr(outcome.err.find("lockstep: error"));
  EXPECT_EQ(error.rfind("lockstep: "), 0);
  EXPECT_THAT(error, AllOf(HasSubstr("the gradient of "), HasSubstr(" is not finite"),
                           HasSubstr("as in the 7 steps before"), HasSubstr("lower optimizer.lr")));
  EXPECT_EQ(run.status("run"), "failed");
  const std::string healthy = fs::path(run.checkpoints("run").front()).filename();
  EXPECT_THAT(error, HasSubstr("lockstep branch run/checkpoints/" + healthy));
  EXPECT_LT(std::stod(run.column("run", "loss").at(std::stoi(healthy.substr(5)))), 6);
  EXPECT_EQ(run_lockstep({"inspect", run.scratch() / "run"}).status, 0);
}

}  // namespace
}  // namespace lockstep::testing
