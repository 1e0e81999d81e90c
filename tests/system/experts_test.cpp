// Mixtures of experts on every layout. families_test.cpp has the published forms.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "core/file.hpp"
#include "support/hdf5_file.hpp"
#include "support/model_files.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;

class Experts : public ::testing::Test {
 protected:
  void train(const std::string& dir, const Words& words, int ranks = 0, int threads = 1) const {
    const Words usual = {"--model.experts=6", "--model.expert_hidden=83", "--model.sequence=23",
                         "--train.steps=3",   "--run.log_every=1",        "--train.router_z_loss=1e-3"};
    const Outcome outcome = run_.train(dir, usual + words, {.ranks = ranks, .threads = threads});
    ASSERT_EQ(outcome.status, 0) << dir << ": " << outcome.err;
  }
  Outcome lockstep(const Words& words, int ranks = 0) const {
    return run_lockstep(words + Words{"--json"}, {.ranks = ranks, .directory = run_.scratch().path()});
  }
  nlohmann::json ask(const Words& words, int ranks = 0) const {
    const Outcome outcome = lockstep(words, ranks);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return nlohmann::json::parse(outcome.out);
  }
  std::string file(const std::string& name) const { return read_file(run_.scratch() / name); }
  void expect_same(const std::string& dir, const std::string& other) const {
    EXPECT_EQ(run_.difference(dir, other), "") << other;
    EXPECT_EQ(file(dir + "/experts.csv"), file(other + "/experts.csv")) << other;
  }

  static constexpr int kBalanceLoss = 2;
  static constexpr int kFirstCount = 4;
  // The rows of experts.csv.
  std::vector<std::vector<double>> loads(const std::string& dir) const {
    std::istringstream lines(file(dir + "/experts.csv"));
    std::vector<std::vector<double>> rows;
    for (std::string line; std::getline(lines, line);) {
      if (!line.starts_with("step")) rows.push_back(nlohmann::json::parse('[' + line + ']'));
    }
    return rows;
  }

  TinyRun run_;
};

TEST_F(Experts, KeepTheirBitsOnEveryLayoutAndOverRestarts) {
  const Words model = {"--model.tied=false", "--model.balance_bias=true", "--train.balance_loss=0.1",
                       "--train.precision=bf16"};
  train("one", model + Words{"--zero.stage=0"});
  train("sharded", model + Words{"--zero.stage=3", "--train.recompute=full"}, 3, 3);
  expect_same("one", "sharded");
  train("piped", model + Words{"--parallel.pipeline=2", "--zero.stage=0"}, 4);
  expect_same("one", "piped");
  train("resumed", model + Words{"--run.stop_after=1"}, 2);
  train("resumed", model + Words{"--zero.stage=3", "--zero.offload=nvme", "--zero.offload_path=."}, 0, 2);
  expect_same("one", "resumed");
}

// Five micro-batches leave some ranks without one in a round, and six experts do not divide among four.
TEST_F(Experts, KeepTheirBitsAtEveryExpertSize) {
  const Words model = {"--model.tied=false", "--model.balance_bias=true", "--model.biases=all",
                       "--train.precision=bf16", "--optimizer.type=muon"};
  train("one", model);
  const Words offload = {"--zero.stage=3", "--zero.offload=nvme", "--zero.offload_path=."};
  const std::vector<std::pair<Words, int>> layouts = {
      {{"--parallel.expert=4", "--zero.stage=3", "--train.recompute=full"}, 4},
      {{"--parallel.expert=3", "--zero.stage=3", "--run.shared_memory=false"}, 3},
      {{"--parallel.expert=2", "--parallel.pipeline=2"}, 4},
      {Words{"--parallel.expert=2", "--run.shared_memory=false"} + offload, 4}};
  for (int number = 0; const auto& [layout, ranks] : layouts) {
    const std::string dir = "divided-" + std::to_string(number++);
    train(dir, model + layout, ranks);
    expect_same("one", dir);
  }
  train("resumed", model + Words{"--run.stop_after=1", "--parallel.expert=2", "--zero.stage=0"}, 2);
  train("resumed", model + Words{"--run.stop_after=2", "--parallel.expert=2", "--zero.stage=0"}, 4);
  train("resumed", model + Words{"--parallel.expert=3"}, 3);
  expect_same("one", "resumed");
}

TEST_F(Experts, HaveAnAllToAllInThePlan) {
  const auto plan = [&](const std::string& size) {
    return ask({"plan", "tiny.ini", "--ranks=4", "--ranks-per-node=2", "--model.experts=8",
                "--parallel.expert=" + size});
  };
  const nlohmann::json whole = plan("1"), divided = plan("4");
  EXPECT_EQ(whole["traffic_bytes_per_node"]["all_to_all"], 0);
  EXPECT_GT(divided["traffic_bytes_per_node"]["all_to_all"], 0);
  EXPECT_GT(divided["estimated_phase_seconds"]["expert"], 0);
  EXPECT_LT(divided["memory"]["weights"], whole["memory"]["weights"].get<double>() / 2);
}

TEST_F(Experts, InMxfp4AreReadAsTransformersReadsThem) {
  const std::filesystem::path packed = recorded_model("gpt_oss-mxfp4");
  const Outcome outcome =
      run_lockstep({"export", packed.string(), "--output=plain"}, {.directory = run_.scratch().path()});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const RawTensors exported = read_tensors(run_.scratch() / "plain/model.safetensors");
  const RawTensors expected = read_tensors(packed / "unpacked.safetensors");
  ASSERT_EQ(expected.size(), 2);
  for (const auto& [name, tensor] : expected) EXPECT_EQ(exported.at(name).floats(), tensor.floats()) << name;
}

// Equal logits send every token to the first expert, until the router has learned.
TEST_F(Experts, OneMayGetEveryTokenAndTheOthersNone) {
  const Words model = {"--model.init_std=0", "--model.experts_per_token=1", "--model.norm_placement=both"};
  train("one", model);
  EXPECT_THAT(loads("one").front(), ::testing::ElementsAre(1, 0, 1, ::testing::_, 230, 0, 0, 0, 0, 0));
  train("three", model + Words{"--zero.stage=3"}, 3, 2);
  expect_same("one", "three");
  train("divided", model + Words{"--parallel.expert=3"}, 3);
  expect_same("one", "divided");
}

TEST_F(Experts, ThatAreOftenIdleRepeatNoStep) {
  train("run", {"--model.experts=60", "--model.expert_hidden=8", "--train.global_batch=2", "--train.steps=20",
                "--train.eval_every=0"});
  EXPECT_THAT(loads("run").back(), ::testing::Contains(0));
  // The first has no grids yet.
  EXPECT_EQ(nlohmann::json::parse(file("run/summary.json")).at("steps_repeated"), 1);
}

TEST_F(Experts, AreDividedAmongTensorRanks) {
  const Words model = {"--model.norm_placement=both", "--model.expert_layers=0,1",
                       "--model.router=sigmoid",      "--model.balance_bias=true",
                       "--train.balance_loss=0.1",    "--optimizer.epsilon=1e-4"};
  train("one", model);
  train("split", model + Words{"--parallel.tensor=3", "--train.recompute=full"}, 3);
  EXPECT_LT(run_.distance("one", "split"), 1e-4);
  EXPECT_EQ(loads("one").front().at(kFirstCount), loads("split").front().at(kFirstCount));
}

TEST_F(Experts, EitherWayOfBalancingEvensOutTheLoad) {
  const auto busiest = [&](const std::string& dir, const Words& words) {
    train(dir, words + Words{"--train.steps=30", "--train.eval_every=0", "--model.layers=1",
                             "--model.expert_hidden=8"});
    const std::vector<double> last = loads(dir).back();
    return *std::max_element(last.begin() + kFirstCount, last.end());
  };
  const double unbalanced = busiest("none", {"--train.balance_loss=0"});
  EXPECT_LT(busiest("loss", {"--train.balance_loss=0.1"}), 0.8 * unbalanced);
  EXPECT_NEAR(loads("loss").back().at(kBalanceLoss), 2, 0.1);
  EXPECT_LT(busiest("bias", {"--model.balance_bias=true", "--train.balance_rate=0.01"}), 0.8 * unbalanced);
}

TEST_F(Experts, ABiasMovesAgainstItsExpertsExcessAndIsNoPartOfTheNorm) {
  train("run", {"--model.balance_bias=true", "--train.balance_rate=0.25", "--train.steps=1"});
  const std::vector<double> load = loads("run").back();
  std::vector<float> expected;
  for (const double count : std::span(load).subspan(kFirstCount))
    expected.push_back(count > 460.0 / 6 ? -0.25F : 0.25F);
  EXPECT_EQ(Hdf5File(run_.checkpoints("run").back()).floats("weights/layers.1.mlp.router.balance"), expected);
  train("plain", {"--train.balance_loss=0", "--train.steps=1"});
  EXPECT_EQ(run_.column("run", "grad_norm"), run_.column("plain", "grad_norm"));
}

TEST_F(Experts, TakeAdaptersThatAnExportMerges) {
  run_.scratch().write(
      "tiny.ini",
      "[lora]\nrank = 2\ndropout = 0.1\n[model]\nsequence = 19\n[data]\npath = corpus\n"
      "[train]\nsteps = 3\nglobal_batch = 3\neval_every = 0\n[optimizer]\nlr = 0.03\nepsilon = 1e-3\n");
  for (const std::string name : {"mixtral", "granitemoe"}) {
    const Words from = {"--model.from=" + recorded_model(name).string(), "--data.split=1"};
    ASSERT_EQ(run_.train(name, from).status, 0);
    ASSERT_EQ(
        run_.train(name + "-sharded", from + Words{"--zero.stage=3", "--parallel.expert=2"}, {.ranks = 2})
            .status,
        0);
    expect_same(name, name + "-sharded");
    ASSERT_EQ(run_.train(name + "-split", from + Words{"--parallel.tensor=2"}, {.ranks = 2}).status, 0);
    EXPECT_LT(run_.distance(name, name + "-split"), 1e-4);
    ASSERT_EQ(
        run_.train(name + "-both", from + Words{"--parallel.tensor=2", "--parallel.expert=2"}, {.ranks = 4})
            .status,
        0);
    expect_same(name + "-split", name + "-both");
    EXPECT_THAT(Hdf5File(run_.checkpoints(name).back()).floats("weights/layers.0.mlp.experts.2.up.lora_b"),
                ::testing::Each(::testing::Ne(0)));
    const Outcome exported =
        run_lockstep({"export", name, "--output=" + name + "-merged", "--precision=fp32"},
                     {.directory = run_.scratch().path()});
    ASSERT_EQ(exported.status, 0) << exported.err;
    EXPECT_EQ(ask({"eval", name + "-merged", "--data=corpus", "--sequence=19"}),
              ask({"eval", name, "--data=corpus"}));
  }
}

TEST_F(Experts, HaveNoAdaptersForPeftThatItCouldNotLoad) {
  run_.scratch().write("tiny.ini",
                       "[lora]\nrank = 2\n[model]\nsequence = 19\n[data]\npath = corpus\n"
                       "[train]\nsteps = 1\neval_every = 0\n[optimizer]\nlr = 0.03\n");
  for (const auto& [name, targets, message] :
       {std::array{"mixtral", "up", "only one of the experts' gate and up"},
        std::array{"granitemoe", "all", "lora.targets = qkv,out"}}) {
    const Words words = {"--model.from=" + recorded_model(name).string(),
                         std::string("--lora.targets=") + targets};
    ASSERT_EQ(run_.train(name, words).status, 0);
    const Outcome outcome =
        run_lockstep({"export", name, "--adapter", "--output=adapter"}, {.directory = run_.scratch().path()});
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }
}

TEST_F(Experts, ThatGetNoTokensAreReportedOnce) {
  const Outcome outcome =
      run_.train("run", {"--model.experts=6", "--model.init_std=0", "--model.freeze=*.router",
                         "--train.steps=102", "--run.log_every=1", "--train.eval_every=0"});
  const std::string log = outcome.out + outcome.err;
  EXPECT_THAT(log, HasSubstr("at step 100, 4 of the 6 experts of layer 0 get under a tenth"));
  EXPECT_THAT(log, ::testing::Not(HasSubstr("at step 101, 4")));
}

TEST_F(Experts, DecodeAlikeWhenQuantisedOnAnyRanks) {
  train("run", {"--model.family=mixtral", "--model.hidden=96", "--model.expert_hidden=64", "--train.steps=30",
                "--train.eval_every=0"});
  const Words generate = {"generate", "run", "--prompt=the que", "--tokens=3"};
  const nlohmann::json exact = ask(generate);
  const nlohmann::json quantised = ask(generate + Words{"--weights=q8_0", "--logprobs=1"});
  EXPECT_EQ(quantised.at("ids"), exact.at("ids"));
  EXPECT_EQ(ask(generate + Words{"--weights=q8_0", "--logprobs=1"}, 3).at("logprobs"),
            quantised.at("logprobs"));
}

TEST_F(Experts, RefuseWhatDoesNotGoTogether) {
  for (const auto& [words, message] : std::vector<std::pair<Words, std::string>>{
           {{"--model.experts_per_token=2"}, "model.experts_per_token"},
           {{"--model.experts=2", "--model.experts_per_token=3"}, "is more than model.experts = 2"},
           {{"--parallel.expert=2"}, "needs a model with experts"},
           {{"--model.experts=2", "--parallel.expert=3"}, "is more than model.experts = 2"},
           {{"--model.experts=2", "--parallel.expert=2"}, "does not divide the 1 data-parallel rank"},
           {{"--model.experts=2", "--parallel.expert=2", "--zero.shard_ranks=1"},
            "whose ranks are the shard group"},
           {{"--model.experts=2", "--model.expert_layers=0"}, "gives no layer experts"},
           {{"--model.experts=2", "--train.balance_over=model", "--parallel.pipeline=2"},
            "no stage of a pipeline"}}) {
    const Outcome outcome = run_.train("refused", words);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }
}

}  // namespace
}  // namespace lockstep::testing
