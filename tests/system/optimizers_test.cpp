#include <gmock/gmock.h>

#include <algorithm>

#include "support/hdf5_file.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

struct OptimizerCase {
  std::string name;
  Words settings;
  Words moments;
};

class Optimizer : public ::testing::TestWithParam<OptimizerCase> {
 protected:
  void train(const std::string& dir, const Words& layout, const Launch& launch = {}) const {
    const Words shorter = {"--train.steps=5", "--train.eval_every=0", "--model.sequence=16"};
    const Outcome outcome = run.train(dir, shorter + GetParam().settings + layout, launch);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }

  TinyRun run;
};

INSTANTIATE_TEST_SUITE_P(
    , Optimizer,
    ::testing::Values(
        OptimizerCase{"adam", {"--optimizer.type=adam"}, {"first_moment", "second_moment"}},
        OptimizerCase{"sgd", {"--optimizer.type=sgd", "--train.precision=bf16"}, {"velocity"}},
        OptimizerCase{"plain_sgd", {"--optimizer.type=sgd", "--optimizer.momentum=0"}, {}},
        OptimizerCase{"adagrad", {"--optimizer.type=adagrad", "--train.precision=fp16"}, {"sum_of_squares"}},
        OptimizerCase{"lion", {"--optimizer.type=lion"}, {"first_moment"}},
        OptimizerCase{"lamb", {"--optimizer.type=lamb"}, {"first_moment", "second_moment"}},
        OptimizerCase{
            "muon",
            {"--optimizer.type=muon", "--train.precision=fp16", "--optimizer.lr_factors=layers.1=2"},
            {"first_moment", "momentum", "second_moment"}},
        OptimizerCase{"muon_bf16",
                      {"--optimizer.type=muon", "--train.precision=bf16", "--train.global_batch=4",
                       "--model.family=llama", "--model.freeze=layers.0.mlp"},
                      {"first_moment", "momentum", "second_moment"}},
        // In one round, the gradient's sums are only a loan.
        OptimizerCase{"lamb_bf16",
                      {"--optimizer.type=lamb", "--train.precision=bf16", "--train.global_batch=4"},
                      {"first_moment", "second_moment"}}),
    [](const auto& test) { return test.param.name; });

TEST_P(Optimizer, HasTheSameBitsAcrossLayoutsAndStops) {
  train("unbroken", {});
  train("broken", {"--zero.stage=3", "--run.stop_after=2"}, {.ranks = 3});
  train("broken", {"--zero.stage=0", "--run.stop_after=3"}, {.ranks = 2});
  train("broken", {"--zero.stage=2", "--run.stop_after=4"}, {.ranks = 2, .threads = 2});
  train("broken", {"--zero.stage=1"}, {.threads = 3});
  EXPECT_EQ(run.difference("unbroken", "broken"), "");
  const Words rates = run.column("unbroken", "lr");
  EXPECT_EQ(std::ranges::adjacent_find(rates), rates.end()) << "a step was skipped";
  EXPECT_EQ(Hdf5File(run.checkpoints("broken").back()).names_in("optimizer"), GetParam().moments);
}

// A part of a tensor has another ratio of norms than the whole, and a copy must not count twice.
TEST(Lamb, TakesTheNormsOfWholeTensorsOnAMesh) {
  const TinyRun run;
  const Words lamb = {"--optimizer.type=lamb", "--optimizer.lr=0.1", "--optimizer.epsilon=1e-5",
                      "--model.heads=2",       "--train.steps=3",    "--model.sequence=16"};
  ASSERT_EQ(run.train("one", lamb).status, 0);
  const Outcome outcome =
      run.train("mesh", lamb + Words{"--parallel.tensor=2", "--parallel.pipeline=2"}, {.ranks = 4});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_LT(run.distance("one", "mesh"), 1e-5);
}

// A part of a matrix has another direction than the whole. The tensor ranks' shares are uneven.
TEST(Muon, TakesWholeMatricesOnAMesh) {
  const TinyRun run;
  for (const Words& more : {Words{"--train.z_loss=0.01"}, Words{"--lora.rank=3"}}) {
    const Words muon = Words{"--optimizer.type=muon", "--optimizer.lr=0.03", "--optimizer.epsilon=1e-5",
                             "--train.steps=3",       "--model.sequence=16", "--model.tied=false"} +
                       more;
    const auto train = [&](const std::string& dir, const Words& layout, int ranks) {
      const Outcome outcome = run.train(dir + more[0], muon + layout, {.ranks = ranks});
      EXPECT_EQ(outcome.status, 0) << outcome.err;
      return dir + more[0];
    };
    const std::string mesh = train("mesh", {"--parallel.tensor=2", "--parallel.pipeline=2"}, 4);
    EXPECT_LT(run.distance(train("one", {}, 0), mesh), 1e-5);
    EXPECT_EQ(run.difference(mesh, train("replicas", {"--parallel.tensor=2", "--zero.stage=3"}, 6)), "");
  }
}

TEST(ZLoss, ChangesTheGradientAndNoReportedLoss) {
  const TinyRun run;
  const Words first_step = {"--train.steps=1", "--model.sequence=16"};  // whose learning rate is 0
  ASSERT_EQ(run.train("plain", first_step).status, 0);
  ASSERT_EQ(run.train("z", first_step + Words{"--train.z_loss=1"}).status, 0);
  const auto ratio = [&](const char* name) {
    return std::stod(run.column("z", name).back()) / std::stod(run.column("plain", name).back());
  };
  EXPECT_NEAR(ratio("loss"), 1, 1e-6);
  EXPECT_NEAR(ratio("valid_loss"), 1, 1e-6);
  EXPECT_GT(ratio("grad_norm"), 1.05);
}

TEST(Optimizers, ARunChangesOnlyToOneWithTheSameMoments) {
  const TinyRun run;
  ASSERT_EQ(run.train("run", {"--run.stop_after=1"}).status, 0);
  const Words allowed = {"--run.allow_changes=optimizer.type", "--run.stop_after=2"};
  const Outcome refused = run.train("run", allowed + Words{"--optimizer.type=sgd"});
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.err, AllOf(HasSubstr("optimizer.type = sgd, but the checkpoint has adamw"),
                                 HasSubstr("model.from")));
  EXPECT_EQ(run.train("anew", {"--optimizer.type=sgd", "--model.from=run", "--run.stop_after=1"}).status, 0);
  EXPECT_THAT(run.train("run", allowed + Words{"--optimizer.type=lamb"}).out,
              HasSubstr("optimizer.type changes from adamw to lamb"));
}

}  // namespace
}  // namespace lockstep::testing
