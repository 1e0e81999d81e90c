#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;

nlohmann::json plan_of(const Words& arguments, const Launch& launch = {}) {
  const Outcome outcome = run_lockstep(Words{"plan", "--json"} + arguments, launch);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return nlohmann::json::parse(outcome.out);
}

TEST(PlanCommand, ListsLayoutsThatRunInThePredictedMemory) {
  const TinyRun run;
  const Words job = {"--model.hidden=384", "--model.layers=4", "--run.stop_after=1", "--zero.offload_path=."};
  const nlohmann::json plan =
      plan_of(Words{"tiny.ini", "--ranks", "2", "--memory", "96M", "--flops=50G"} + job,
              {.directory = run.scratch().path()});
  EXPECT_FALSE(plan["fits"]);
  ASSERT_FALSE(plan["layouts"].empty());
  const nlohmann::json& fastest = plan["layouts"].front();
  const Outcome outcome = run.train("run", job + fastest["overrides"].get<Words>(), {.ranks = 2});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const auto summary = nlohmann::json::parse(read_file(run.scratch() / "run/summary.json"));
  const double predicted = fastest["peak_bytes_per_rank"];
  EXPECT_LE(predicted, 96 << 20);
  EXPECT_NEAR(summary["planned_peak_bytes"], predicted, 0.01 * predicted);
#ifndef __SANITIZE_ADDRESS__
  EXPECT_NEAR(summary["peak_rss_bytes"], predicted, 30e6);
#endif
}

TEST(PlanCommand, PlansForGpusWithoutAnyOrTheData) {
  const Words job = {std::string(LOCKSTEP_SOURCE_DIR) + "/inputs/llama-70b.ini",
                     "--ranks=512",
                     "--gpu",
                     "--memory=80G",
                     "--flops=600T",
                     "--parallel.tensor=8",
                     "--parallel.pipeline",
                     "2"};
  const Outcome outcome = run_lockstep(Words{"plan"} + job);
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, HasSubstr("planning without the data"));
  for (const char* text :
       {"512 ranks of 1 thread on 64 nodes", "fits in 80.0 GiB", "A checkpoint takes 771 GiB",
        "Estimated time", "600 TFLOP/s  given", "assumed", "\n  --zero.stage=3"}) {
    EXPECT_THAT(outcome.out, HasSubstr(text));
  }
  EXPECT_THAT(outcome.out, ::testing::Not(HasSubstr("--parallel.")));
}

TEST(PlanCommand, TakesItsRatesFromTheCheck) {
  const Scratch scratch;
  const Launch launch{.environment = {"XDG_CACHE_HOME=" + scratch / "cache"}};
  const Words job = {LOCKSTEP_SOURCE_DIR "/inputs/small.ini"};
  EXPECT_EQ(plan_of(job, launch)["rates"]["flops"]["source"], "probe");
  const Outcome check =
      run_lockstep({"check", "--dir", scratch.path(), "--offload-path", scratch / "absent"}, launch);
  ASSERT_EQ(check.status, 0) << check.out << check.err;
  EXPECT_THAT(check.out, HasSubstr("no disk was measured"));
  const auto measured = nlohmann::json::parse(read_file(scratch / "cache/lockstep/rates-cpu.json"));
  const nlohmann::json rates = plan_of(job, launch)["rates"];
  EXPECT_EQ(rates["flops"]["source"], "check");
  EXPECT_EQ(rates["flops"]["value"], measured["flops-fp32"]);
  EXPECT_EQ(rates["disk-bandwidth"]["source"], "assumed");
}

TEST(PlanCommand, RefusesBadInput) {
  const auto refused = [](const Words& arguments, const std::string& message) {
    const Outcome outcome = run_lockstep(Words{"plan", LOCKSTEP_SOURCE_DIR "/inputs/small.ini"} + arguments);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(message));
  };
  refused({"--ranks=0"}, "--ranks 0 is not from 1 to 1048576");
  refused({"--memory=64"}, "such as 500M, 64G");
  refused({"--network-bandwidth=fast"}, "such as 25GB/s");
  refused({"--rates=absent.json"}, "absent.json cannot be read");
  refused({"--ranks=3", "--parallel.tensor=2"}, "parallel.tensor = 2 needs");
  refused({"--model.vocabulary=", "--data.path=absent"}, "give --model.vocabulary");
}

}  // namespace
}  // namespace lockstep::testing
