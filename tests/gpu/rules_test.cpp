// What only the stand-ins can show: several GPUs of any kind, and their faults.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

const Words kOnGpu = {
    "--gpu",           "--model.hidden=32",      "--model.heads=2",        "--model.sequence=40",
    "--train.steps=2", "--train.precision=fp16", "--train.loss_scale=1024"};

class StandIns : public ::testing::Test {
 protected:
  Outcome train(const std::string& dir, const Words& words, const Launch& launch = {}, int status = 0) const {
    const Outcome outcome = run.train(dir, kOnGpu + words, launch);
    EXPECT_EQ(outcome.status, status) << dir << ": " << outcome.err;
    EXPECT_THAT(outcome.err, Not(HasSubstr("broken rule")));
    return outcome;
  }

  const TinyRun run;
};

// Five micro-batches: a pipeline fills, runs steadily and drains, and one of two replicas sits a round out.
TEST_F(StandIns, NcclCarriesEveryLayoutInOneOrder) {
  const Words words = {"--model.layers=3", "--model.tied=false"};
  train("one", words);
  EXPECT_THAT(train("sharded", words + Words{"--zero.stage=3"}, {.ranks = 3}).out,
              HasSubstr("messages by NCCL"));
  train("stages", words + Words{"--parallel.pipeline=3"}, {.ranks = 3});
  train("both", words + Words{"--parallel.pipeline=2", "--zero.stage=3"}, {.ranks = 4});
  train("offload", words + Words{"--zero.offload=cpu"}, {.ranks = 2});
  for (const char* other : {"sharded", "stages", "both", "offload"})
    EXPECT_EQ(run.difference("one", other), "") << other;
  train("tied", {"--parallel.pipeline=2", "--parallel.tensor=2"}, {.ranks = 4});
}

TEST_F(StandIns, NcclCarriesTokensToTheirExperts) {
  const Words words = {"--model.layers=1", "--model.experts=3", "--model.expert_hidden=16"};
  train("one", words);
  train("divided", words + Words{"--parallel.expert=2", "--zero.stage=3"}, {.ranks = 4});
  EXPECT_EQ(run.difference("one", "divided"), "");
}

// In the first step, which has more launches than a GPU lets wait.
TEST_F(StandIns, AFaultOfTheDeviceOrTheNetworkIsTold) {
  const auto fail = [&](const std::string& fault, int ranks, const Words& words) {
    const Launch launch{.ranks = ranks, .environment = {"STAND_IN_FAULT=" + fault, "STAND_IN_FAULT_AT=400"}};
    return train(fault, words + Words{"--train.global_batch=80"}, launch, 1).err;
  };
  EXPECT_THAT(fail("kernel", 0, {}), HasSubstr("CUDA failed on GPU 0: an illegal memory access"));
  EXPECT_THAT(fail("network", 2, {}), HasSubstr("NCCL failed to deliver a message"));
  EXPECT_THAT(fail("hang", 0, {"--run.hang_timeout=1s"}), HasSubstr("waiting for the GPU"));
}

// Two stages have three communicators.
TEST_F(StandIns, NcclsMemoryCountsBeforeItIsTaken) {
  const Launch launch{.ranks = 2, .environment = {"STAND_IN_MEBIBYTES=1150"}};
  EXPECT_THAT(train("stages", {"--parallel.pipeline=2"}, launch, 2).err, HasSubstr("is available"));
}

TEST_F(StandIns, DocumentsStayOnCudnnAndVoltaTakesProductsWithinThePlannedMemory) {
  const Words words = {"--data.reset_attention=true", "--data.end_of_document=10",
                       "--model.attention_dropout=0"};
  EXPECT_THAT(train("hopper", words).err, Not(HasSubstr("falls back")));
  const std::string told =
      train("volta", words, {.environment = {"STAND_IN_CAPABILITY=70", "LOCKSTEP_PROFILE=1"}}).err;
  EXPECT_THAT(told,
              HasSubstr("separate matrix products, several times slower: cuDNN has none before Ampere"));
  EXPECT_THAT(told, HasSubstr("cublas::attention"));
  EXPECT_THAT(told, Not(HasSubstr("portable kernel")));
  EXPECT_LT(run.distance("hopper", "volta"), 3e-3);
  for (const char* dir : {"hopper", "volta"}) {
    const auto summary = nlohmann::json::parse(read_file(run.scratch().path() / dir / "summary.json"));
    constexpr Index kReserve = (1024 - 3) << 20;  // but for the sums of a bias's gradient
    EXPECT_LE(summary["peak_device_bytes"].get<Index>(),
              summary["planned_peak_bytes"].get<Index>() - kReserve);
  }
}

TEST_F(StandIns, ShortDocumentsGiveCudnnAWindow) {
  run.scratch().write("lines.txt", fmt::format("{}\n", fmt::join(Words(400, "a short line"), "\n")));
  ASSERT_EQ(
      run_lockstep({"prepare", "lines.txt", "--output=lines"}, {.directory = run.scratch().path()}).status,
      0);
  train("lines",
        {"--data.path=lines", "--data.reset_attention=true", "--data.end_of_document=10",
         "--model.sequence=136", "--train.global_batch=2"},
        {.environment = {"STAND_IN_WINDOW=128"}});
}

// The prompts end at different times, so several sizes of batch are captured. Profiling waits for each
// kernel, and so does without graphs.
TEST_F(StandIns, DecodingReplaysGraphsWithTheSameResult) {
  train("run", {"--model.family=qwen3", "--model.head_size=16", "--model.ffn_hidden=64"});
  run.scratch().write("prompts.jsonl", R"({"prompt": "the queue ", "tokens": 5}
{"prompt": "a ", "tokens": 10}
{"prompt": "a run that ", "tokens": 15}
)");
  for (const char* weights : {"--precision=bf16", "--weights=q8_0"}) {
    const auto generate = [&](const Words& environment) {
      return run_lockstep(
          {"generate", "run", "--gpu", weights, "--prompts=prompts.jsonl", "--ignore-eos", "--logprobs=1"},
          {.directory = run.scratch().path(), .environment = environment});
    };
    const Outcome replayed = generate({});
    EXPECT_EQ(replayed.status, 0) << replayed.err;
    EXPECT_EQ(replayed.out, generate({"LOCKSTEP_PROFILE=1", "STAND_IN_FAULT=graph"}).out);
    EXPECT_THAT(generate({"STAND_IN_FAULT=graph"}).err, HasSubstr("CUDA failed"));
  }
}

TEST_F(StandIns, SettingsThatSuitACpuAreWarnedOf) {
  const std::string told = run.train("slow", {"--gpu", "--train.steps=1"}).err;
  EXPECT_THAT(told, HasSubstr("set train.precision to bf16"));
  EXPECT_THAT(told, HasSubstr("raise train.micro_batch"));
  EXPECT_THAT(train("fast", {"--train.micro_batch=10"}).err, Not(HasSubstr("idle")));
}

}  // namespace
}  // namespace lockstep::testing
