// A resumed run goes on from its own past, with the data that it had.
#include <fcntl.h>
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <random>
#include <set>

#include "core/file.hpp"
#include "support/dataset_files.hpp"
#include "support/hdf5_file.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;

// A run that shows which samples it has had. Each is one input id that no other has, and plain SGD changes
// that id's row of the embedding, and no other row.
class TellingRun : public TinyRun {
 public:
  static constexpr int kHidden = 4;
  static constexpr int kIdsEach = 100;  // dataset d has the ids from d * kIdsEach on
  static constexpr std::array<int, 3> kSizes = {23, 31, 40};

  TellingRun() {
    for (int dataset = 0; dataset < std::ssize(kSizes); ++dataset) {
      IdList ids(kSizes[dataset] + 1);
      std::iota(ids.begin(), ids.end(), dataset * kIdsEach);
      write_entries(scratch() / fmt::format("d{}", dataset), {ids});
    }
    scratch().write("tiny.ini", fmt::format(R"(
        model.layers = 1
        model.hidden = {}
        model.heads = 1
        model.sequence = 1
        model.vocabulary = 300
        model.tied = false
        model.dropout = 0
        model.init_std = 0.5
        data.split = 1,0,0
        train.steps = 1000
        optimizer.type = sgd
        optimizer.momentum = 0
        optimizer.weight_decay = 0
        optimizer.schedule = constant
        optimizer.lr = 0.01
        run.save_every = 1
        run.keep_every = 1
        run.tensorboard_every = 0
        )",
                                            kHidden));
  }

  // From step 2 on. A sample that the step had twice is there once.
  std::set<int> samples_of(Index step) const {
    const auto table_at = [&](Index at) {
      return Hdf5File(scratch() / fmt::format("run/checkpoints/step-{:08}.h5", at))
          .floats("weights/embedding.tokens");
    };
    const std::vector<float> before = table_at(step - 1);
    const std::vector<float> after = table_at(step);
    std::set<int> ids;
    for (int at = 0; at < std::ssize(after); ++at) {
      if (before[at] != after[at]) ids.insert(at / kHidden);
    }
    return ids;
  }

  // What the newest checkpoint says that a dataset of its blend has given.
  Index recorded(int dataset) const {
    const std::string out = run_lockstep({"inspect", checkpoints("run").back()}).out;
    const std::size_t end = out.find(fmt::format(" of d{}, which holds {}\n", dataset, kSizes[dataset]));
    return std::stoll(out.substr(out.rfind('\n', end)));
  }
};

// One dataset's samples, step by step. The order within a step is unknown.
class EpochWatch {
 public:
  explicit EpochWatch(int size) : size_(size) {}

  // Returns false if a sample has come twice before all have come once.
  bool add(const std::set<int>& step) {
    if (step.empty()) return true;
    given_ += std::ssize(step);
    std::set<int> repeats;
    for (const int id : step) {
      if (!seen_.insert(id).second) repeats.insert(id);
    }
    std::set<int> all = seen_;
    all.insert(perhaps_.begin(), perhaps_.end());
    if (!repeats.empty()) {
      seen_ = repeats;
      perhaps_ = step;
      perhaps_.insert(previous_.begin(), previous_.end());
    }
    previous_ = step;
    return repeats.empty() || std::ssize(all) == size_;
  }

  Index given() const { return given_; }

 private:
  int size_;
  Index given_ = 0;
  std::set<int> seen_;     // surely in this epoch
  std::set<int> perhaps_;  // around its beginning, where a step may have had a sample twice
  std::set<int> previous_;
};

TEST(History, NoSampleComesTwiceBeforeItsDatasetIsUsedUpWhateverChanges) {
  for (const unsigned seed : {1, 2, 3}) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto draw = [&](int least, int most) {
      return least + static_cast<int>(random() % (most - least + 1));
    };
    const TellingRun run;
    std::vector<EpochWatch> watches(TellingRun::kSizes.begin(), TellingRun::kSizes.end());
    // The first step cannot be seen, so it has a dataset of its own.
    write_entries(run.scratch() / "first", {{298, 299}});
    ASSERT_EQ(run.train("run", {"--data.path=first", "--train.global_batch=1", "--run.stop_after=1"}).status,
              0);

    Index step = 1;
    Index samples = 1;
    Index hidden = 0;  // second comings within a step
    std::vector<int> blend;
    std::string path;
    int batch = 1;
    int order_seed = 1234;
    constexpr int kJobs = 8;
    for (int job = 0; job < kJobs; ++job) {
      if (job == 0 || draw(0, 3) > 0) {
        blend = {0, 1, 2};
        std::swap(blend[0], blend[draw(0, 2)]);
        std::swap(blend[1], blend[draw(1, 2)]);
        blend.resize(draw(1, 3));
        path.clear();
        for (const int dataset : blend) path += fmt::format("{} d{} ", draw(1, 9), dataset);
      }
      if (draw(0, 1) > 0) batch = draw(1, 6);
      if (draw(0, 3) == 0) order_seed = draw(0, 99);

      // The last job's length is in epochs, enough of them that it has something left to do.
      Index held = 0;
      Index given = 0;
      for (const int dataset : blend) {
        held += TellingRun::kSizes[dataset];
        given += watches[dataset].given();
      }
      const Index epochs = (given + hidden) / held + 1;
      const bool is_last = job == kJobs - 1;
      const Index stop = step + draw(1, 9);
      const Outcome outcome = run.train("run",
                                        {"--data.path=" + path, fmt::format("--train.global_batch={}", batch),
                                         fmt::format("--train.seed={}", order_seed),
                                         is_last ? fmt::format("--train.epochs={}", epochs)
                                                 : fmt::format("--train.steps={}", stop + draw(0, 1) * 50),
                                         fmt::format("--run.stop_after={}", is_last ? 100000 : stop),
                                         fmt::format("--zero.stage={}", draw(0, 3)),
                                         "--run.allow_changes=data.path,train.global_batch,train.seed"},
                                        {.ranks = draw(1, 3)});
      ASSERT_EQ(outcome.status, 0) << outcome.err;

      const std::vector<std::string> tokens = run.column("run", "tokens");
      ASSERT_TRUE(is_last || std::ssize(tokens) == stop);
      while (step < std::ssize(tokens)) {
        samples += batch;
        ASSERT_EQ(std::stoll(tokens[step]), samples);
        const std::set<int> ids = run.samples_of(++step);
        hidden += batch - std::ssize(ids);
        for (int dataset = 0; dataset < std::ssize(watches); ++dataset) {
          const std::set<int> its(ids.lower_bound(dataset * TellingRun::kIdsEach),
                                  ids.lower_bound((dataset + 1) * TellingRun::kIdsEach));
          ASSERT_TRUE(its.empty() || std::ranges::count(blend, dataset) > 0);
          ASSERT_TRUE(watches[dataset].add(its)) << "d" << dataset << " in step " << step;
        }
      }
      if (!is_last) continue;
      Index recorded = 0;
      for (const int dataset : blend) {
        const Index count = run.recorded(dataset);
        EXPECT_GE(count, watches[dataset].given());
        EXPECT_LE(count, watches[dataset].given() + hidden);
        recorded += count;
      }
      EXPECT_GE(recorded, epochs * held);
      EXPECT_LT(recorded, epochs * held + batch);
      EXPECT_EQ(run.status("run"), "finished");
    }
    EXPECT_LT(hidden, 10);
  }
}

TEST(History, AMegatronBlendGoesOnWithOtherWeightsAndParts) {
  const TellingRun run;
  const auto train = [&](const std::string& path, int stop) {
    const Outcome outcome = run.train(
        "run", {"--data.order=megatron", "--data.path=" + path, "--train.steps=12", "--train.global_batch=4",
                fmt::format("--run.stop_after={}", stop), "--run.allow_changes=data.path"});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  };
  train("3 d2 2 d1", 4);
  train("1 d1 1 d2", 8);
  train("1 d0 1 d2 1 d1", 12);
  std::set<int> seen;
  for (Index step = 2; step <= 12; ++step) seen.merge(run.samples_of(step));
  EXPECT_EQ(seen.size(), 11 * 4);
  EXPECT_EQ(run.recorded(0) + run.recorded(1) + run.recorded(2), 12 * 4);
}

TEST(History, PhasesRepeatAndLoseNoSampleInEitherOrder) {
  for (const char* order : {"--data.order=stream", "--data.order=megatron"}) {
    const TellingRun run;
    write_entries(run.scratch() / "first", {{298, 299}});
    // The last phase takes just what the second has left of d0.
    const Outcome outcome = run.train(
        "run", {order, "--data.path=first", "--train.global_batch=1", "--phase2.after=1",
                "--phase2.data=1 d0 1 d1", "--phase2.global_batch=4", "--phase3.after=7", "--phase3.data=d1",
                "--phase3.global_batch=1", "--phase4.after=10", "--phase4.data=d0", "--train.steps=21"});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    std::set<int> seen;
    for (Index step = 2; step <= 21; ++step) seen.merge(run.samples_of(step));
    EXPECT_EQ(seen.size(), 6 * 4 + 3 + 11) << order;
    EXPECT_EQ(std::distance(seen.begin(), seen.lower_bound(TellingRun::kIdsEach)), TellingRun::kSizes[0])
        << order;
  }
}

TEST(History, TheLengthHoldsWhenTheBatchChanges) {
  for (const std::string length : {"--train.epochs=2", "--train.samples=80"}) {
    for (const auto& [first, second] : {std::pair{2, 8}, {8, 2}}) {
      const TellingRun run;
      const auto train = [&](int batch, const std::string& more) {
        return run.train("run", {"--data.path=d2", "--run.save_every=0", "--run.keep_every=", length,
                                 fmt::format("--train.global_batch={}", batch), more});
      };
      ASSERT_EQ(train(first, fmt::format("--run.stop_after={}", 40 / first)).status, 0);
      ASSERT_EQ(train(second, "--run.allow_changes=train.global_batch").status, 0);
      EXPECT_EQ(run.column("run", "tokens").back(), "80") << length << first;
      EXPECT_THAT(train(second, "--run.stop_after=").out, HasSubstr("nothing to do"));
    }
  }
}

// A linear decay over 80 samples, of which the first job has had half.
TEST(History, TheLearningRateGoesOnWhereItIsWhenTheBatchChanges) {
  const TellingRun run;
  const Words words = {"--data.path=d2", "--train.epochs=2", "--optimizer.schedule=linear",
                       "--run.allow_changes=train.global_batch"};
  ASSERT_EQ(run.train("run", words + Words{"--train.global_batch=2", "--run.stop_after=20"}).status, 0);
  ASSERT_EQ(run.train("run", words + Words{"--train.global_batch=8", "--run.stop_after=22"}).status, 0);
  ASSERT_EQ(run.train("run", words + Words{"--train.global_batch=8", "--run.stop_after=23"}).status, 0);
  ASSERT_EQ(run.train("run", words + Words{"--train.global_batch=4"}).status, 0);
  const std::vector<std::string> rates = run.column("run", "lr");
  const std::vector<std::string> samples = run.column("run", "tokens");
  ASSERT_EQ(rates.size(), 20 + 3 + 4);
  for (std::size_t step = 1; step < rates.size(); ++step)
    EXPECT_NEAR(std::stod(rates[step]), 0.01 * (1 - std::stod(samples[step - 1]) / 80), 1e-12) << step;
}

TEST(History, MilestonesAndTheNumberKeptOutliveTheirKeys) {
  const TinyRun run;
  const Words words = {"--train.steps=9", "--run.save_every=1", "--model.layers=1"};
  ASSERT_EQ(
      run.train("run", words + Words{"--run.keep_every=2", "--run.keep=1", "--run.stop_after=5"}).status, 0);
  ASSERT_EQ(run.train("run", words).status, 0);
  EXPECT_THAT(run.checkpoints("run"), ElementsAre(EndsWith("2.h5"), EndsWith("4.h5"), EndsWith("9.h5")));
}

// Three million tokens, and an edit that no sample of them is likely to meet.
class OtherData : public ::testing::Test {
 protected:
  void prepare(char letter) const {
    std::string text(3'000'000, 'a');
    text[40'000] = letter;
    ASSERT_EQ(
        run_lockstep({"prepare", run.scratch().write("big.txt", text), "--output", run.scratch() / "big"})
            .status,
        0);
  }

  Outcome train(const Words& words, int ranks = 0) {
    const Words common = {"--model.layers=1", "--model.vocabulary=500", "--train.steps=100",
                          "--train.eval_every=0", fmt::format("--run.stop_after={}", ++jobs)};
    return run.train("run", common + words, {.ranks = ranks});
  }

  void expect_refusal(const Words& words, const std::string& message) {
    const Outcome outcome = train(words, 2);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }

  void patch(const std::string& file, Index offset, const std::string& bytes) const {
    File(run.scratch() / file, O_WRONLY).write_at(offset, std::as_bytes(std::span(bytes)));
  }

  TinyRun run;
  int jobs = 0;
};

TEST_F(OtherData, OneEditedTokenIsNoticedWithOrWithoutRecordedChecksums) {
  const Words big = {"--data.path=big"};
  prepare('b');
  ASSERT_EQ(train(big).status, 0);
  prepare('c');
  expect_refusal(big, "data.path = big holds other tokens");
  prepare('b');
  for (const char* ours : {"big.json", "big.sums"}) fs::remove(run.scratch() / ours);
  EXPECT_EQ(train(big, 3).status, 0);
  patch("big.bin", 2 * 40'000, "c");
  expect_refusal(big, "data.path = big holds other tokens");
}

TEST_F(OtherData, AnotherIndexOrMaskIsNoticed) {
  const Words chat = {"--data.path=chat", "--data.split=1"};
  write_entries(run.scratch() / "chat", {{1, 3, 5}, {7, 9, 11}}, /*masked=*/true);
  ASSERT_EQ(train(chat).status, 0);
  write_entries(run.scratch() / "chat", {{1, 3}, {5, 7, 9, 11}}, /*masked=*/true);
  expect_refusal(chat, "holds other tokens");
  write_entries(run.scratch() / "chat", {{1, 3, 5}, {7, 9, 11}}, /*masked=*/true);
  EXPECT_EQ(train(chat).status, 0);
  patch("chat.mask", 4, std::string(1, '\0'));
  expect_refusal(chat, "holds other tokens");
}

TEST_F(OtherData, DamageIsFoundBeforeItIsTrainedOnAndTheStepsBeforeAreSaved) {
  prepare('b');
  const Words words = {"--data.path=big", "--run.stop_after=60"};
  ASSERT_EQ(run.train("whole", words + Words{"--model.layers=1", "--model.vocabulary=500",
                                             "--train.steps=100", "--train.eval_every=0"})
                .status,
            0);
  patch("big.bin", 1 << 20, std::string(1 << 16, '\0'));
  expect_refusal(words, "big.bin is damaged: bytes ");
  const std::size_t steps = run.column("run", "step").size();
  ASSERT_GT(steps, 0);
  EXPECT_THAT(run.checkpoints("run"), ElementsAre(EndsWith(fmt::format("0{}.h5", steps))));
  prepare('b');
  ASSERT_EQ(train(words).status, 0);
  EXPECT_EQ(run.difference("whole", "run"), "");
}

TEST_F(OtherData, ADatasetWithoutBlockChecksumsIsReadWholeOrGivenThem) {
  prepare('b');
  const std::string sums = read_file(run.scratch() / "big.sums");
  fs::remove(run.scratch() / "big.sums");
  ASSERT_EQ(run_lockstep({"inspect", run.scratch() / "big", "--write-sums"}, {.ranks = 2}).status, 0);
  EXPECT_TRUE(read_file(run.scratch() / "big.sums") == sums);
  fs::remove(run.scratch() / "big.sums");
  patch("big.bin", 1 << 20, "c");
  expect_refusal({"--data.path=big"}, "big.bin is damaged: its checksum is");
  EXPECT_FALSE(fs::exists(run.scratch() / "run"));
}

TEST_F(OtherData, AnotherTokenizerIsRefused) {
  write_entries(run.scratch() / "bare", {IdList(200, 1)});
  ASSERT_EQ(train({"--data.path=bare", "--data.tokenizer=bytes", "--model.vocabulary=5000"}).status, 0);
  expect_refusal({"--data.path=bare", "--data.tokenizer=" LOCKSTEP_SOURCE_DIR "/tests/data/tokenizers/gpt2",
                  "--model.vocabulary=5000"},
                 "gives other ids");
}

TEST_F(OtherData, APermissionInTheFileCountsOnce) {
  run.scratch().write("tiny.ini",
                      read_file(run.scratch() / "tiny.ini") + "[run]\nallow_changes = data.path\n");
  for (const int id : {1, 2, 2}) {
    write_entries(run.scratch() / "a", {IdList(200, id)});
    ASSERT_EQ(train({"--data.path=a"}).status, 0);
  }
  write_entries(run.scratch() / "a", {IdList(200, 3)});
  expect_refusal({"--data.path=a"}, "pass --run.allow_changes=data.path");
  EXPECT_EQ(train({"--data.path=a", "--run.allow_changes=data.path"}).status, 0);
}

TEST_F(OtherData, APermissionCoversItsKeyAndIsNotStored) {
  write_entries(run.scratch() / "a", {IdList(200, 1)});
  write_entries(run.scratch() / "b", {IdList(200, 2)});
  ASSERT_EQ(train({"--data.train_path=a", "--data.valid_path=a"}).status, 0);
  expect_refusal({"--data.train_path=b", "--data.valid_path=a", "--run.allow_changes=data.valid_path"},
                 "data.train_path = b holds other tokens");
  expect_refusal({"--data.train_path=a", "--data.valid_path=b", "--run.allow_changes=data.train_path"},
                 "data.valid_path = b gives other validation data");
  ASSERT_EQ(
      train({"--data.train_path=a", "--data.valid_path=b", "--run.allow_changes=data.valid_path"}).status, 0);
  EXPECT_THAT(read_file(run.scratch() / "run/input.ini"),
              AllOf(HasSubstr("valid_path = b"), Not(HasSubstr("allow_changes"))));
}

}  // namespace
}  // namespace lockstep::testing
