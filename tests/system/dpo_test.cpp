// Preference tuning, as a user runs it.
#include <fmt/core.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <numbers>

#include "core/file.hpp"
#include "core/random.hpp"
#include "support/matrices.hpp"
#include "support/model_files.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

// The tiny run, with its dropout, on 60 pairs.
class Dpo : public ::testing::Test {
 protected:
  Dpo() { prepare("pairs", made_up_pairs(1)); }

  static json made_up_pairs(Index seed) {
    json pairs;
    for (Index pair = 0; pair < 60; ++pair) {
      const auto text = [&](std::string_view letters, Index most) {
        const RandomKey key = RandomKey(seed).at(pair).at(letters);
        std::string made;
        for (Index at = 0; at <= static_cast<Index>(key.bits() % most); ++at)
          made += letters[key.at(at).bits() % letters.size()];
        return made;
      };
      pairs.push_back(
          {{"prompt", text("pq ", 6)}, {"chosen", text("abc", 28)}, {"rejected", text("cxyz", 28)}});
    }
    return pairs;
  }

  Outcome lockstep(const Words& words, int ranks = 0) const {
    return run_lockstep(words, {.ranks = ranks, .directory = run_.scratch().path()});
  }
  void prepare(const std::string& prefix, const json& pairs) const {
    const Outcome outcome =
        lockstep({"prepare", run_.scratch().write("records", pairs.dump()), "-o", prefix});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }
  Outcome attempt(const std::string& dir, const Words& words, int ranks = 0) const {
    return run_.train(dir, kDpo + words, {.ranks = ranks});
  }
  std::string train(const std::string& dir, const Words& words = {}, int ranks = 0) const {
    const Outcome outcome = attempt(dir, words, ranks);
    EXPECT_EQ(outcome.status, 0) << dir << ": " << outcome.err;
    return outcome.out;
  }
  std::string refusal(const std::string& dir, const Words& words) const {
    const Outcome outcome = attempt(dir, words);
    EXPECT_EQ(outcome.status, 2) << outcome.out;
    return outcome.err;
  }
  double value(const std::string& dir, const std::string& column, Index step) const {
    return std::stod(run_.column(dir, column).at(step - 1));
  }
  void expect_same(const std::string& dir, const std::string& other) const {
    EXPECT_EQ(run_.difference(dir, other), "") << other;
    for (const char* name : {"margin", "accuracy", "chosen_logp", "valid_margin", "valid_rejected_logp"})
      EXPECT_EQ(run_.column(dir, name), run_.column(other, name)) << other << ", " << name;
  }
  // The reference is the initial weights bit for bit, and the pairs can be told apart.
  void expect_learning(const std::string& dir) const {
    EXPECT_EQ(value(dir, "margin", 1), 0) << dir;
    EXPECT_FLOAT_EQ(value(dir, "loss", 1), std::numbers::ln2) << dir;
    EXPECT_GT(value(dir, "valid_margin", 4), 0) << dir;
    EXPECT_GT(value(dir, "valid_accuracy", 4), 0.7) << dir;
  }

  inline static const Words kDpo = {"--train.objective=dpo", "--data.path=pairs", "--train.steps=4"};
  const TinyRun run_;
};

// `tools/reference trl` recorded them. Each step takes all four samples, so their order does not matter.
// The loss's tolerance is that of fp32's own noise, so it takes the kernels that every machine has.
TEST_F(Dpo, FollowsTrlForTenSteps) {
  const fs::path recorded = LOCKSTEP_SOURCE_DIR "/tests/data/trl";
  const json trl = json::parse(read_file(recorded / "steps.json"));
  prepare("few", trl["pairs"]);
  const Outcome outcome =
      lockstep({"train", run_.scratch().write("trl.ini", trl["input"].get<std::string>()), "--run.dir=run",
                "--model.from=" + recorded_model("llama").string(), "--data.train_path=few",
                "--train.global_batch=4", "--train.micro_batch=2", "--run.instruction_set=portable"},
               2);
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("9 pairs packed into 4 samples"));
  ASSERT_EQ(trl["metrics"].size(), 6);
  for (const auto& [name, expected] : trl["metrics"].items()) {
    std::vector<double> actual;
    for (Index step = 1; step <= 10; ++step) actual.push_back(value("run", name, step));
    EXPECT_LT(relative_error(actual, expected.get<std::vector<double>>()), name == "loss" ? 5e-7 : 2e-6)
        << name;
  }
  ASSERT_EQ(lockstep({"export", "run", "--output", "tuned", "--precision", "fp32"}).status, 0);
  const RawTensors ours = read_weights(run_.scratch() / "tuned");
  const RawTensors theirs = read_tensors(recorded / "final.safetensors");
  ASSERT_EQ(ours.size(), theirs.size());
  for (const auto& [name, weight] : theirs)
    EXPECT_LT(relative_error(ours.at(name).floats(), weight.floats()), 2e-5) << name;
}

TEST_F(Dpo, HasTheSameBitsOnAnyLayoutAndAfterAStop) {
  // Beside the program, since /tmp may be kept in memory.
  const std::string disk = fs::canonical(LOCKSTEP_PROGRAM).parent_path();
  const Words offload = {"--zero.stage=3", "--zero.offload=nvme", "--zero.offload_path=" + disk};
  for (const std::string precision : {"fp32", "bf16"}) {
    const Words common = {"--train.precision=" + precision};
    EXPECT_THAT(train(precision, common),
                AllOf(HasSubstr("  margin 0.0000  accuracy "), HasSubstr(", margin ")));
    expect_learning(precision);
    const std::string dir = precision + "-broken";
    train(dir, common + Words{"--zero.stage=2", "--train.recompute=full", "--run.stop_after=1"}, 3);
    train(dir, common + offload + Words{"--run.stop_after=3"}, 2);
    train(dir, common + Words{"--zero.stage=0"}, 2);
    expect_same(precision, dir);
  }
}

TEST_F(Dpo, HasTheSameBitsOnAnyTensorSizeThatDivides) {
  const Words model = {"--model.heads=4", "--model.head_size=8", "--train.precision=bf16", "--train.steps=2"};
  train("one", model);
  train("mesh", model + Words{"--parallel.tensor=2", "--parallel.pipeline=2"}, 4);
  EXPECT_EQ(run_.difference("one", "mesh"), "");
}

// Ten samples together have several chunks of logits, and two have one.
TEST_F(Dpo, IsTheSameInOtherChunksSplitsAndKernels) {
  const Words smooth = {"--optimizer.type=sgd", "--optimizer.lr=0.1"};
  train("whole", smooth);
  const std::vector<std::pair<int, Words>> layouts = {
      {0, {"--train.micro_batch=10"}},
      {4, {"--parallel.tensor=2", "--parallel.pipeline=2"}},
      {2, {"--parallel.tensor=2", "--train.micro_batch=10", "--model.dropout=0"}},
      {2, {"--gpu=rehearse"}}};
  for (std::size_t i = 0; i < layouts.size(); ++i) {
    const std::string dir = std::to_string(i);
    train(dir, smooth + layouts[i].second, layouts[i].first);
    expect_learning(dir);
    EXPECT_LT(run_.distance("whole", dir), 2e-5) << fmt::to_string(fmt::join(layouts[i].second, " "));
  }
  train("fp16", smooth + Words{"--train.precision=fp16", "--train.loss_scale=1024"});
  EXPECT_LT(run_.distance("whole", "fp16"), 1e-2);
}

// A frozen table needs no second pass over the logits.
TEST_F(Dpo, TrainsPartOfAModel) {
  for (const std::string part : {"--model.freeze=embedding,layers.0", "--lora.rank=3"}) {
    const std::string dir = part.substr(2, 4);
    const Words words = {part, "--train.micro_batch=5", "--optimizer.lr=1e-2"};
    train(dir + "-whole", words);
    expect_learning(dir + "-whole");
    train(dir, words + Words{"--zero.stage=3", "--run.stop_after=2"}, 2);
    train(dir, words);
    expect_same(dir + "-whole", dir);
  }
}

// A job that is out of time still does one batch.
TEST_F(Dpo, TheReferencePassPausesAndGoesOnWithTheSameWeightsOnly) {
  const auto hurry = [&](int ranks) {
    return run_.train("run", kDpo, {.ranks = ranks, .environment = {"LOCKSTEP_TIME_LIMIT=0"}}).out;
  };
  train("whole");
  EXPECT_THAT(hurry(2), AllOf(HasSubstr("reference 10/"), HasSubstr("paused at step 0")));
  EXPECT_EQ(run_.status("run"), "paused");
  EXPECT_THAT(hurry(3), AllOf(HasSubstr("has done 10"), HasSubstr("reference 20/")));
  fs::copy(run_.scratch() / "run", run_.scratch() / "other", fs::copy_options::recursive);
  EXPECT_THAT(train("run"), AllOf(HasSubstr("has done 20"), Not(HasSubstr("computed anew"))));
  expect_same("whole", "run");

  EXPECT_THAT(train("other", {"--train.seed=5"}), HasSubstr("computed anew"));
  expect_learning("other");
}

TEST_F(Dpo, KeepsItsReferenceWhenExtendedOrBranched) {
  const Words constant = {"--optimizer.schedule=constant"};
  train("whole", constant);
  train("run", constant + Words{"--train.steps=1", "--train.eval_every=0"});
  const Words branch = constant + Words{"--run.resume_from=" + run_.checkpoints("run").back()};
  train("branch", branch + Words{"--run.stop_after=2"});
  EXPECT_THAT(train("run", constant), Not(HasSubstr("are the reference")));
  expect_same("whole", "run");

  fs::remove(run_.scratch() / "run/reference.logp");
  train("branch", branch);
  EXPECT_EQ(run_.column("branch", "valid_margin").back(), run_.column("whole", "valid_margin").back());
  EXPECT_THAT(refusal("second", branch), HasSubstr("needs its run's reference.logp"));
  train("reseeded", {"--train.seed=5", "--train.steps=1"});
  fs::copy(run_.scratch() / "reseeded/reference.logp", run_.scratch() / "run");
  EXPECT_THAT(refusal("run", constant + Words{"--train.steps=5"}), HasSubstr("another run's"));
}

TEST_F(Dpo, GoesOnOnlyWithPairsThatItsReferenceHasScored) {
  prepare("more", made_up_pairs(2));
  prepare("new", made_up_pairs(3));
  // The weights never move, so a pair with another's reference would show as a margin.
  const Words still = {"--optimizer.lr=0", "--run.allow_changes=data.path,data.split"};
  train("run", still + Words{"--data.path=1 pairs 1 more", "--run.stop_after=2"});
  for (const Words& change : {Words{"--data.path=1 pairs 1 new"}, Words{"--data.split=7,3,0"}})
    EXPECT_THAT(refusal("run", still + change), HasSubstr("DPO's reference, have not scored"));
  train("run", still + Words{"--data.path=more"});
  EXPECT_EQ(run_.column("run", "margin"), Words(4, "0"));
  EXPECT_EQ(value("run", "valid_margin", 4), 0);
}

TEST_F(Dpo, AndPairsNeedEachOther) {
  EXPECT_THAT(refusal("run", {"--data.path=1 pairs 1 corpus"}),
              HasSubstr("train.objective = dpo needs pairs, and corpus of data.path has none"));
  EXPECT_THAT(refusal("run", {"--train.objective=next-token"}),
              HasSubstr("would learn the rejected replies"));
  EXPECT_THAT(lockstep({"inspect", "pairs"}).out, HasSubstr("60, for train.objective = dpo"));
}

TEST_F(Dpo, EvalScoresPairsAsTheRunDoes) {
  const Words whole_sets = {"--data.path=", "--data.train_path=pairs", "--data.valid_path=pairs",
                            "--train.eval_batches=9"};
  run_.scratch().write("tiny.ini",
                       "[model]\nlayers=1\nhidden=16\nheads=2\nsequence=70\n[optimizer]\nlr=1e-2\n");
  train("run", whole_sets);
  const Outcome outcome = lockstep({"eval", "run", "--data", "pairs", "--json"}, 2);
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const json result = json::parse(outcome.out);
  EXPECT_EQ(result["pairs"], 60);
  for (const std::string name : {"chosen_logp", "rejected_logp"})
    EXPECT_NEAR(result[name].get<double>() / value("run", "valid_" + name, 4), 1, 1e-6);
  EXPECT_THAT(lockstep({"eval", "run", "--data", "corpus"}).out, HasSubstr("perplexity"));
}

}  // namespace
}  // namespace lockstep::testing
