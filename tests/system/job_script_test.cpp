// The LSF and PBS scripts under the stand-ins of tests/schedulers, mostly with an actor in the program's
// place.

#include "support/job_script.hpp"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "core/file.hpp"
#include "support/process.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;

const std::string kSchedulers = LOCKSTEP_SOURCE_DIR "/tests/schedulers/";
const std::string kRunDir = "my runs/it's $(touch oops) *";

class JobScript : public ::testing::TestWithParam<std::string> {
 protected:
  static bool is_lsf() { return GetParam() == "lsf"; }

  // Returns when the last job of the chain has ended.
  Outcome submit(const std::string& kind, const Edits& edits, const std::string& launcher_dir) {
    std::filesystem::remove(spool_ / "starts");
    std::string script = edited_job_script(fmt::format("{}-{}.sh", GetParam(), kind), edits);
    if (!last_line_.empty()) script = script.substr(0, script.rfind("train_and_resubmit")) + last_line_;
    work_.write("job.sh", script);
    const Launch launch = {
        .directory = work_.path(),
        .environment = {
            fmt::format("PATH={}{}:{}:{}", kSchedulers, GetParam(), launcher_dir, std::getenv("PATH")),
            "SPOOL=" + spool_.path().string(), "MPIEXEC_VERSION=" + mpiexec_version_, "patience=0"}};
    return Process({"bash", "-c", is_lsf() ? "bsub < job.sh" : qsub_ + " job.sh"}, launch).wait();
  }

  // actors/lockstep explains the plot.
  Outcome play(std::string_view plot, Edits edits = {}, const std::string& kind = "cpu") {
    spool_.write("plot", plot);
    edits.emplace(edits.begin(), "lockstep=", shell_word(kSchedulers + "actors/lockstep"));
    if (kind != "check") {
      edits.insert(edits.end(), {{"input=", "'my input.ini'"}, {"run_dir=", shell_word(kRunDir)}});
    }
    return submit(kind, edits, kSchedulers + "actors");
  }

  // The real program on two ranks. With no time to speak of, each job does one step.
  Outcome hurry(const Edits& more) {
    const std::string mpiexec =
        work_.write("bin/mpiexec", "#!/bin/sh\nexec " + shell_word(LOCKSTEP_MPIEXEC) + " \"$@\"\n");
    std::filesystem::permissions(mpiexec, std::filesystem::perms::owner_all);
    Edits edits = is_lsf() ? Edits{{"#BSUB -n ", "2"}, {"#BSUB -W ", "0"}, {"export OMP_NUM_THREADS=", "1"}}
                           : Edits{{"#PBS -l select=", "1:ncpus=2:mpiprocs=2:ompthreads=1"},
                                   {"#PBS -l walltime=", "0:00:00"}};
    edits.emplace_back("lockstep=", shell_word(LOCKSTEP_PROGRAM));
    edits.insert(edits.end(), more.begin(), more.end());
    return submit("cpu", edits, work_ / "bin");
  }

  Index starts() const { return std::ranges::count(read_file(spool_ / "starts"), '\n'); }

  void expect_chain(std::string_view plot, Index jobs, int status, const std::string& last_words,
                    const Edits& edits = {}) {
    SCOPED_TRACE(plot);
    const Outcome outcome = play(plot, edits);
    EXPECT_EQ(starts(), jobs) << outcome.out << outcome.err;
    EXPECT_EQ(outcome.status, status);
    EXPECT_THAT(outcome.out, ::testing::EndsWith(last_words + ". Not resubmitting.\n"));
  }

  Scratch work_;
  Scratch spool_;
  std::string mpiexec_version_;
  std::string qsub_ = "qsub";
  std::string last_line_;  // in place of the script's own
};

TEST_P(JobScript, ResubmitsWhileTheRunPausesAndAdvances) {
  expect_chain("paused 8\npaused 9\npaused 10\npaused 11\npaused 12\nfinished 20\n", 6, 0,
               "finished at step 20");
  std::vector<std::string> left;
  for (const auto& file : std::filesystem::directory_iterator(work_ / kRunDir))
    left.push_back(file.path().filename());
  EXPECT_THAT(left, ::testing::UnorderedElementsAre("checkpoints", "metrics.csv", "status"));
  EXPECT_FALSE(std::filesystem::exists(work_ / "oops"));
}

TEST_P(JobScript, CountsTheReferencePassAsProgress) {
  expect_chain("scores\nscores\nscores\nscores\nscores\nfinished 2\n", 6, 0, "finished at step 2");
}

TEST_P(JobScript, CountsARollbackAsProgress) {
  expect_chain("paused 9\nrolls-back 9\nrolls-back 2\npaused 3\npaused 4\npaused 5\npaused 6\nfinished 20\n",
               8, 0, "finished at step 20");
}

TEST_P(JobScript, GoesOnFromWhereAnAuditHasSetTheRunBack) {
  expect_chain("paused 9\nfinds-fault 2\npaused 3\npaused 4\npaused 5\npaused 6\nfinished 20\n", 7, 0,
               "finished at step 20");
  expect_chain("finds-fault\n", 4, 1, "died 4 times without getting past step 0");
}

TEST_P(JobScript, EndsTheChainOtherwise) {
  expect_chain("paused 5\npaused 5\n", 2, 1,
               "without saving anything past step 5; see the program's message");
  expect_chain("stopped 6\n", 1, 0, "stopped at step 6");
  expect_chain("failed 7\n", 1, 1, "the run has failed; see the program's message");
  expect_chain("cancelled 8\n", 1, 0, "cancelled; the newest checkpoint is of step 8");
  EXPECT_EQ(read_file(work_ / (kRunDir + "/status")), "paused\n");
}

TEST_P(JobScript, TheTimeLimitIsNoCancellation) {
  if (is_lsf()) {
    expect_chain("warned 1\noverruns 2\nfinished 3\n", 3, 0, "finished at step 3");
  } else {
    expect_chain("overruns 1\nfinished 3\n", 2, 0, "finished at step 3", {{"#PBS -l walltime=", "0:00:01"}});
  }
}

TEST_P(JobScript, WithdrawsAPermissionOnceTheChainHasSaved) {
  const std::string out = play("paused 1\nfinished 2\n").out;
  const std::size_t withdrawn = out.find("<--run.allow_changes=>");
  EXPECT_NE(withdrawn, std::string::npos);
  EXPECT_GT(withdrawn, out.find("Resubmitting"));
}

TEST_P(JobScript, NeverLoopsOnBadInputWhateverTheOldStatus) {
  expect_chain("refuses\n", 1, 2, "refused its input; see its message");
  for (const char* stale : {"paused\n", "running\n", "finished\n"}) {
    work_.write(kRunDir + "/status", stale);
    expect_chain("refuses\n", 1, 2, "refused its input; see its message");
  }
  const Outcome outcome = play("", {{"lockstep=", "nowhere/lockstep"}});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("cannot run nowhere/lockstep"));
}

TEST_P(JobScript, RetriesABoundedNumberOfTimes) {
  expect_chain("rank-dies\n", 4, 1, "died 4 times without getting past step 0");
  // The script dies with its host, and it is the fifth start that gives up.
  expect_chain("host-fails\n", 5, 1, "died 4 times without getting past step 0");
  expect_chain("rank-dies\nhost-fails\nrank-dies 3\nrank-dies\nhost-fails\nrank-dies\nfinished 9\n", 7, 0,
               "finished at step 9");
}

TEST_P(JobScript, GoesOnAfterTroubleThatMayPass) {
  for (const std::string trouble :
       {"never-starts", "pauses-at-once", "rank-hangs", "hung-up 1", "finds-scheduler-busy 2"}) {
    std::filesystem::remove_all(work_ / kRunDir);
    expect_chain(trouble + "\nfinished 9\n", 2, 0, "finished at step 9");
  }
}

TEST_P(JobScript, NoTroubleRequeuesForEver) {
  for (const char* plot : {"never-starts\n", "pauses-at-once\n", "rank-hangs\n"})
    expect_chain(plot, 4, 1, "died 4 times without getting past step 0");
  expect_chain("paused 9\nset-back 5\npaused 8\nset-back 5\npaused 8\nset-back 5\npaused 8\n", 5, 1,
               "died 4 times without getting past step 9");
  // But a chain may begin by going back.
  expect_chain("set-back 1\npaused 2\npaused 3\npaused 4\npaused 5\nfinished 6\n", 6, 0,
               "finished at step 6");
}

class PbsScript : public JobScript {};

TEST_P(PbsScript, KeepsTheOptionsOfQsub) {
  const std::string kept = "-A my project -q long -l select=3:ncpus=4:mpiprocs=1:ompthreads=4 -o my logs/out";
  qsub_ =
      "LIST=a,b qsub -a 1200 -A 'my project' -q long -l walltime=2:00:00 -l "
      "select=3:ncpus=4:mpiprocs=1:ompthreads=4 -o 'my logs/out' -v 'NAME=two words,LIST'";
  const Outcome outcome =
      play("paused 1\npaused 2\nfinished 3\n", {{"# module load", "\necho \"[$NAME][$LIST]\""}});
  EXPECT_EQ(starts(), 3) << outcome.out << outcome.err;
  EXPECT_THAT(outcome.out.substr(outcome.out.rfind("Resubmitting")),
              ContainsRegex(R"(\[two words\]\[a,b\].*OMP_NUM_THREADS=4 mpiexec -n 3 .*within 7... s)"));
  EXPECT_THAT(read_file(spool_ / "arguments"),
              ::testing::StartsWith(kept + " -l walltime=2:00:00 -v LOCKSTEP_CHAIN=7001.server,NAME,LIST -W "
                                           "depend=afterany:7002.server /"));
}

INSTANTIATE_TEST_SUITE_P(, PbsScript, ::testing::Values("pbs"),
                         [](const auto& scheduler) { return scheduler.param; });

TEST(SlurmScript, KeepsTheUsersThreadsAndTheJobsCores) {
  const Scratch work;
  work.write("job.sh", edited_job_script("slurm-check.sh", {}));
  for (const char* name : {"bin/srun", "bin/scontrol"}) {
    std::filesystem::permissions(work.write(name, "#!/bin/sh\necho \"$OMP_NUM_THREADS threads $*\"\n"),
                                 std::filesystem::perms::owner_all);
  }
  for (const auto& [asked, threads] : {std::pair<std::string, std::string>{"", "16"}, {"12", "12"}}) {
    const Launch launch = {
        .directory = work.path(),
        .environment = {fmt::format("PATH={}:{}", work / "bin", std::getenv("PATH")), "SLURM_JOB_ID=1",
                        "SLURM_CPUS_PER_TASK=16", "OMP_NUM_THREADS=" + asked}};
    EXPECT_THAT(Process({"bash", "job.sh"}, launch).wait().out,
                ::testing::StartsWith(threads + " threads --cpus-per-task=16 "));
  }
}

TEST(TimeLimit, TheEarlierOfTheScriptsAndTheUsersHolds) {
  const TinyRun run;
  for (const auto& [limit, walltime] :
       {std::pair<std::string, std::string>{"7230", "100h"}, {"360000", "7230s"}}) {
    const Outcome outcome =
        run.train(limit, {"--run.walltime=" + walltime}, {.environment = {"LOCKSTEP_TIME_LIMIT=" + limit}});
    EXPECT_THAT(outcome.out, ContainsRegex("The job ends in [12] h"));
  }
}

TEST_P(JobScript, PassesTheLayoutThePathsAndTheTimeLimit) {
  const std::string out = play("finished\n").out;
  EXPECT_THAT(out, ContainsRegex("OMP_NUM_THREADS=16 mpiexec -n 8 -f [^ ]+ -ppn 8 -bind-to core:16 "));
  EXPECT_THAT(out, HasSubstr("<train><my input.ini><--run.dir=" + kRunDir + "> within "));
  EXPECT_THAT(out, ContainsRegex("within 43[12].. s\n"));
  EXPECT_THAT(play("finished\n", {}, "gpu").out, HasSubstr("><--gpu> "));
  EXPECT_THAT(play("", {{"dir=", "'my runs'"}}, "check").out, HasSubstr("<check><--dir><my runs> "));

  mpiexec_version_ = "mpiexec (IBM Spectrum MPI) 10.4.0";
  EXPECT_THAT(play("finished\n").out,
              HasSubstr("--map-by ppr:8:node:PE=16 --bind-to core -x OMP_NUM_THREADS"));
  mpiexec_version_ = "Intel(R) MPI Library for Linux* OS";
  EXPECT_THAT(play("finished\n").out, HasSubstr("I_MPI_PIN_DOMAIN auto:compact"));
  mpiexec_version_ = "something else";
  EXPECT_THAT(play("finished\n").err, HasSubstr("mpiexec is missing or of an unknown kind"));
  EXPECT_EQ(starts(), 1);
}

TEST_P(JobScript, CarriesARealRunToTheBitsOfAnUnbrokenOne) {
  const TinyRun run;
  work_.write("real.ini", read_file(run.scratch() / "tiny.ini") + "[run]\nstop_after = 3\n");
  for (const char* file : {"corpus.bin", "corpus.idx", "corpus.json"}) {
    std::filesystem::copy(run.scratch() / file, work_ / file);
  }
  const Outcome outcome = hurry({{"input=", "real.ini"}, {"run_dir=", shell_word(run.scratch() / kRunDir)}});
  EXPECT_EQ(starts(), 3) << outcome.out << outcome.err;
  ASSERT_EQ(run.train("unbroken", {"--run.stop_after=3"}).status, 0);
  EXPECT_EQ(run.difference(kRunDir, "unbroken"), "");
}

// More jobs than a chain gives to a run that makes no progress.
TEST_P(JobScript, CarriesAFileOfPromptsToItsEnd) {
  const TinyRun run;
  ASSERT_EQ(run.train("run", {"--train.steps=1"}).status, 0);
  const Words generate = {"generate",   run.scratch() / "run",
                          "--tokens=1", "--samples=5",
                          "--prompts",  work_.write("my prompts", R"({"prompt": "a"})")};
  last_line_ = fmt::format(
      R"(generate_and_resubmit "$lockstep" {} 'my prompts' 'my out' --tokens=1 --samples=5 --batch=1)",
      shell_word(run.scratch() / "run"));
  const Outcome outcome = hurry({});
  EXPECT_EQ(starts(), 5) << outcome.out << outcome.err;
  EXPECT_THAT(outcome.out, ::testing::EndsWith("the run is finished at row 5. Not resubmitting.\n"));
  EXPECT_EQ(read_file(work_ / "my out"), run_lockstep(generate).out);
}

INSTANTIATE_TEST_SUITE_P(, JobScript, ::testing::Values("lsf", "pbs"),
                         [](const auto& scheduler) { return scheduler.param; });

}  // namespace
}  // namespace lockstep::testing
