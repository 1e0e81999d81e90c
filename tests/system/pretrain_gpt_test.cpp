#include <gmock/gmock.h>

#include <filesystem>
#include <sstream>

#include "core/file.hpp"
#include "support/event_files.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr const char* kTiny =
    "--num-layers 2 --hidden-size 32 --num-attention-heads 2 --seq-length 16 --train-iters 4 --split 8,1,1 "
    "--log-interval 2 --eval-interval 2 --eval-iters 1 ";

std::vector<std::string> words_of(const std::string& line) {
  std::istringstream stream(line);
  return {std::istream_iterator<std::string>(stream), {}};
}

class PretrainGpt : public ::testing::Test {
 protected:
  PretrainGpt() {
    // TinyRun's corpus has one entry, and Megatron's order splits by entries.
    std::string lines;
    for (int line = 0; line < 40; ++line)
      lines +=
          R"({"text": "the queue ends a run that resumes, time )" + std::to_string(line * line) + "\"}\n";
    const Outcome outcome = run_lockstep(
        {"prepare", run_.scratch().write("lines.jsonl", lines), "--output", run_.scratch() / "lines"});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
  }

  Outcome launch(const std::string& flags, int ranks = 0) const {
    return run_lockstep(
        words_of(std::string("pretrain_gpt --data-path lines --micro-batch-size 2 --lr 1e-3 ") + kTiny +
                 flags),
        {.ranks = ranks, .directory = run_.scratch().path()});
  }

  Outcome pretrain(const std::string& flags, int ranks = 0) const {
    const Outcome outcome = launch(flags, ranks);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome;
  }

  TinyRun run_;
};

TEST_F(PretrainGpt, TheExampleJobGivesTheSameBitsAtEveryStageOnFourRanks) {
  const std::string data = LOCKSTEP_SOURCE_DIR "/tests/data/megatron/";
  std::vector<std::string> command = words_of(kTiny);
  command.insert(command.begin(), LOCKSTEP_SOURCE_DIR "/jobs/megatron-gpt.sh");
  std::filesystem::create_directory(run_.scratch() / "0");
  const std::string users = run_.scratch().write("0/deepspeed.json", "mine");
  for (const std::string stage : {"0", "1", "2", "3"}) {
    const Launch launch{
        .directory = run_.scratch().path(),
        .environment = {("LOCKSTEP=" LOCKSTEP_PROGRAM), ("MPIEXEC=" LOCKSTEP_MPIEXEC), "RANKS=4",
                        "STAGE=" + stage, "SAVE=" + stage, "GLOBAL_BATCH=8",
                        "CORPUS=" + data + "corpus_text_document", "VOCAB=" + data + "tiny-vocab.json",
                        "MERGES=" + data + "tiny-merges.txt"}};
    const Outcome outcome = Process(command, launch).wait();
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(
        outcome.out,
        AllOf(ContainsRegex("\n iteration +4/ +4 . consumed samples: +32 .* loss scale: 4096.0 . actual"),
              HasSubstr("\n validation loss at iteration 2 | lm loss value: "),
              HasSubstr("iteration 4 on 8-sample draw from validation set"),
              HasSubstr("iteration 4 on 8-sample draw from test set"), HasSubstr("RUNS ON THE CPU")));
    EXPECT_EQ(run_.difference("0", stage), "");
  }
  EXPECT_EQ(read_file(users), "mine");
}

TEST_F(PretrainGpt, AResubmittedJobAndItsPrintedInputGiveTheBitsOfAnUnbrokenOne) {
  run_.scratch().write("ds.json",
                       "csv_monitor: {enabled: true}\nwall_clock_breakdown: true\nsteps_per_print: 3");
  run_.scratch().write("job.ini", pretrain("--save printed --global-batch-size 4 --print-input").out);
  EXPECT_FALSE(std::filesystem::exists(run_.scratch() / "printed"));
  ASSERT_EQ(run_lockstep({"train", "job.ini"}, {.directory = run_.scratch().path()}).status, 0);

  const std::string job =
      "--save broken --save-interval 2 --deepspeed --deepspeed_config ds.json --exit-interval 3";
  EXPECT_THAT(pretrain(job, 2).out,
              AllOf(HasSubstr("\nstep=3, skipped=0, lr=[0.00025, "), Not(HasSubstr("draw from")),
                    ContainsRegex("\ntime .ms. . fwd: [0-9.]+ . bwd: ")));
  EXPECT_EQ(run_.status("broken"), "stopped");
  std::filesystem::remove(run_.checkpoints("broken").back());  // so step 3 is done twice
  EXPECT_THAT(pretrain(job + " --exit-interval 9").out, HasSubstr("Resuming after step 2"));
  EXPECT_EQ(run_.difference("printed", "broken"), "");

  auto unbroken = read_events(run_.scratch() / "printed/tensorboard");
  auto resumed = read_events(run_.scratch() / "broken/tensorboard");
  for (const char* tag : {"lm-loss-training/lm loss", "learning-rate/learning-rate vs samples",
                          "grad-norm/grad-norm vs tokens", "lm-loss-validation/lm loss validation"})
    EXPECT_EQ(resumed.at(tag), unbroken.at(tag));
  EXPECT_EQ(resumed["lm-loss-training/lm loss vs tokens"].at(3),
            std::pair(Index{256}, std::stof(run_.column("broken", "loss").at(3))));
  EXPECT_EQ(read_file(run_.scratch() / "DeepSpeedJobName/Train_Samples_lr.csv"),
            "step,lr\n4,0.00075\n8,0.0005\n12,0.00025\n16,0\n");
}

TEST_F(PretrainGpt, WithoutSaveEachTrialStartsAnewAndSavesNothing) {
  for (int job = 0; job < 2; ++job)
    EXPECT_THAT(pretrain("--train-tokens 90").out, HasSubstr("finished at step 3"));
  for (const auto& entry : std::filesystem::recursive_directory_iterator(run_.scratch() / "runs"))
    EXPECT_NE(entry.path().extension(), ".h5");
}

TEST_F(PretrainGpt, AKillSwitchStopsTheJobWhileItExists) {
  const std::string kill_switch = run_.scratch().write("halt", "");
  EXPECT_THAT(pretrain("--save job --kill-switch-file halt").out, HasSubstr("halt exists"));
  EXPECT_EQ(run_.status("job"), "stopped");
  std::filesystem::remove(kill_switch);
  EXPECT_THAT(pretrain("--save job --kill-switch-file halt").out, HasSubstr("finished at step 4"));
}

TEST_F(PretrainGpt, LoadGoesOnElsewhereAndFinetuneStartsAnew) {
  pretrain("--save first --load first --save-interval 2");
  EXPECT_THAT(launch("--save branch --load frist"),
              AllOf(Field(&Outcome::status, 2), Field(&Outcome::err, HasSubstr("frist does not exist"))));
  EXPECT_FALSE(std::filesystem::exists(run_.scratch() / "branch"));
  pretrain("--save branch --load first --load-tag global_step2");
  EXPECT_EQ(run_.column("branch", "step"), (std::vector<std::string>{"3", "4"}));
  EXPECT_EQ(run_.column("branch", "loss").back(), run_.column("first", "loss").back());
  pretrain("--save tuned --load first --finetune");
  EXPECT_EQ(run_.column("tuned", "step").front(), "1");
  EXPECT_LT(std::stof(run_.column("tuned", "loss").front()),
            std::stof(run_.column("first", "loss").front()) - 0.05);

  pretrain("--save continued --load first --finetune --exit-interval 2");
  pretrain("--save continued --load continued");
  EXPECT_EQ(run_.difference("tuned", "continued"), "");
}

}  // namespace
}  // namespace lockstep::testing
