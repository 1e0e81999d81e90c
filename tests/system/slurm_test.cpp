// Under the real Slurm that tests/schedulers/with-slurm starts. Without it they are skipped, so that they
// never submit to a cluster.

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "comm/world.hpp"
#include "core/file.hpp"
#include "support/endless_run.hpp"
#include "support/job_script.hpp"

namespace lockstep::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

class Slurm : public ::testing::Test {
 protected:
  void SetUp() override {
    if (std::getenv("LOCKSTEP_TEST_SLURM") == nullptr) GTEST_SKIP() << "needs tests/schedulers/with-slurm";
    run_.emplace();
  }

  static std::string mpi_type() { return comm::library_version().starts_with("Open MPI") ? "pmix" : "pmi2"; }

  Process start(const std::vector<std::string>& command) const {
    return {command, {.directory = run_->scratch().path()}};
  }

  std::string output_of(const std::vector<std::string>& command) const {
    const Outcome outcome = start(command).wait();
    if (outcome.status != 0) throw std::runtime_error(command.front() + ": " + outcome.err);
    return outcome.out.substr(0, outcome.out.find('\n'));
  }

  Process srun(const std::string& mpi) const {
    std::vector<std::string> words = run_->command();
    words.insert(words.begin(), {"srun", "--ntasks=3", "--mpi=" + mpi});
    return start(words);
  }

  void sbatch(const std::string& time, const std::string& program = LOCKSTEP_PROGRAM,
              const std::string& nodes = "1", const std::string& ranks_per_node = "2") {
    run_->scratch().write("job.sh",
                          edited_job_script("slurm-cpu.sh", {{"#SBATCH --nodes=", nodes},
                                                             {"#SBATCH --ntasks-per-node=", ranks_per_node},
                                                             {"#SBATCH --cpus-per-task=", "1"},
                                                             {"#SBATCH --time=", time},
                                                             {"export SLURM_MPI_TYPE=", mpi_type()},
                                                             {"lockstep=", shell_word(program)},

                                                             {"input=", "tiny.ini"},
                                                             {"run_dir=", "run"}}));
    job_ = output_of({"sbatch", "--parsable", "job.sh"});
  }

  // A script that runs `before`, and then `binary` with more keys.
  std::string wrapped(std::string_view binary, std::string_view keys, std::string_view before = "") const {
    const std::string path = run_->scratch().write(
        "program", fmt::format("#!/bin/sh\n{}\nexec {} \"$@\" {}\n", before, shell_word(binary), keys));
    std::filesystem::permissions(path, std::filesystem::perms::owner_all);
    return path;
  }

  std::string state() const {
    return output_of({"squeue", "--noheader", "--states=all", "--jobs=" + job_, "--format=%T"});
  }
  void await_state(const std::string& wanted, double patience = 120) const {
    await(
        wanted, [&] { return ::usleep(200'000) == 0 && state() == wanted; }, patience);
  }
  std::string log() const { return read_file(run_->scratch() / fmt::format("slurm-{}.out", job_)); }

  std::optional<EndlessRun> run_;
  std::string job_;
};

TEST_F(Slurm, AJobIsRequeuedAfterASignalButNotAfterScancel) {
  sbatch("1:00:00");
  run_->await_step_after(0);
  output_of({"scancel", "--signal=USR1", job_});
  await_state("PENDING");
  EXPECT_EQ(run_->status("run"), "paused");
  EXPECT_THAT(log(), ContainsRegex("The job ends in (5. min|1 h)[^\n]*says Slurm"));

  const Index paused_at = run_->steps();
  run_->await_step_after(paused_at);
  output_of({"scancel", job_});
  await_state("CANCELLED");
  EXPECT_EQ(run_->status("run"), "paused");
  EXPECT_THAT(log(), HasSubstr("the job was cancelled"));
  EXPECT_EQ(run_->difference_from_unbroken(), "");
}

TEST_F(Slurm, ARequeuedJobTakesFewerNodesOfItsRange) {
  sbatch("1:00:00",
         wrapped(LOCKSTEP_PROGRAM, "--parallel.tensor=auto --parallel.pipeline=auto --zero.stage=auto"),
         "1-2");
  run_->await_step_after(0);
  output_of({"scontrol", "update", "NodeName=node[2-4]", "State=DRAIN", "Reason=busy"});
  output_of({"scancel", "--signal=USR1", job_});
  await_state("PENDING");
  EXPECT_NO_THROW(run_->await_step_after(run_->steps()));
  output_of({"scontrol", "update", "NodeName=node[2-4]", "State=RESUME"});
  output_of({"scancel", job_});
  await_state("CANCELLED");
  EXPECT_THAT(log(), ContainsRegex("auto  .*layout   4 ranks.*auto  .*layout   2 ranks"));
  EXPECT_EQ(run_->difference_from_unbroken(), "");
}

// srun's own status for that is the one of bad input.
TEST_F(Slurm, AProgramThatTheNodesCannotStartIsTriedAgain) {
  const std::string program = run_->scratch().write("program", "#!/not/mounted\n");
  std::filesystem::permissions(program, std::filesystem::perms::owner_all);
  sbatch("1:00:00", program);
  await("the job's end", [&] {
    return std::filesystem::exists(run_->scratch() / fmt::format("slurm-{}.out", job_)) &&
           log().find("esubmitting") != std::string::npos;
  });
  ASSERT_THAT(log(), HasSubstr("before the run began. Resubmitting"));
  std::filesystem::remove(program);
  std::filesystem::create_symlink(LOCKSTEP_PROGRAM, program);
  run_->await_step_after(0);
  output_of({"scancel", job_});
  await_state("CANCELLED");
  EXPECT_EQ(run_->status("run"), "paused");
}

TEST_F(Slurm, AFaultyNodeIsNamedAndLeftOut) {
  const std::string faulty =
      wrapped(LOCKSTEP_FAULTY_PROGRAM, "--train.steps=600 --run.save_every=5 --run.audit_every=1",
              "[ $SLURMD_NODENAME != node2 ] || export FAULT_PERIOD=1000");
  sbatch("1:00:00", faulty, /*nodes=*/"3", /*ranks_per_node=*/"1");
  await_state("COMPLETED", /*patience=*/300);
  EXPECT_THAT(log(), HasSubstr("rank 1 on node2 computed a wrong result"));
  EXPECT_THAT(log(), HasSubstr("the next job leaves out node2"));
  EXPECT_EQ(run_->status("run"), "finished");
  ASSERT_EQ(run_->train("healthy", {"--train.steps=600"}).status, 0);
  EXPECT_EQ(run_->difference("run", "healthy"), "");
}

TEST_F(Slurm, SrunPassesOnUsr1) {
  Process job = srun(mpi_type());
  run_->await_step_after(0);
  ::kill(job.id(), SIGUSR1);
  EXPECT_EQ(job.wait().status, 0);
  EXPECT_EQ(run_->status("run"), "paused");
  EXPECT_EQ(run_->difference_from_unbroken(), "");
}

TEST_F(Slurm, ADeadRankEndsAPlainSrun) {
  Process job = srun(mpi_type());
  run_->await_step_after(0);
  ::kill(run_->process_of(1), SIGKILL);
  const Outcome outcome = job.wait();
  EXPECT_NE(outcome.status, 0);
  EXPECT_THAT(outcome.err, ContainsRegex("rank 1 on [^ ]+ has died"));
  EXPECT_EQ(run_->status("run"), "running");
}

TEST_F(Slurm, TasksWithoutMpiAreRefused) {
  const Outcome outcome = srun("none").wait();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("--mpi=pmi2"));
  EXPECT_THAT(outcome.err, Not(ContainsRegex("independent copies instead.*independent copies instead")));
  EXPECT_FALSE(std::filesystem::exists(run_->scratch() / "run"));
}

}  // namespace
}  // namespace lockstep::testing
