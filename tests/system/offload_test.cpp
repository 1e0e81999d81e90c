#include <fcntl.h>
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "aio/scratch_file.hpp"
#include "core/file.hpp"
#include "support/endless_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

class Offload : public ::testing::Test {
 protected:
  Offload() { std::filesystem::create_directory(disk); }
  ~Offload() override { std::filesystem::remove(disk); }

  // Pieces of one block, so that each unit takes every staging buffer more than once.
  Words nvme() const {
    return {"--zero.offload=nvme", "--zero.offload_path=" + disk.string(), "--zero.offload_piece=4096"};
  }

  // Returns the log.
  std::string train(const std::string& dir, const Words& words, const Launch& launch = {}) const {
    const Outcome outcome = run.train(dir, kShort + words, launch);
    EXPECT_EQ(outcome.status, 0) << dir << ": " << outcome.err;
    return outcome.out;
  }

  nlohmann::json summary(const std::string& dir) const {
    return nlohmann::json::parse(read_file(run.scratch().path() / dir / "summary.json"));
  }

  static Words stage(int number) { return {fmt::format("--zero.stage={}", number)}; }
  static Words until(int step) { return {fmt::format("--run.stop_after={}", step)}; }

  inline static const Words kShort = {"--model.sequence=12", "--train.steps=4"};
  const TinyRun run;
  // Beside the program, since /tmp may be kept in memory.
  const std::filesystem::path disk =
      std::filesystem::canonical(LOCKSTEP_PROGRAM).parent_path() / run.scratch().path().filename();
};

TEST_F(Offload, ChangesNoBitAtAnyStage) {
  train("memory", {});
  train("0", nvme() + stage(0), {.ranks = 2});
  train("2", nvme() + stage(2) + Words{"--zero.offload_buffers=1"}, {.threads = 2});
  train("3", nvme() + stage(3) + Words{"--train.recompute=full", "--run.save_every=1"});
  EXPECT_THAT(train("3-on-3", nvme() + stage(3) + Words{"--zero.io_engine=threads", "--zero.io_direct=false"},
                    {.ranks = 3}),
              HasSubstr("(threads, through the page cache): weights"));
  train("3-apart", nvme() + stage(3) + Words{"--run.shared_memory=false", "--zero.reduce_depth=0"},
        {.ranks = 2});
  train("3-moments", nvme() + stage(3) + Words{"--zero.offload_weights=none"}, {.ranks = 2});
  EXPECT_THAT(train("cpu", {"--zero.offload=cpu"}), HasSubstr("changes nothing here"));
  EXPECT_THAT(train("weights", {"--zero.offload_weights=nvme"}), HasSubstr("no effect below stage 3"));
  for (const char* dir : {"0", "2", "3", "3-on-3", "3-apart", "3-moments", "cpu"})
    EXPECT_EQ(run.difference("memory", dir), "") << dir;
}

TEST_F(Offload, ResumesWithAndWithoutItIn16BitsAndOneRound) {
  const Words words = {"--train.precision=bf16", "--train.global_batch=4", "--model.family=llama"};
  train("memory", words);
  train("broken", words + nvme() + stage(3) + until(1), {.ranks = 2});
  train("broken", words + nvme() + stage(0) + until(2), {.ranks = 2});
  train("broken", words + until(3));
  train("broken", words + nvme() + stage(3) + Words{"--zero.prefetch_depth=0"});
  EXPECT_EQ(run.difference("memory", "broken"), "");

  const Words from = words + Words{"--model.from=memory"};
  train("tuned", from);
  train("tuned-on-disk", from + nvme() + stage(3));
  EXPECT_EQ(run.difference("tuned", "tuned-on-disk"), "");
}

TEST_F(Offload, TakesEveryKindOfOptimizer) {
  int number = 0;
  for (const Words& rule :
       {Words{"--optimizer.type=lamb", "--zero.stage=3"},
        Words{"--optimizer.type=sgd", "--optimizer.momentum=0", "--zero.stage=3"},
        Words{"--optimizer.type=lion", "--train.precision=bf16"},
        Words{"--optimizer.type=sgd", "--optimizer.nesterov=true", "--zero.stage=0"},
        Words{"--optimizer.type=adagrad", "--zero.stage=3"}, Words{"--optimizer.type=adam"},
        Words{"--optimizer.type=onebit-adam", "--optimizer.freeze_step=2", "--zero.stage=0"}}) {
    const std::string dir = rule.front().substr(rule.front().find('=') + 1) + std::to_string(number++);
    train(dir, rule, {.ranks = 2});
    train(dir + "-on-disk", rule + nvme(), {.ranks = 2});
    EXPECT_EQ(run.difference(dir, dir + "-on-disk"), "") << dir;
  }
}

TEST_F(Offload, ChangesNoBitInAMesh) {
  const Words words = {"--parallel.pipeline=2", "--parallel.tensor=3"};
  train("memory", words, {.ranks = 6});
  train("disk", words + nvme() + stage(3) + until(2), {.ranks = 6});
  train("disk", words + nvme() + stage(3), {.ranks = 6});
  EXPECT_EQ(run.difference("memory", "disk"), "");
}

// The host's update is other code than the device's, and every copy between them is put off until it is
// awaited.
TEST_F(Offload, ChangesNoBitOnTheGpusRoute) {
  const Words cpu = {"--zero.offload=cpu", "--zero.offload_piece=4096"};
  const auto compare = [&](const std::string& name, const Words& job, const std::vector<Words>& tiers) {
    const Words words = job + Words{"--gpu=rehearse", "--model.layers=1", "--train.global_batch=6"};
    train(name, words, {.ranks = 2});
    // A step in each tier, and the rest in the last.
    for (int step = 1; const Words& tier : tiers) {
      train(name + "-offloaded", words + tier + (&tier == &tiers.back() ? Words{} : until(step++)),
            {.ranks = 2});
    }
    EXPECT_EQ(run.difference(name, name + "-offloaded"), "") << name;
  };
  compare("fp16", {"--train.precision=fp16", "--train.loss_scale=1024"},
          {nvme() + stage(3), cpu + stage(0), cpu + stage(3) + Words{"--zero.offload_weights=cpu"}});
  compare("lamb", {"--optimizer.type=lamb"},
          {cpu, nvme() + stage(3) + Words{"--zero.offload_buffers=1"},
           stage(3) + Words{"--zero.offload_weights=cpu"}});
  compare("signs", {"--optimizer.type=onebit-adam", "--optimizer.freeze_step=2", "--zero.stage=0"}, {nvme()});
}

TEST_F(Offload, LeavesADeepModelAFifthOfItsMemory) {
  const Words deep = {"--model.layers=64",     "--model.hidden=144",     "--train.steps=1",
                      "--train.micro_batch=1", "--train.global_batch=2", "--train.eval_every=0",
                      "--run.save=false"};
  train("memory", deep + stage(0));
  train("disk",
        deep + stage(3) +
            Words{"--zero.offload=nvme", "--zero.offload_path=" + disk.string(), "--train.recompute=full"});
  EXPECT_EQ(run.column("memory", "grad_norm"), run.column("disk", "grad_norm"));
  const nlohmann::json offloaded = summary("disk");
  EXPECT_LT(offloaded["peak_rss_bytes"].get<Index>(), summary("memory")["peak_rss_bytes"].get<Index>() / 5);
  EXPECT_GE(offloaded["offload"]["disk_bytes"].get<Index>(), 16 * offloaded["parameters"].get<Index>());
}

TEST_F(Offload, SaysWhichWeightsHaveGrownOnTheDisk) {
  const Words words =
      kShort + Words{"--optimizer.lr=1000", "--optimizer.weight_decay=100", "--train.steps=20"};
  const Outcome in_memory = run.train("memory", words);
  EXPECT_THAT(in_memory.err, HasSubstr("the largest weight is"));
  EXPECT_EQ(run.train("disk", words + nvme() + stage(3)).err, in_memory.err);
}

TEST_F(Offload, MakesAMissingDirectory) {
  const Outcome outcome =
      run.train("run", {"--zero.offload=nvme", "--zero.offload_path=" + (disk / "a/b").string()});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(std::filesystem::remove_all(disk / "a"), 2);
}

TEST_F(Offload, RefusesAPathThatCannotServe) {
  const auto refusal = [&](const Words& words) {
    const Outcome outcome = run.train("refused", Words{"--zero.offload=nvme"} + words);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_FALSE(std::filesystem::exists(run.scratch() / "refused"));
    return outcome.err;
  };
  EXPECT_THAT(refusal({}), HasSubstr("needs zero.offload_path"));
  EXPECT_THAT(refusal({"--zero.offload_path=tiny.ini/below"}),
              AllOf(HasSubstr("zero.offload_path"), HasSubstr("is not a directory")));
  if (aio::is_in_memory("/dev/shm")) {
    EXPECT_THAT(refusal({"--zero.offload_path=/dev/shm"}), HasSubstr("(tmpfs)"));
  }
  // 13 trillion parameters.
  EXPECT_THAT(refusal(nvme() + stage(3) + Words{"--model.layers=1024", "--model.hidden=32769"}),
              AllOf(HasSubstr(" free on "), HasSubstr("choose another disk")));
}

TEST_F(Offload, EndsTheRunIfTheDiskFailsAndLeavesNoFileAfterAKill) {
  const EndlessRun endless;
  const auto scratch_file = [&] {
    for (const auto& entry :
         std::filesystem::directory_iterator(fmt::format("/proc/{}/fd", endless.process_of(0)))) {
      std::error_code closed;
      if (std::filesystem::read_symlink(entry, closed).parent_path() == disk) return entry.path();
    }
    return std::filesystem::path();
  };
  {
    Process job = endless.launch(1, nvme() + stage(3));
    endless.await_step_after(1);
    EXPECT_GT(std::filesystem::file_size(scratch_file()), 0);
    EXPECT_TRUE(std::filesystem::is_empty(disk));
    ::kill(endless.process_of(0), SIGKILL);
    job.wait();
    EXPECT_TRUE(std::filesystem::is_empty(disk));
  }
  std::filesystem::remove_all(endless.scratch() / "run");
  Process job = endless.launch(1, nvme() + stage(3));
  endless.await_step_after(1);
  const File file(scratch_file(), O_WRONLY);
  await("the run to fail",
        [&] { return ::ftruncate(file.descriptor(), 0) == 0 && endless.status("run") == "failed"; });
  EXPECT_THAT(job.wait().err, HasSubstr("cannot read " + disk.string()));
}

}  // namespace
}  // namespace lockstep::testing
