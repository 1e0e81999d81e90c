// LoRA beside peft, whose values `tools/reference peft` wrote, and on every layout.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "support/dataset_files.hpp"
#include "support/matrices.hpp"
#include "support/model_files.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

class Lora : public ::testing::Test {
 protected:
  Lora() {
    run_.scratch().write("tiny.ini", R"([model]
sequence = 19
[lora]
rank = 3
alpha = 5
[data]
path = corpus
split = 1
[train]
steps = 4
global_batch = 3
eval_every = 0
[optimizer]
lr = 3e-3
schedule = constant
warmup_steps = 0
beta1 = 0.9
beta2 = 0.999
epsilon = 1e-3
weight_decay = 0.1
clip = 1
)");
  }

  fs::path path(const std::string& name) const { return run_.scratch() / name; }
  void train(const std::string& dir, const Words& words, int ranks = 0) const {
    const Outcome outcome = run_.train(dir, words, {.ranks = ranks, .threads = 1});
    ASSERT_EQ(outcome.status, 0) << dir << ": " << outcome.err;
  }
  Outcome lockstep(const Words& words) const { return run_lockstep(words, {.directory = path("")}); }
  double loss_of(const std::string& model, const std::string& data) const {
    const Outcome outcome =
        lockstep({"eval", model, "--data=" + data, "--sequence=19", "--precision=fp32", "--json"});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return nlohmann::json::parse(outcome.out).at("loss");
  }

  TinyRun run_;
};

TEST_F(Lora, TenStepsFollowPeftAndAdaptersGoBothWays) {
  for (const auto& [name, keys] : std::vector<std::pair<std::string, Words>>{
           {"llama", {}},
           {"gpt2", {}},
           {"qwen3_5_text", {}},
           {"phi3", {"--lora.targets=qkv,gate_up_proj"}},
           {"gpt_neox", {"--lora.targets=query_key_value", "--lora.rank=4", "--lora.alpha=6"}},
           {"gemma3_text", {"--lora.targets=['q', 'v_proj', 'layers.1.mlp.down']"}}}) {
    SCOPED_TRACE(name);
    const fs::path recorded = recorded_model("adapters/" + name);
    const RawTensors outputs = read_tensors(recorded / "outputs.safetensors");
    const std::vector<float> tokens = outputs.at("tokens").floats();
    const std::vector<float> losses = outputs.at("losses").floats();
    write_entries(path(name + "-ids"), {IdList(tokens.begin(), tokens.end())});
    EXPECT_NEAR(loss_of(recorded, name + "-ids") / losses.front(), 1, 1e-6);

    train(name, keys + Words{"--model.from=" + recorded.string(), "--data.path=" + name + "-ids",
                             "--train.steps=10", "--train.global_batch=2"});
    const std::vector<std::string> ours = run_.column(name, "loss");
    for (std::size_t step = 0; step < losses.size(); ++step)
      EXPECT_NEAR(std::stod(ours.at(step)) / losses[step], 1, 2e-6) << step;

    const std::string adapter = name + "-adapter";
    ASSERT_EQ(
        lockstep({"export", name, "--adapter", "--base", recorded_model(name), "--output", adapter}).status,
        0);
    const RawTensors written = read_tensors(path(adapter) / "adapter_model.safetensors");
    const RawTensors expected = read_tensors(recorded / "trained.safetensors");
    EXPECT_EQ(written.size(), expected.size());
    for (const auto& [tensor, theirs] : expected) {
      ASSERT_EQ(written.at(tensor).shape, theirs.shape) << tensor;
      EXPECT_LT(relative_error(written.at(tensor).floats(), theirs.floats()), 2e-5) << tensor;
    }
    ASSERT_EQ(lockstep({"export", name, "--output", name + "-merged"}).status, 0);
    const double loss = loss_of(name, name + "-ids");
    EXPECT_EQ(loss_of(adapter, name + "-ids"), loss);
    EXPECT_EQ(loss_of(name + "-merged", name + "-ids"), loss);
    EXPECT_LT(loss, losses.back());
  }
}

TEST_F(Lora, HasTheSameBitsOnAnyLayoutAndNeedsItsSourceOnlyToBegin) {
  for (const std::string precision : {"fp32", "bf16"}) {
    fs::copy(recorded_model("phi3"), path("source"));
    const Words words = {"--model.from=source", "--lora.dropout=0.2", "--train.precision=" + precision};
    train(precision, words + Words{"--zero.stage=0"});
    const std::string moved = "moved-" + precision;
    train(moved, words + Words{"--run.stop_after=1", "--zero.stage=3", "--train.recompute=full"}, 2);
    fs::remove_all(path("source"));
    train(
        moved,
        words + Words{"--run.stop_after=2", "--zero.stage=3", "--zero.offload=nvme", "--zero.offload_path=."},
        3);
    train(moved, words, 2);
    EXPECT_EQ(run_.difference(precision, moved), "");
    EXPECT_EQ(lockstep({"export", moved, "--adapter", "--output=adapter", "--overwrite"}).status, 0);
    EXPECT_THAT(lockstep({"inspect", "adapter"}).err,
                HasSubstr(R"("base_model_name_or_path" = "source" is no model's directory)"));
  }
}

TEST_F(Lora, BeginsAsItsBaseAndFollowsOneRankWhenTheModelIsDivided) {
  for (const auto& [name, keys] :
       std::vector<std::pair<std::string, Words>>{{"olmo2", {"--lora.targets=k,v,out,gate,down"}},
                                                  {"phi3", {"--lora.dropout=0.2"}},
                                                  {"qwen3_5_text", {}}}) {
    const Words words = keys + Words{"--model.from=" + recorded_model(name).string()};
    train(name, words);
    train(name + "-split", words + Words{"--parallel.tensor=2", "--parallel.pipeline=2"}, 4);
    EXPECT_LT(run_.distance(name, name + "-split"), 1e-5);
    train(name + "-gpu", words + Words{"--parallel.tensor=2", "--gpu=rehearse", "--zero.stage=3"}, 2);
    EXPECT_LT(run_.distance(name, name + "-gpu"), 1e-5);
  }
  train("still", {"--model.from=" + recorded_model("llama").string(), "--optimizer.lr=0", "--train.steps=1"});
  EXPECT_EQ(loss_of("still", "corpus"), loss_of(recorded_model("llama"), "corpus"));
}

TEST_F(Lora, AnExportKeepsAllOfAnUpdateTrainedInSixteenBits) {
  train("half", {"--model.from=" + recorded_model("llama").string(), "--train.precision=bf16"});
  ASSERT_EQ(lockstep({"export", "half", "--output=merged"}).status, 0);
  EXPECT_EQ(loss_of("merged", "corpus"), loss_of("half", "corpus"));
}

TEST_F(Lora, AnAdapterIsContinuedOrMergedAndKeepsItsBase) {
  train("first", {"--model.from=" + recorded_model("llama").string()});
  const double loss = loss_of("first", "corpus");
  const Words still = {"--model.from=first", "--optimizer.lr=0", "--train.steps=1"};
  train("second", still);
  ASSERT_EQ(lockstep({"export", "second", "--adapter", "--output=adapter"}).status, 0);
  EXPECT_EQ(loss_of("adapter", "corpus"), loss);
  EXPECT_THAT(run_.train("other", still + Words{"--lora.rank=2"}).err,
              HasSubstr("set lora.rank = 3, lora.alpha = 5 and lora.targets = all"));
  EXPECT_THAT(run_.train("other", still + Words{"--lora.targets=up"}).err, HasSubstr("has other adapters"));
  EXPECT_THAT(
      run_.train("other", {"--model.from=" + recorded_model("gpt2").string(), "--lora.targets=up,q_proj"})
          .err,
      HasSubstr("has q_proj, which is none of"));

  // Merged weights are no longer those of 16 bits that the source stores.
  train("whole", still + Words{"--lora.rank=0", "--lora.alpha=", "--model.freeze=layers.0"});
  EXPECT_EQ(loss_of("whole", "corpus"), loss);
  EXPECT_THAT(lockstep({"export", "whole", "--adapter", "--output=none"}).err, HasSubstr("has no adapters"));
  train("third", {"--model.from=whole", "--train.steps=1"});
  EXPECT_THAT(lockstep({"export", "third", "--adapter", "--output=none"}).err,
              HasSubstr("give that as --base"));
}

}  // namespace
}  // namespace lockstep::testing
