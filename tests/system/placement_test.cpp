// Where the program puts its threads, and when it hands over to the GPU program.

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <set>

#include "core/file.hpp"
#include "plan/node.hpp"
#include "support/endless_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;

// Programs are started on two of the machine's cores.
class TwoCores : public ::testing::Test {
 protected:
  void SetUp() override {
    const Processors cores = plan::cores_of(affinity_of()) & affinity_of();
    for (std::size_t core = 0; core < cores.size() && cores_.size() < 2; ++core) {
      if (cores[core]) cores_.push_back(std::to_string(core));
    }
    if (cores_.size() < 2) GTEST_SKIP() << "needs two cores";
    both_ = format_processors(parse_processors(cores_[0] + "," + cores_[1]));
  }

  // The processors of each of a rank's threads.
  std::multiset<std::string> bindings(int rank) const {
    std::multiset<std::string> lists;
    for (const auto& task :
         std::filesystem::directory_iterator(fmt::format("/proc/{}/task", run_.process_of(rank))))
      lists.insert(format_processors(affinity_of(std::stoi(task.path().filename()))));
    return lists;
  }

  EndlessRun run_;
  Words cores_;
  std::string both_;
};

TEST_F(TwoCores, UnboundRanksTakeACoreEachEvenIfOpenMpBindsThem) {
  Process job = run_.launch(2, {}, fmt::format("taskset -cp {} $$; export OMP_PROC_BIND=close", both_));
  run_.await_step_after(0);
  for (const int rank : {0, 1})
    EXPECT_EQ(format_processors(affinity_of(run_.process_of(rank))), cores_[rank]);
  ::kill(run_.process_of(0), SIGUSR1);
  EXPECT_EQ(job.wait().status, 0);
}

TEST_F(TwoCores, OnlyOpenMpsThreadsAreBoundToOneCore) {
  Process job = run_.launch(
      1, {}, fmt::format("taskset -cp {} $$; export OMP_PROC_BIND=close OMP_NUM_THREADS=2", both_));
  run_.await_step_after(0);
  for (const std::string& core : cores_) EXPECT_EQ(bindings(0).count(core), 1);
  ::kill(run_.process_of(0), SIGUSR1);
  EXPECT_EQ(job.wait().status, 0);
}

TEST_F(TwoCores, TooManyThreadsAreLowered) {
  const Outcome outcome =
      Process(
          Words{"taskset", "-c", both_} + run_.command({"--train.steps=1"}),
          {.ranks = 2, .threads = 8, .directory = run_.scratch().path(), .environment = {"OMP_DYNAMIC=true"}})
          .wait();
  EXPECT_THAT(outcome.out, HasSubstr("2 ranks of 1 thread "));
  EXPECT_THAT(outcome.err, HasSubstr("no processors for the 8 of OMP_NUM_THREADS"));
}

// A copy of the program, on a node whose driver is a stand-in.
class Handover : public TwoCores {
 protected:
  Handover() { std::filesystem::copy_file(LOCKSTEP_PROGRAM, run_.scratch() / "lockstep"); }

  Outcome pretrain(const Words& flags, const std::string& variable) const {
    const char* const libraries = std::getenv("LD_LIBRARY_PATH");
    return Process(Words{"taskset", "-c", both_, "./lockstep", "pretrain_gpt", "--num-layers=1",
                         "--hidden-size=8", "--num-attention-heads=1", "--seq-length=8", "--train-iters=1",
                         "--micro-batch-size=1", "--lr=1e-3", "--split=1,0,0", "--data-path=corpus"} +
                       flags,
                   {.directory = run_.scratch().path(),
                    .environment = {variable, fmt::format("LD_LIBRARY_PATH={}:{}", LOCKSTEP_DRIVER_STAND_IN,
                                                          libraries == nullptr ? "" : libraries)}})
        .wait();
  }
};

TEST_F(Handover, GpusAreNotLeftIdleUnasked) {
  for (const auto& [status, problem] :
       {std::pair<std::string, std::string>{"0", "lockstep-cuda; build it"}, {"803", "CUDA error 803"}}) {
    const Outcome outcome = pretrain({}, "DRIVER_STATUS=" + status);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(problem));
    EXPECT_THAT(outcome.err, HasSubstr("--distributed-backend gloo"));
  }
  EXPECT_EQ(pretrain({"--distributed-backend=gloo"}, "DRIVER_STATUS=0").status, 0);
  EXPECT_EQ(pretrain({"--print-input"}, "DRIVER_STATUS=0").status, 0);
  EXPECT_EQ(pretrain({}, "DRIVER_STATUS=100").status, 0) << "no GPU is there";
}

TEST_F(Handover, TheGpuProgramGetsAllOfTheRanksCores) {
  std::filesystem::permissions(
      run_.scratch().write("lockstep-cuda", "#!/bin/sh\nexec grep Cpus_allowed_list /proc/self/status\n"),
      std::filesystem::perms::owner_all);
  EXPECT_EQ(pretrain({}, "OMP_PROC_BIND=close").out, "Cpus_allowed_list:\t" + both_ + "\n");
}

}  // namespace
}  // namespace lockstep::testing
