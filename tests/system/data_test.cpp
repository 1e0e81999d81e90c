#include <fmt/core.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <random>

#include "support/dataset_files.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

// Beside TinyRun's files: `web`, `my code` and the instruction data `chat`, all with 255 between documents.
class RunOnData : public ::testing::Test {
 protected:
  RunOnData() {
    std::mt19937 random(1);
    for (const std::string name : {"web", "my code", "chat"}) {
      std::vector<IdList> entries(40);
      for (IdList& entry : entries) {
        for (auto left = 2 + random() % 20; left > 0; --left)
          entry.push_back(static_cast<int>(random() % 200));
        entry.push_back(255);
      }
      write_entries(run.scratch() / name, entries, name == "chat");
    }
  }

  Outcome train(const std::string& dir, Words words, const Words& more = {}, int ranks = 0) const {
    words.insert(words.begin(),
                 {"--model.layers=1", "--model.hidden=12", "--model.sequence=16", "--model.vocabulary=257"});
    words.insert(words.end(), more.begin(), more.end());
    return run.train(dir, words, {.ranks = ranks});
  }

  // Returns what the first attempt of the broken run printed.
  Outcome expect_same_bits_on_other_ranks_and_resumed(const Words& words) const {
    const Outcome whole = train("whole", words);
    EXPECT_EQ(whole.status, 0) << whole.err;
    Outcome first = train("broken", words, {"--run.stop_after=3"}, 3);
    EXPECT_EQ(first.status, 0) << first.err;
    EXPECT_EQ(train("broken", words, {}, 2).status, 0);
    EXPECT_EQ(run.difference("whole", "broken"), "");
    return first;
  }

  TinyRun run;
};

TEST_F(RunOnData, AMegatronBlendHasTheSameBitsOnAnyRanksAndWritesNothingBesideTheData) {
  const auto files = [&] {
    return std::distance(std::filesystem::directory_iterator(run.scratch().path()), {});
  };
  const auto before = files();
  const Outcome outcome = expect_same_bits_on_other_ranks_and_resumed(
      {"--data.order=megatron", "--data.path=0.7 web 0.3 my\\ code", "--data.split=8,1,1",
       "--data.mask_eod_loss=true", "--data.reset_positions=true", "--data.reset_attention=true",
       "--data.end_of_document=255"});
  EXPECT_THAT(outcome.out,
              AllOf(HasSubstr("a blend of 2 datasets in Megatron's order"), HasSubstr("30.0% my code")));
  EXPECT_EQ(files(), before + 2);
}

TEST_F(RunOnData, AStreamBlendWithInstructionDataHasTheSameBitsOnAnyRanks) {
  const Outcome outcome = expect_same_bits_on_other_ranks_and_resumed(
      {"--data.train_path=1 corpus 2 chat", "--data.valid_path=chat", "--data.long_examples=drop"});
  EXPECT_THAT(outcome.out, HasSubstr("examples packed into"));
  EXPECT_THAT(outcome.err, HasSubstr("are left out for having over 17 tokens"));
}

// 197 examples of 5 tokens, and 3 of 41, of which the last has its targets beyond the sequence.
TEST_F(RunOnData, OverOnePercentOfLongExamplesAreRefusedUnlessTheyAreToBeDroppedOrCut) {
  std::vector<IdList> examples(197, IdList(5, 1));
  examples.insert(examples.end(), {IdList(41, 1), IdList(41, 1), IdList(41, 2)});
  examples.back().back() = 1;
  write_entries(run.scratch() / "chat", examples, /*masked=*/true);
  const Words words = {"--data.path=chat", "--data.split=1", "--train.steps=1"};
  const Outcome refused = train("run", words);
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.err, HasSubstr("too short for 3 of the 200 examples of chat; 40 would hold them all"));
  EXPECT_FALSE(std::filesystem::exists(run.scratch() / "run"));
  EXPECT_THAT(train("drop", words, {"--data.long_examples=drop"}).out,
              AllOf(HasSubstr("985 tokens for training"), HasSubstr("197 examples packed into 50 samples")));
  const Outcome cut = train("cut", words, {"--data.long_examples=cut"});
  EXPECT_THAT(cut.out, HasSubstr("199 examples packed into 52 samples"));
  EXPECT_THAT(cut.err, HasSubstr("1 are left out and 2 cut"));
  examples.pop_back();
  examples.push_back({1, 1});
  write_entries(run.scratch() / "chat", examples, /*masked=*/true);
  EXPECT_EQ(train("few", words).status, 0);
}

// `lockstep eval` takes each window once. The set has 5 of them, and a validation has room for 8.
TEST_F(RunOnData, AValidationCountsNoSampleTwice) {
  IdList ids;
  for (const int id : {3, 50, 7, 120, 9}) ids.insert(ids.end(), 16, id);
  ids.push_back(1);
  write_entries(run.scratch() / "five", {ids});
  for (const std::string order : {"stream", "megatron"}) {
    ASSERT_EQ(train(order, {"--data.train_path=web", "--data.valid_path=five", "--data.order=" + order,
                            "--model.init_std=0.5", "--train.steps=1", "--train.global_batch=8"})
                  .status,
              0);
    const std::string printed =
        run_lockstep({"eval", run.scratch() / order, "--data", run.scratch() / "five", "--json"}).out;
    EXPECT_NEAR(std::stod(run.column(order, "valid_loss").back()),
                nlohmann::json::parse(printed)["loss"].get<double>(), 1e-5)
        << order;
  }
}

// Megatron would shuffle the set's epochs together, and each draw of 4 could have a window twice.
TEST_F(RunOnData, MegatronsValidationsOfASmallSetAllHaveTheSameSamples) {
  ASSERT_EQ(
      train("run", {"--data.train_path=web", "--data.valid_path=web", "--data.order=megatron",
                    "--optimizer.lr=0", "--train.global_batch=4", "--train.eval_every=1", "--train.steps=12"})
          .status,
      0);
  const std::vector<std::string> losses = run.column("run", "valid_loss");
  EXPECT_EQ(std::ranges::count(losses, losses.front()), 12);
}

TEST_F(RunOnData, WhatHasNoTargetsIsInNoMean) {
  write_entries(run.scratch() / "half", {IdList(17, 1), IdList(17, 2)}, /*masked=*/true);
  write_entries(run.scratch() / "none", {IdList(17, 2)}, /*masked=*/true);
  const Outcome outcome = train(
      "run", {"--data.train_path=half", "--data.valid_path=none", "--train.global_batch=1",
              "--train.micro_batch=1", "--train.eval_every=100", "--optimizer.lr=0", "--model.dropout=0"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const std::vector<std::string> losses = run.column("run", "loss");
  EXPECT_EQ(std::ranges::count(losses, "nan"), 3);
  const float loss = std::stof(losses[losses[0] == "nan" ? 1 : 0]);
  EXPECT_THAT(outcome.out, HasSubstr(fmt::format("step 6/6  loss {:7.4f}", loss)));
  EXPECT_EQ(run.column("run", "valid_loss").back(), "");
}

// Made for 60 samples, the order would have three epochs shuffled as one; made for 20, it has one.
TEST_F(RunOnData, AnExtendedRunKeepsItsMegatronOrderAndSaysSo) {
  const Words words = {"--data.order=megatron", "--data.path=web", "--optimizer.decay_steps=6",
                       "--train.eval_every=0"};
  ASSERT_EQ(train("whole", words, {"--data.order_samples=20"}).status, 0);
  ASSERT_EQ(train("reshuffled", words).status, 0);
  EXPECT_NE(run.column("whole", "loss").front(), run.column("reshuffled", "loss").front());

  EXPECT_THAT(train("extended", words, {"--train.steps=2"}).out, Not(HasSubstr("the order stays")));
  EXPECT_THAT(train("extended", words, {"--run.stop_after=4"}, 2).out,
              AllOf(HasSubstr("made for 20 samples"), HasSubstr("one for 60"), HasSubstr("come again")));
  ASSERT_EQ(train("extended", words).status, 0);
  EXPECT_EQ(run.difference("whole", "extended"), "");
}

// 101 tokens hold 10 samples of 10, which is one step.
TEST_F(RunOnData, EpochsSetTheStepsAndTheScheduleAndExtendARun) {
  write_entries(run.scratch() / "ten", {IdList(101, 3)});
  const Words words = {"--data.path=ten", "--data.split=1", "--model.sequence=10"};
  ASSERT_EQ(train("steps", words, {"--train.steps=3"}).status, 0);
  ASSERT_EQ(train("epochs", words, {"--train.epochs=2.5", "--run.stop_after=1"}).status, 0);
  const Outcome resumed =
      run_lockstep({"train", "epochs/input.ini", "--run.stop_after="}, {.directory = run.scratch().path()});
  ASSERT_EQ(resumed.status, 0) << resumed.err;
  EXPECT_EQ(run.difference("steps", "epochs"), "");
  EXPECT_THAT(train("epochs", words, {"--train.epochs=5"}).out,
              AllOf(HasSubstr("train.steps was 3 and is now 5"), HasSubstr("finished at step 5")));
}

TEST_F(RunOnData, UpstreamsDefectIsNamedOnce) {
  const Outcome outcome =
      train("run",
            {"--data.path=" LOCKSTEP_SOURCE_DIR "/tests/data/megatron/shortidx_text_document",
             "--data.order=megatron", "--model.vocabulary=500", "--train.steps=1"},
            {}, 2);
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.err, HasSubstr("--append-eod"));
  EXPECT_EQ(outcome.err.find("--append-eod"), outcome.err.rfind("--append-eod"));
}

TEST_F(RunOnData, OneDocumentInMegatronsOrderLeavesNoValidationAndSaysWhy) {
  const Outcome outcome = train("run", {"--data.order=megatron", "--train.steps=1"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("no validation loss"), HasSubstr("only between documents")));
}

TEST_F(RunOnData, WhatCannotWorkIsRefusedBeforeTheRunBegins) {
  const std::vector<std::pair<Words, std::string>> faults = {
      {{"--data.order=megatron", "--data.path=1 web 1 corpus"}, "leaves no validation data of corpus"},
      {{"--data.path=1 web 1 absent"}, "absent.idx do not exist"},
      {{"--data.path=chat", "--model.sequence=1"}, "too short for every training example of chat"},
      {{"--data.train_path=corpus", "--data.valid_path=web", "--model.sequence=1000"},
       "data.valid_path = web has no whole sample"},
      {{"--data.end_of_document=300"}, "data.end_of_document = 300 is beyond the vocabulary"}};
  for (const auto& [words, message] : faults) {
    const Outcome outcome = train("run", words);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(message));
    EXPECT_FALSE(std::filesystem::exists(run.scratch() / "run"));
  }
}

// Only the rank that builds the index reads this entry.
TEST_F(RunOnData, ADamagedIndexEndsAllRanksWithOneMessage) {
  std::string index = index_of(8, 2, IdList(20, 10));
  index[34 + 4 * 7] = 11;
  run.scratch().write("web.idx", index);
  const Outcome outcome = train("run", {"--data.order=megatron", "--data.path=web"}, {}, 2);
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("web.idx is damaged: entry 8 begins"));
  EXPECT_EQ(outcome.err.find("damaged"), outcome.err.rfind("damaged"));
}

}  // namespace
}  // namespace lockstep::testing
