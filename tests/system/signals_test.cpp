// What signals, broken pipes and full disks do to each kind of command.

#include <fcntl.h>
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <set>

#include "batch/signals.hpp"
#include "comm/world.hpp"
#include "core/file.hpp"
#include "support/endless_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;

class Signals : public ::testing::Test {
 protected:
  // In a process group of its own, as from a terminal. The script's arguments are `words`.
  Process shell(const std::string& script, const Words& words) const {
    return {Words{"setsid", "env", "--default-signal", "bash", "-c", script, "bash"} + words,
            {.directory = run_.scratch().path()}};
  }

  std::set<std::string> files() const {
    std::set<std::string> names;
    for (const auto& file : std::filesystem::directory_iterator(run_.scratch().path()))
      names.insert(file.path().filename());
    return names;
  }

  EndlessRun run_;
};

TEST_F(Signals, ARunBehindTeeSavesAndPauses) {
  struct Case {
    int signal;
    Words launcher;
  };
  const Words mpiexec = {LOCKSTEP_MPIEXEC, "-n", "2"};
  for (const Case& one : std::vector<Case>{{SIGINT, {}}, {SIGHUP, {}}, {SIGXCPU, {}}, {SIGINT, mpiexec}}) {
    SCOPED_TRACE(one.signal);
    // Open MPI's launcher answers Ctrl-C by killing the ranks.
    if (!one.launcher.empty() && comm::library_version().starts_with("Open MPI")) continue;
    const Index before = run_.steps();
    Process job = shell(R"(ulimit -c 0; trap : INT HUP XCPU; PMI_RANK=0 "$@" 2>&1 | tee log)",
                        one.launcher + run_.command({"--run.log_every=1"}));
    run_.await_step_after(before);
    ::kill(-job.id(), one.signal);
    job.wait();
    EXPECT_EQ(run_.status("run"), "paused");
    EXPECT_THAT(run_.checkpoints("run"),
                ::testing::Contains(::testing::EndsWith(fmt::format("step-{:08}.h5", run_.steps()))));
  }
  EXPECT_EQ(run_.difference_from_unbroken(), "");
}

TEST_F(Signals, NohupKeepsARunGoing) {
  Process job = shell(R"(exec nohup "$@")", {LOCKSTEP_PROGRAM, "train", "tiny.ini", "--run.dir=run"});
  run_.await_step_after(0);
  ::kill(job.id(), SIGHUP);
  run_.await_step_after(run_.steps() + 100);
  ::kill(job.id(), SIGTERM);
  EXPECT_THAT(job.wait().out, HasSubstr("received SIGTERM"));
}

TEST_F(Signals, EachEndsGenerateWithAMessage) {
  ASSERT_EQ(run_.train("run", {"--train.steps=1"}).status, 0);
  for (const int signal : {SIGUSR1, SIGUSR2, SIGTERM, SIGINT, SIGHUP, SIGXCPU}) {
    ::mkfifo((run_.scratch() / "prompts").c_str(), 0600);
    Process job = shell(R"(exec "$@")", {LOCKSTEP_PROGRAM, "generate", "run", "--prompts=prompts"});
    const File prompts(run_.scratch() / "prompts", O_WRONLY);  // waits for the reader
    ::kill(job.id(), signal);
    const Outcome outcome = job.wait();
    EXPECT_EQ(outcome.status, 128 + signal);
    EXPECT_EQ(outcome.err, fmt::format("lockstep: error: interrupted by {}; the output is incomplete\n",
                                       batch::stop_signal_name(signal)));
  }
}

TEST_F(Signals, AnInterruptedPrepareLeavesTheOldDataset) {
  ::mkfifo((run_.scratch() / "endless.txt").c_str(), 0600);
  const File pipe(run_.scratch() / "endless.txt", O_RDWR);
  const std::set<std::string> before = files();
  const std::string tokens = read_file(run_.scratch() / "corpus.bin");
  for (const int ranks : {0, 2}) {
    Process job = start_lockstep({"prepare", "text.txt", "endless.txt", "--format=text", "--output=corpus"},
                                 {.ranks = ranks, .directory = run_.scratch().path()});
    await("the drafts", [&] { return files().size() >= before.size() + 3; });
    ::kill(job.id(), SIGUSR1);
    const Outcome outcome = job.wait();
    // After a signal, mpiexec's own status is a matter of timing.
    EXPECT_TRUE(ranks > 0 || outcome.status == 128 + SIGUSR1) << outcome.status;
    EXPECT_THAT(outcome.err, HasSubstr("interrupted by SIGUSR1"));
    EXPECT_EQ(files(), before);
    EXPECT_EQ(read_file(run_.scratch() / "corpus.bin"), tokens);
  }
}

TEST_F(Signals, ALimitOnFilesIsAnErrorThatLeavesNothing) {
  run_.scratch().write("long.txt", std::string(Index{12} << 20, 'a'));
  const std::set<std::string> before = files();
  // MPI's shared memory needs some room too.
  const Outcome outcome =
      shell(R"(ulimit -f 20000; exec "$@")", {LOCKSTEP_PROGRAM, "prepare", "long.txt", "--output=long"})
          .wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("File too large"));
  EXPECT_EQ(files(), before);
}

TEST_F(Signals, LostOutputFailsOnlyACommandThatIsRunForIt) {
  for (const auto& [command, status] :
       {std::pair<std::string, int>{"train tiny.ini --run.dir=run --train.steps=2", 0},
        {"prepare text.txt --output=other", 0},
        {"export run --output=model", 0},
        {"eval run --data=corpus --json", 1},
        {"inspect run", 1},
        {"--version", 1},
        {"train --help", 1},
        {"pretrain_gpt --num-layers=1 --hidden-size=8 --num-attention-heads=1 --seq-length=8 "
         "--train-iters=1 --micro-batch-size=1 --lr=1e-3 --data-path=corpus --print-input",
         1}}) {
    const Outcome outcome = shell(fmt::format(R"("$1" {} >/dev/full)", command), {LOCKSTEP_PROGRAM}).wait();
    EXPECT_EQ(outcome.status, status) << command << outcome.err;
    EXPECT_EQ(outcome.err.find("cannot write the output: No space") != std::string::npos, status == 1)
        << command;
  }
  EXPECT_EQ(shell(R"("$1" --version >&-)", {LOCKSTEP_PROGRAM}).wait().status, 1);
  // As after `| head`.
  const Outcome unread = shell(R"(exec > >(:); wait $!; "$1" --help)", {LOCKSTEP_PROGRAM}).wait();
  EXPECT_EQ(unread.status, 128 + SIGPIPE);
  EXPECT_EQ(unread.err, "");
}

}  // namespace
}  // namespace lockstep::testing
