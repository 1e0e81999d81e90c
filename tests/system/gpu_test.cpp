// Whole runs by the GPU's route, against the CPU's: rehearsed on the CPU, and on a GPU if there is one.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "core/file.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;
// Why --gpu is refused here, or nothing.
std::string gpu_problem() {
  static const std::string error = run_lockstep({"train", "--gpu"}).err;
  return error.find("--gpu: ") == std::string::npos ? "" : error;
}

// Only in fp32 is attention meant to do without cuDNN.
void expect_no_fallback(const std::string& told) {
  std::istringstream lines(told);
  for (std::string line; std::getline(lines, line);)
    EXPECT_TRUE(line.find("falls back") == std::string::npos || line.ends_with("in fp32")) << line;
}

// Shapes that the libraries take. cuDNN would draw other masks than the CPU, so attention has no dropout.
const Words kGpt = {"--model.hidden=32", "--model.heads=2",        "--model.sequence=40",
                    "--train.steps=3",   "--train.global_batch=6", "--model.attention_dropout=0"};
const Words kLlama = kGpt + Words{"--model.family=llama", "--model.kv_heads=1", "--model.ffn_hidden=48"};

class Gpu : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (rehearses() || gpu_problem().empty()) return;
    ASSERT_EQ(std::getenv("LOCKSTEP_NEEDS_GPU"), nullptr) << gpu_problem();
    GTEST_SKIP() << gpu_problem();
  }

  static bool rehearses() { return GetParam() == "rehearsal"; }
  static Words flag() { return {rehearses() ? "--gpu=rehearse" : "--gpu"}; }

  std::string train(const std::string& dir, const Words& words, const Launch& launch = {}) const {
    const Outcome outcome = run.train(dir, words, launch);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    expect_no_fallback(outcome.err);
    return outcome.out;
  }

  void expect_close(const std::string& dir, const std::string& other, double tolerance) const {
    for (const char* name : {"loss", "grad_norm"}) {
      const Words ours = run.column(dir, name), theirs = run.column(other, name);
      ASSERT_EQ(ours.size(), 3);
      ASSERT_EQ(theirs.size(), 3);
      for (int step = 0; step < 3; ++step)
        EXPECT_NEAR(std::stod(ours[step]) / std::stod(theirs[step]), 1, tolerance) << dir << " " << name;
    }
  }

  const TinyRun run;
};

INSTANTIATE_TEST_SUITE_P(, Gpu, ::testing::Values("rehearsal", "cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(Gpu, TrainsBothFamiliesAsTheCpuDoesInEachPrecision) {
  for (const auto& [precision, tolerance] : {std::pair{"fp32", 2e-5}, {"bf16", 2e-2}, {"fp16", 3e-3}}) {
    for (const Words* family : {&kGpt, &kLlama}) {
      const std::string dir = fmt::format("{}-{}", family == &kGpt ? "gpt" : "llama", precision);
      Words words = *family + Words{fmt::format("--train.precision={}", precision)};
      if (precision == std::string("fp16")) words.emplace_back("--train.loss_scale=1024");
      const Outcome outcome = run.train(dir, words + flag());
      if (outcome.err.find("has no bf16") != std::string::npos) continue;
      ASSERT_EQ(outcome.status, 0) << outcome.err;
      expect_no_fallback(outcome.err);
      EXPECT_THAT(outcome.out, HasSubstr(GetParam() + " kernels"));
      train("cpu-" + dir, words);
      expect_close(dir, "cpu-" + dir, tolerance);
    }
  }
  const auto summary = nlohmann::json::parse(read_file(run.scratch() / "gpt-fp32/summary.json"));
  EXPECT_EQ(summary["peak_device_bytes"] > 0, !rehearses());
}

// A line's last token sees one key more than the narrowest window holds.
TEST_P(Gpu, KeepsDocumentsApartAsTheCpuDoes) {
  std::string text;
  for (int i = 1; i <= 129 * 40; ++i) text += i % 129 == 0 ? '\n' : static_cast<char>('a' + i * i % 23);
  const auto lines = run.scratch().write("lines.txt", text);
  ASSERT_EQ(run_lockstep({"prepare", lines, "--output", run.scratch() / "lines"}).status, 0);
  for (const auto& [precision, tolerance] : {std::pair{"fp32", 2e-6}, {"fp16", 3e-3}}) {
    const std::string dir = precision;
    Words words = kLlama + Words{"--data.path=lines",         "--data.reset_attention=true",
                                 "--data.end_of_document=10", "--model.sequence=264",
                                 "--model.layers=1",          "--train.global_batch=2",
                                 "--train.eval_every=0",      "--train.precision=" + dir};
    if (dir == "fp16") words.emplace_back("--train.loss_scale=1024");
    train(dir, words + flag());
    train("cpu-" + dir, words);
    expect_close(dir, "cpu-" + dir, tolerance);
  }
}

// Three micro-batches: one of two ranks sits a round out. With two threads, a rehearsal's teams have two.
TEST_P(Gpu, GivesTheSameBitsOnAnyLayout) {
  const Words words =
      kGpt + flag() + Words{"--train.precision=fp16", "--train.loss_scale=1024", "--model.layers=1"};
  const std::string staged = "LOCKSTEP_GPU_MESSAGES=staged";
  train("one", words);
  train("teams", words + Words{"--train.recompute=full"}, {.threads = 2});
  train("two", words + Words{"--zero.stage=0"},
        {.ranks = 2, .environment = rehearses() ? Words{"LOCKSTEP_GPU_MESSAGES=mpi"} : Words{}});
  EXPECT_THAT(train("three", words + Words{"--zero.stage=3"}, {.ranks = 3, .environment = {staged}}),
              HasSubstr("staged in pinned memory"));
  for (const char* other : {"teams", "two", "three"}) EXPECT_EQ(run.difference("one", other), "") << other;
}

TEST_P(Gpu, RunsMuonAsTheCpuDoesOnAnyLayout) {
  const Words muon = kGpt + Words{"--optimizer.type=muon", "--optimizer.lr=0.03", "--model.layers=1"};
  train("cpu", muon);
  train("one", muon + flag());
  train("three", muon + flag() + Words{"--zero.stage=3", "--zero.offload=cpu"},
        {.ranks = 3, .environment = {"LOCKSTEP_GPU_MESSAGES=staged"}});
  train("tensor", muon + flag() + Words{"--parallel.tensor=2"}, {.ranks = 2});
  EXPECT_EQ(run.difference("one", "three"), "");
  for (const char* dir : {"one", "tensor"}) expect_close(dir, "cpu", 5e-5);
}

// Three micro-batches, so one of two ranks only serves the other's tokens in the last round.
TEST_P(Gpu, TrainsExpertsAsTheCpuDoesOnAnyLayout) {
  const Words experts = kGpt + Words{"--model.family=gpt_oss", "--model.experts=5", "--model.layers=1",
                                     "--model.experts_per_token=2", "--model.expert_hidden=24"};
  train("cpu", experts);
  train("one", experts + flag());
  train("two", experts + flag() + Words{"--parallel.expert=2"},
        {.ranks = 2, .environment = {"LOCKSTEP_GPU_MESSAGES=staged"}});
  EXPECT_EQ(run.difference("one", "two"), "");
  expect_close("one", "cpu", 2e-5);
}

TEST_P(Gpu, TrainsTheDeltaRuleAsTheCpuDoes) {
  const Words delta = kGpt + Words{"--model.family=qwen3_5_text", "--model.layers=1", "--model.sequence=72",
                                   "--train.global_batch=2"};
  train("cpu", delta);
  train("one", delta + flag());
  expect_close("one", "cpu", 2e-5);
}

TEST_P(Gpu, TakesACheckpointFromTheCpuAndGivesItBack) {
  train("cpu", kLlama);
  train("moved", kLlama + Words{"--run.stop_after=1"});
  EXPECT_THAT(train("moved", kLlama + flag() + Words{"--run.stop_after=2"}, {.ranks = 2}),
              HasSubstr("now uses the " + GetParam() + " ones"));
  train("moved", kLlama);
  expect_close("moved", "cpu", 2e-5);
}

TEST_P(Gpu, EvaluatesAndGeneratesAsTheCpuDoes) {
  train("run", kLlama);
  const auto output = [&](const Words& words) {
    const Outcome outcome = run_lockstep(words, {.directory = run.scratch().path()});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.out;
  };
  const auto loss = [&](const Words& more) -> double {
    return nlohmann::json::parse(output(Words{"eval", "run", "--data=corpus", "--json"} + more))["loss"];
  };
  EXPECT_NEAR(loss(flag()) / loss({}), 1, 2e-6);
  train("hybrid",
        kGpt + Words{"--model.family=qwen3_5_text", "--model.delta_layers=1,0", "--model.experts=4"});
  for (const char* model : {"run", "hybrid"}) {
    const Words generate = {"generate",    model,          "--prompt=the queue ",
                            "--tokens=12", "--ignore-eos", "--temperature=1"};
    const std::string text = output(generate);
    EXPECT_FALSE(text.empty());
    EXPECT_EQ(output(generate + flag()), text) << model;
  }
}

TEST_P(Gpu, PassesTheSitesCheck) {
  const Outcome outcome =
      run_lockstep(Words{"check"} + flag(), {.ranks = 3, .directory = run.scratch().path()});
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("Messages between GPUs: ok"));
}

// The kernel suite is a program of its own there.
TEST(GpuProgram, PassesItsUnitTests) {
  if (!gpu_problem().empty()) GTEST_SKIP() << gpu_problem();
  const std::filesystem::path tests =
      std::filesystem::path(LOCKSTEP_PROGRAM).replace_filename("unit-tests-cuda");
  const Outcome outcome = Process({tests}, {}).wait(600);
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
}

TEST(GpuProgram, IsRefusedOnceWhereNoGpuIsVisible) {
  for (const char* command : {"train", "pretrain_gpt", "eval", "generate", "check"}) {
    const Outcome outcome = run_lockstep(
        {command, "--gpu"},
        {.ranks = command == std::string("train") ? 2 : 0, .environment = {"CUDA_VISIBLE_DEVICES="}});
    EXPECT_EQ(outcome.status, 2) << command;
    EXPECT_THAT(outcome.err, HasSubstr("ask the scheduler for a node with GPUs, or leave --gpu out"));
    EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 1) << outcome.err;
  }
  EXPECT_THAT(run_lockstep({"train", "--gpu=0"}).err, HasSubstr("`--gpu=0` is not an option"));
}

}  // namespace
}  // namespace lockstep::testing
