#include <fmt/core.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

class AutoLayout : public ::testing::Test {
 protected:
  using Json = nlohmann::json;

  // Computing is all that takes time, so the fastest layout is the one that keeps the most ranks at work.
  AutoLayout() {
    for (const bool gpu : {false, true}) {
      const Json rates = {{"device", "slow"},    {"gpu", gpu},   {"ranks", 2},
                          {"ranks-per-node", 2}, {"threads", 1}, {"flops-fp32", 1e7}};
      run_.scratch().write(fmt::format("cache/lockstep/rates-{}.json", gpu ? "gpu" : "cpu"), rates.dump());
    }
  }

  Outcome ask(const Words& words, int ranks = 0) const {
    return run_lockstep(words, {.ranks = ranks,
                                .directory = run_.scratch().path(),
                                .environment = {"XDG_CACHE_HOME=" + run_.scratch() / "cache"}});
  }
  std::string succeed(const Words& words, int ranks = 0) const {
    const Outcome outcome = ask(words, ranks);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.out;
  }
  std::string refusal(const Words& words, int ranks = 0) const {
    const Outcome outcome = ask(words, ranks);
    EXPECT_EQ(outcome.status, 2) << outcome.out;
    return outcome.err;
  }
  static Words train(const std::string& dir) {
    return {"train",           "tiny.ini",        "--run.dir=" + dir,       "--model.hidden=32",
            "--model.heads=2", "--train.steps=4", "--train.global_batch=2", "--model.sequence=16"};
  }
  Json plan(const Words& words) const { return Json::parse(succeed(Words{"plan", "--json"} + words)); }
  // For the job of `words`, which begin with `train`.
  Json plan_for(const Words& words, int ranks) const {
    return plan(Words(words.begin() + 1, words.end()) +
                Words{fmt::format("--ranks={}", ranks), "--threads=1"});
  }

  const Words all_ = {"--parallel.tensor=auto", "--parallel.pipeline=auto", "--parallel.expert=auto",
                      "--zero.stage=auto", "--train.recompute=auto"};
  const Words llama_ = {LOCKSTEP_SOURCE_DIR "/inputs/llama-7b.ini", "--threads=16"};
  TinyRun run_;
};

TEST_F(AutoLayout, EachJobChoosesWhatThePlanShowsAndTheBitsStay) {
  succeed(train("plain"));
  const Words job = train("run") + all_;
  const Json planned = plan_for(job, 2);
  EXPECT_EQ(planned["auto"]["parallel.tensor"], "2");
  EXPECT_THAT(succeed(job + Words{"--run.stop_after=2"}, 2),
              ::testing::ContainsRegex("auto  .*parallel.tensor = 2.*by the rates of `lockstep check`"));
  EXPECT_THAT(read_file(run_.scratch() / "run/input.ini"), HasSubstr("\ntensor = auto(2)\n"));
  const Json layout = Json::parse(read_file(run_.scratch() / "run/summary.json"))["layout"];
  for (const char* size : {"data", "tensor", "pipeline"}) EXPECT_EQ(layout[size], planned["layout"][size]);

  const std::string log = succeed({"train", "run/input.ini", "--run.stop_after="}, 3);
  EXPECT_THAT(log, HasSubstr("parallel.tensor = 1"));
  EXPECT_THAT(log, Not(HasSubstr("rounding")));
  EXPECT_EQ(run_.difference("run", "plain"), "");
}

TEST_F(AutoLayout, APipelineOverTiedWeightsKeepsTheBitsOnCpus) {
  const Words rounds = {"--train.global_batch=6", "--model.layers=4", "--train.steps=2"};
  succeed(train("plain") + rounds);
  // Three micro-batches would leave one of two replicas idle for a whole round.
  EXPECT_THAT(succeed(train("run") + rounds + Words{"--parallel.pipeline=auto"}, 2),
              HasSubstr("parallel.pipeline = 2"));
  EXPECT_EQ(run_.difference("run", "plain"), "");
}

TEST_F(AutoLayout, ARunKeepsTheSizesThatDecideItsRounding) {
  struct Case {
    Words model;
    std::string key;
  };
  for (const auto& [model, key] :
       {Case{{"--gpu=rehearse"}, "parallel.tensor"}, Case{{"--gpu=rehearse"}, "parallel.pipeline"},
        Case{{"--model.hidden=24", "--model.heads=3"}, "parallel.tensor"}}) {
    const std::string dir = key + model.front().substr(2, 3);
    SCOPED_TRACE(dir);
    const Words given = model + Words{"--" + key + "=2"};
    const Words automatic = model + Words{"--" + key + "=auto"};
    EXPECT_THAT(succeed(train(dir + "-new") + automatic + Words{"--train.steps=1"}, 2),
                HasSubstr(key + " = 1"));

    succeed(train(dir + "-unbroken") + given, 2);
    succeed(train(dir) + given + Words{"--run.stop_after=2"}, 2);
    EXPECT_THAT(refusal(train(dir) + automatic),
                HasSubstr(fmt::format("{0} = auto finds no layout of 1 rank with the bits of the checkpoint, "
                                      "which has {0} = 2; start a multiple of 2 ranks",
                                      key)));
    // Any pipeline has the bits of another.
    EXPECT_THAT(succeed(train(dir) + automatic, key == "parallel.tensor" ? 4 : 3),
                Not(HasSubstr("the rounding will differ")));
    EXPECT_EQ(run_.difference(dir, dir + "-unbroken"), "");
    EXPECT_THAT(succeed(train(dir) + model + Words{"--train.steps=5"}),
                HasSubstr("the rounding will differ"));
  }
}

TEST_F(AutoLayout, OneBitAdamKeepsItsRanks) {
  const Words job = train("run") + all_ + Words{"--optimizer.type=onebit-adam", "--optimizer.freeze_step=2"};
  const std::string log = succeed(job + Words{"--run.stop_after=3"}, 2);
  EXPECT_THAT(log, HasSubstr("zero.stage = 0"));
  EXPECT_THAT(log, HasSubstr("later jobs will need 2 ranks too"));
  EXPECT_THAT(refusal(job), HasSubstr("were saved by 2 ranks; start 2 ranks"));
  EXPECT_THAT(succeed(job, 2), HasSubstr("finished at step 4"));
}

TEST_F(AutoLayout, OtherCommandsReadItsCheckpoints) {
  succeed(train("run") + all_, 2);
  EXPECT_THAT(succeed({"inspect", run_.checkpoints("run").back(), "--input"}), HasSubstr("tensor = auto(2)"));
  EXPECT_THAT(succeed({"eval", "run"}), HasSubstr("loss"));
  succeed({"export", "run", "--output=exported"});
  EXPECT_THAT(succeed({"branch", "run", "longer", "--train.steps=5"}), HasSubstr("parallel.tensor = 1"));
  EXPECT_EQ(run_.status("longer"), "finished");
}

TEST_F(AutoLayout, TheChoiceIsTheFastestListedLayoutWithRoomToSpare) {
  const Words job =
      llama_ + Words{"--ranks=64", "--flops=4T", "--train.micro_batch=1", "--zero.offload=none"};
  for (const int gibibytes : {12, 22, 44}) {
    const Json chosen = plan(job + all_ + Words{fmt::format("--memory={}G", 1.1 * gibibytes)});
    Words given;
    for (const auto& [key, value] : chosen["auto"].items())
      given.push_back(fmt::format("--{}={}", key, value.get<std::string>()));
    const Words memory = {fmt::format("--memory={}G", gibibytes)};
    const Json same = plan(job + given + memory);
    EXPECT_TRUE(same["fits"]) << gibibytes;
    EXPECT_EQ(same["estimated_step_seconds"], plan(job + memory)["layouts"][0]["estimated_step_seconds"]);
  }
}

TEST_F(AutoLayout, GivenKeysStayAndAllPhasesFit) {
  const Words job = llama_ + Words{"--ranks=64",
                                   "--memory=40G",
                                   "--flops=4T",
                                   "--zero.stage=3",
                                   "--parallel.tensor=1",
                                   "--parallel.pipeline=1",
                                   "--train.recompute=auto"};
  EXPECT_EQ(plan(job)["auto"], (Json{{"train.recompute", "none"}}));
  const Json phased =
      plan(job + Words{"--train.steps=1000", "--phase2.after=999", "--phase2.sequence=32768"});
  EXPECT_EQ(phased["auto"], (Json{{"train.recompute", "full"}}));
  EXPECT_TRUE(phased["fits"]);

  // Shard groups of 3 go with only some sizes.
  EXPECT_TRUE(plan(llama_ + all_ + Words{"--ranks=64", "--zero.shard_ranks=3"}).contains("auto"));
}

TEST_F(AutoLayout, ANewRunOnGpusSplitsItsLayersOnlyIfItMust) {
  const Words job =
      Words{"plan", llama_.front(), "--gpu", "--ranks=8", "--parallel.tensor=auto", "--zero.stage=0"};
  EXPECT_THAT(succeed(job + Words{"--memory=500G"}), HasSubstr("parallel.tensor = 1\n"));
  EXPECT_THAT(
      succeed(job + Words{"--train.global_batch=1", "--train.micro_batch=1"}),
      ::testing::ContainsRegex("tensor = 1\n.*tensor = 8 would be [0-9.]+ times as fast, with other bits"));
  EXPECT_THAT(succeed(job + Words{"--memory=80G"}),
              HasSubstr("has a rounding of its own, which later jobs will keep"));
}

TEST_F(AutoLayout, SaysWhatWouldFitIfNothingDoes) {
  const Json planned = plan(llama_ + all_ + Words{"--ranks=8", "--memory=8G"});
  EXPECT_FALSE(planned["fits"]);
  EXPECT_THAT(planned["auto_misfit"].get<std::string>(), HasSubstr("8.00 GiB a rank; it would fit on"));
  const Words huge = {"--model.hidden=65536", "--model.heads=512", "--model.layers=200"};
  EXPECT_THAT(refusal(train("run") + huge + all_, 2),
              HasSubstr("= auto finds no layout of 2 ranks that fits in"));
  EXPECT_FALSE(std::filesystem::exists(run_.scratch() / "run"));
}

TEST_F(AutoLayout, DamagedRatesOnlyCostSpeed) {
  run_.scratch().write("cache/lockstep/rates-cpu.json", "{");
  const Outcome outcome = ask(train("run") + all_ + Words{"--zero.shard_ranks=auto"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, HasSubstr("rates-cpu.json is not a file of rates"));
  EXPECT_THAT(outcome.out, HasSubstr("by assumed rates"));
}

TEST_F(AutoLayout, RefusesWhatItCannotChoose) {
  for (const auto& [word, message] :
       {std::pair{"--train.micro_batch=auto", "cannot be chosen, since it changes the bits"},
        {"--phase2.micro_batch=Auto", "cannot be chosen, since it changes the bits"},
        {"--zero.offload=auto", "cannot be chosen, since only you know"},
        {"--zero.stage=automatic", ", or auto"},
        {"--zero.stage=auto(4)", "is out of range"},
        {"--parallel.pipeline=2", "parallel.pipeline = 2 needs"}}) {
    EXPECT_THAT(refusal(train("run") + all_ + Words{word}), HasSubstr(message));
  }
  EXPECT_THAT(refusal({"pretrain_gpt", "--parallel.tensor=auto"}), HasSubstr("=auto leaves open the sizes"));
}

}  // namespace
}  // namespace lockstep::testing
