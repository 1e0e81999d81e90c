// What ends a job before its run is finished.

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <csignal>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <set>

#include "comm/world.hpp"
#include "core/file.hpp"
#include "support/endless_run.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

Index occurrences(const std::string& text, const std::string& part) {
  Index count = 0;
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

class Stopping : public ::testing::Test {
 protected:
  // Starts a job, calls `interrupt` with it once it trains, and waits for its end.
  template <class Interrupt>
  Outcome interrupted(int ranks, const std::vector<std::string>& overrides, Interrupt interrupt) {
    const Index before = run_.steps();
    Process job = run_.launch(ranks, overrides);
    run_.await_step_after(before);
    interrupt(job);
    return job.wait();
  }

  void expect_saved(const Outcome& outcome, const std::string& status, const std::string& reason) {
    EXPECT_EQ(run_.status("run"), status) << outcome.out << outcome.err;
    EXPECT_THAT(outcome.out, ContainsRegex(fmt::format("{} at step {}: {}", status, run_.steps(), reason)));
    EXPECT_THAT(run_.checkpoints("run"),
                ::testing::Contains(::testing::EndsWith(fmt::format("step-{:08}.h5", run_.steps()))));
  }

  void expect_to_resume_with_the_same_bits() {
    const Outcome outcome = run_.train("run", {fmt::format("--run.stop_after={}", run_.steps() + 2)});
    expect_saved(outcome, "stopped", "run.stop_after");
    EXPECT_EQ(run_.difference_from_unbroken(), "");
  }

  EndlessRun run_;
};

using Signal = std::pair<int, const char*>;

TEST_F(Stopping, ASignalToAnyRankPauses) {
  int rank = 0;
  for (const Signal& signal :
       {Signal{SIGUSR1, "SIGUSR1"}, {SIGTERM, "SIGTERM"}, {SIGINT, "SIGINT"}, {SIGUSR2, "SIGUSR2"}}) {
    const Outcome outcome =
        interrupted(3, {}, [&](Process&) { ::kill(run_.process_of(rank), signal.first); });
    EXPECT_EQ(outcome.status, 0);
    expect_saved(outcome, "paused", fmt::format("rank {} received {}", rank, signal.second));
    rank = (rank + 1) % 3;
  }
  expect_to_resume_with_the_same_bits();
}

TEST_F(Stopping, ASignalToTheLauncherPauses) {
  for (const Signal& signal : {Signal{SIGUSR1, "SIGUSR1"}, {SIGTERM, "SIGTERM"}, {SIGINT, "SIGINT"}}) {
    // Open MPI's launcher answers the others by killing the ranks.
    if (signal.first != SIGUSR1 && comm::library_version().starts_with("Open MPI")) continue;
    const Outcome outcome = interrupted(2, {}, [&](Process& job) { ::kill(job.id(), signal.first); });
    expect_saved(outcome, "paused", fmt::format("rank . received {}", signal.second));
  }
  expect_to_resume_with_the_same_bits();
}

TEST_F(Stopping, ASignalWhileMpiStartsIsKept) {
  // Rank 0 cannot get through MPI_Init without rank 1.
  Process job = run_.launch(2, {}, "until [ $rank = 0 ] || [ -e go ]; do sleep 0.01; done");
  const pid_t first = run_.process_of(0);
  await("the program to block TERM", [&] {
    const std::string status = read_file(fmt::format("/proc/{}/status", first));
    const auto blocked = std::stoull(status.substr(status.find("SigBlk:") + 7), nullptr, 16);
    return status.starts_with("Name:\tlockstep") && (blocked >> (SIGTERM - 1) & 1) != 0;
  });
  ::kill(first, SIGTERM);
  run_.scratch().write("go", "");
  const Outcome outcome = job.wait();
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out, HasSubstr("paused at step 0: rank 0 received SIGTERM"));
}

TEST_F(Stopping, TheStopFileStopsEveryJobUntilItIsRemoved) {
  const Outcome outcome = interrupted(2, {}, [&](Process&) { run_.scratch().write("run/STOP", ""); });
  EXPECT_EQ(outcome.status, 0);
  expect_saved(outcome, "stopped", "run/STOP exists");
  const Index steps = run_.steps();
  expect_saved(run_.train("run"), "stopped", "run/STOP exists");
  EXPECT_EQ(run_.steps(), steps);
  fs::rename(run_.scratch() / "run/STOP", run_.scratch() / "switch");
  expect_saved(run_.train("run", {"--run.stop_file=switch"}), "stopped", "switch exists");
  expect_to_resume_with_the_same_bits();
}

TEST_F(Stopping, ItPausesBeforeTheEndOfTheJob) {
  const std::string reason = "the job's time is nearly up";
  expect_saved(run_.train("run", {"--run.walltime=2s"}, {.ranks = 2}), "paused", reason);

  const std::string end = fmt::format("SLURM_JOB_END_TIME={}", std::time(nullptr) + 2);
  expect_saved(run_.train("run", {"--run.walltime=1h"}, {.environment = {end}}), "paused", reason);

  const std::string squeue = run_.scratch().write("bin/squeue", "#!/bin/sh\necho 41 9:00:00; echo 40 0:02\n");
  fs::permissions(squeue, fs::perms::owner_all);
  const auto in_job = [&](int id) {
    return Launch{.environment = {fmt::format("PATH={}:{}", run_.scratch() / "bin", std::getenv("PATH")),
                                  "SLURM_JOB_END_TIME=", fmt::format("SLURM_JOB_ID={}", id)}};
  };
  expect_saved(run_.train("run", {}, in_job(40)), "paused", reason);
  const std::string stop_after = fmt::format("--run.stop_after={}", run_.steps() + 2);
  EXPECT_THAT(run_.train("run", {stop_after}, in_job(42)).err,
              HasSubstr("squeue does not tell when job 42 ends"));
  EXPECT_EQ(run_.difference_from_unbroken(), "");
}

TEST_F(Stopping, ARankThatHangsIsNamedOnce) {
  // It is the rank that does all other printing. The timeout must outlast a slow start on a busy machine.
  const Outcome outcome =
      interrupted(3, {"--run.hang_timeout=3s"}, [&](Process&) { ::kill(run_.process_of(0), SIGSTOP); });
  EXPECT_NE(outcome.status, 0);
  EXPECT_THAT(outcome.err, ContainsRegex("error: rank 0 on [^ ]+ hangs\n  waiting for [^:]+: rank [12] on "));
  EXPECT_EQ(occurrences(outcome.err, "lockstep: error"), 1) << outcome.err;
  EXPECT_EQ(run_.status("run"), "failed");
  EXPECT_TRUE(fs::exists(run_.scratch() / "run/hung"));
  expect_to_resume_with_the_same_bits();
  EXPECT_FALSE(fs::exists(run_.scratch() / "run/hung"));
}

TEST_F(Stopping, ARankThatDiesEndsTheJob) {
  const Outcome outcome =
      interrupted(3, {"--run.save_every=2"}, [&](Process&) { ::kill(run_.process_of(1), SIGKILL); });
  EXPECT_NE(outcome.status, 0);
  expect_to_resume_with_the_same_bits();
}

TEST_F(Stopping, ASecondJobIsRefusedAndDoesNoHarm) {
  const Outcome first = interrupted(2, {}, [&](Process&) {
    // Held still, the first job cannot run up steps for the comparison to repeat.
    ::kill(run_.process_of(1), SIGSTOP);
    const std::string input = read_file(run_.scratch() / "run/input.ini");
    const Outcome second = run_.train("run", {"--run.keep=1"});
    EXPECT_EQ(second.status, 2);
    EXPECT_THAT(second.err, HasSubstr("is in use by another job"));
    EXPECT_EQ(run_.status("run"), "running");
    EXPECT_EQ(read_file(run_.scratch() / "run/input.ini"), input);
    ::kill(run_.process_of(1), SIGCONT);
    ::kill(run_.process_of(1), SIGUSR1);
  });
  expect_saved(first, "paused", "rank 1 received SIGUSR1");
  EXPECT_EQ(run_.difference_from_unbroken(), "");
}

TEST_F(Stopping, NothingIsWrittenOutsideTheRunDirectory) {
  const fs::path root = run_.scratch().path();
  for (const char* name : {"home", "run"}) fs::create_directory(root / name);
  fs::permissions(root / "home", fs::perms::owner_read | fs::perms::owner_exec);
  // Permissions do not stop root, but a file that came and went leaves a time on its directory.
  const auto outside = [&] {
    std::set<std::pair<fs::path, fs::file_time_type>> files = {{root, fs::last_write_time(root)}};
    for (const auto& file : fs::recursive_directory_iterator(root)) {
      if (!file.path().string().starts_with((root / "run").string()))
        files.emplace(file, file.last_write_time());
    }
    return files;
  };
  const auto before = outside();
  const Launch launch = {.ranks = 2, .environment = {"HOME=" + (root / "home").string()}};
  expect_saved(run_.train("run", {"--run.stop_after=3"}, launch), "stopped", "run.stop_after");
  EXPECT_EQ(run_.train("run", {"--train.steps=5"}, launch).status, 0);
  EXPECT_TRUE(outside() == before);
}

TEST(Launcher, IndependentCopiesAreRefused) {
  const auto version = [](const std::vector<std::string>& environment) {
    return run_lockstep({"--version"}, {.environment = environment});
  };
  for (const std::string variable : {"PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const Outcome outcome = version({variable + "=4"});
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr("4 independent copies instead of one job: " + variable + " = 4"));
  }
  // One process in a batch script, and mpiexec -n 1 within a job step.
  EXPECT_EQ(version({"SLURM_NTASKS=4"}).status, 0);
  EXPECT_EQ(run_lockstep({"--version"}, {.ranks = 1, .environment = {"SLURM_STEP_NUM_TASKS=4"}}).status, 0);
}

}  // namespace
}  // namespace lockstep::testing
