// The blend, the batch and the sequence change at given steps, and the validation stays.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <boost/algorithm/string.hpp>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/file.hpp"
#include "support/dataset_files.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Phases : public ::testing::Test {
 protected:
  Phases() {
    for (const int period : {5, 7}) {
      IdList ids(3000);
      for (int at = 0; at < std::ssize(ids); ++at) ids[at] = at * at / 11 % period;
      write_entries(run.scratch() / fmt::format("d{}", period), {ids});
    }
  }

  void train(const std::string& dir, const Words& words, int ranks = 0) const {
    const Outcome outcome = run.train(dir, first + words, {.ranks = ranks});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }
  Outcome command(const Words& words) const {
    return run_lockstep(words, {.directory = run.scratch().path()});
  }

  // Of valid_loss.csv, by dataset: a column's values.
  std::map<std::string, Words> validations(const std::string& dir, int column) const {
    Words lines;
    boost::split(lines, boost::trim_copy(read_file(run.scratch() / (dir + "/valid_loss.csv"))),
                 boost::is_any_of("\n"));
    std::map<std::string, Words> values;
    for (std::size_t line = 1; line < lines.size(); ++line) {
      Words cells;
      boost::split(cells, lines[line], boost::is_any_of(","));
      values[cells.at(1)].push_back(cells.at(column));
    }
    return values;
  }

  static constexpr int kLoss = 2, kTargets = 3, kIdentity = 4;
  TinyRun run;
  const Words first = {"--model.positions=rotary", "--model.sequence=16", "--data.path=3 corpus 1 d5",
                       "--train.steps=8"};
  const Words later = {"--phase2.after=3", "--phase2.data=1 d7 1 corpus", "--phase2.global_batch=6",
                       "--phase3.after=6", "--phase3.sequence=40",        "--phase3.micro_batch=1"};
};

TEST_F(Phases, GiveTheBitsOfChangesByHandOnAnyLayoutAndAcrossRestarts) {
  for (const std::string precision : {"--train.precision=fp32", "--train.precision=bf16"}) {
    const std::string whole = "whole" + precision, broken = "broken" + precision;
    train(whole, later + Words{precision});
    EXPECT_THAT(run.column(whole, "tokens"),
                ElementsAre("160", "320", "480", "576", "672", "768", "1008", "1248"));
    train(broken, later + Words{precision, "--run.stop_after=3", "--zero.stage=3"}, 3);
    train(broken, later + Words{precision, "--run.stop_after=4", "--train.recompute=full"});
    train(broken, later + Words{precision, "--zero.stage=2"}, 2);
    EXPECT_EQ(run.difference(whole, broken), "");
    EXPECT_EQ(validations(whole, kLoss), validations(broken, kLoss));
    EXPECT_EQ(validations(whole, kIdentity), validations(broken, kIdentity));
  }
  const Words second = {"--data.path=1 d7 1 corpus", "--train.global_batch=6",
                        "--run.allow_changes=data.path,train.global_batch,train.micro_batch,model.sequence"};
  train("by hand", {"--run.stop_after=3"});
  train("by hand", second + Words{"--run.stop_after=6"});
  train("by hand", second + Words{"--model.sequence=40", "--train.micro_batch=1"});
  EXPECT_EQ(run.column("by hand", "loss"), run.column("whole--train.precision=fp32", "loss"));
}

TEST_F(Phases, KeepOneValidationAndReportEachDataset) {
  train("run", later);
  const auto identities = validations("run", kIdentity);
  std::set<std::string> distinct;
  for (const char* dataset : {"", "corpus", "d5", "d7"}) {
    EXPECT_EQ(identities.at(dataset), Words(4, identities.at(dataset).front())) << dataset;
    distinct.insert(identities.at(dataset).front());
  }
  EXPECT_EQ(distinct.size(), 4);

  const auto last = [&](int column, const char* dataset) {
    return std::stod(validations("run", column).at(dataset).back());
  };
  EXPECT_EQ(last(kTargets, ""), 10 * 16);
  EXPECT_EQ(validations("run", kLoss).at("").back(), run.column("run", "valid_loss").back());
  EXPECT_NEAR(last(kLoss, "") * last(kTargets, ""),
              last(kLoss, "corpus") * last(kTargets, "corpus") + last(kLoss, "d5") * last(kTargets, "d5"),
              1e-3);
  // The last phase has had two samples and padding in each of its own, and this has them alone.
  const Outcome alone = command({"eval", "run", "--json"});
  ASSERT_EQ(alone.status, 0) << alone.err;
  EXPECT_NEAR(nlohmann::json::parse(alone.out)["loss"], last(kLoss, ""), 2e-6);

  train("plain", {"--train.steps=1"});
  train("other", {"--train.steps=1", "--train.eval_batches=2"});
  EXPECT_EQ(validations("plain", kIdentity).at("").front(), identities.at("").front());
  EXPECT_NE(validations("other", kIdentity).at("").front(), identities.at("").front());
}

TEST_F(Phases, MayChangeUntilTheyBegin) {
  train("whole", later);
  train("run", {"--run.stop_after=3"});
  train("run", later + Words{"--phase3.sequence=32", "--run.stop_after=5"});
  for (const std::string key :
       {"phase2.global_batch=4", "phase2.data=d7", "phase2.after=4", "phase3.after=4"}) {
    const Outcome outcome = run.train("run", first + later + Words{"--" + key});
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr("--run.allow_changes=" + key.substr(0, key.find('='))));
  }
  train("run", later);
  EXPECT_EQ(run.difference("whole", "run"), "");
}

TEST_F(Phases, ThatAreOverCannotChangeButTheirDataMayMove) {
  train("run", later + Words{"--run.stop_after=7"});
  const std::pair<std::string, std::string> changes[] = {{"train.global_batch=4", "phase2.global_batch"},
                                                         {"model.sequence=24", "phase3.sequence"},
                                                         {"data.path=3 corpus 1 d3", "phase2.data"}};
  write_entries(run.scratch() / "d3", {IdList(3000, 3)});
  for (const auto& [change, instead] : changes) {
    const std::string allow = "--run.allow_changes=" + change.substr(0, change.find('='));
    const Outcome outcome = run.train("run", first + later + Words{"--" + change, allow});
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr("changes phase 1, which is over; restore it, and change " + instead));
  }
  for (const std::string suffix : {".bin", ".idx"})
    std::filesystem::rename(run.scratch() / ("d5" + suffix), run.scratch() / ("moved" + suffix));
  train("run", later + Words{"--data.path=3 corpus 1 moved"});
}

TEST_F(Phases, AreAllCheckedBeforeTheFirstStepAndByPlan) {
  const std::pair<Words, std::string> faults[] = {
      {{"--phase3.after="}, "phase3.after must be given"},
      {{"--phase3.after=3"}, "phase3.after = 3 is not above phase2.after"},
      {{"--phase5.after=7"}, "leaves out [phase4]"},
      {{"--phase3.micro_batch=4"}, "phase2.global_batch = 6 is not a multiple"},
      {{"--model.max_positions=32"}, "phase3.sequence = 40 is longer than"},
      {{"--phase3.sequence=2500"}, "phase3.sequence = 2500 needs 2501 tokens for one sample, and d7"},
      {{"--phase3.data=absent"}, "phase3.data = absent cannot be used"},
      {{"--run.save=false"}, "run.save = false does not go with phases"}};
  for (const auto& [words, message] : faults) {
    for (const char* name : {"train", "plan"}) {
      const Outcome outcome = command(Words{name, "tiny.ini", "--run.dir=run"} + first + later + words);
      EXPECT_EQ(outcome.status, 2);
      EXPECT_THAT(outcome.err, HasSubstr(message));
    }
  }
  const Outcome large =
      run.train("run", first + later + Words{"--phase3.global_batch=400000", "--phase3.micro_batch=400000"});
  EXPECT_THAT(large.err, AllOf(HasSubstr("needs"), HasSubstr("phase")));
  EXPECT_FALSE(std::filesystem::exists(run.scratch() / "run"));
}

TEST_F(Phases, ArePricedOneByOne) {
  const auto plan = [&](const Words& words) {
    return nlohmann::json::parse(
        command(Words{"plan", "tiny.ini", "--json", "--flops=1G", "--threads=1"} + first + words).out);
  };
  const auto whole = plan(later + Words{"--phase3.sequence=400"});
  const auto& phases = whole["training_phases"];
  ASSERT_EQ(phases.size(), 3);
  EXPECT_EQ(phases[0]["peak_bytes_per_rank"], plan({"--model.max_positions=400"})["peak_bytes_per_rank"]);
  EXPECT_GT(phases[2]["peak_bytes_per_rank"], phases[0]["peak_bytes_per_rank"]);
  EXPECT_EQ(phases[2]["peak_bytes_per_rank"], whole["peak_bytes_per_rank"]);
  const auto seconds = [&](int phase) -> double { return phases[phase]["estimated_step_seconds"]; };
  EXPECT_NEAR(whole["estimated_run_seconds"], 3 * seconds(0) + 3 * seconds(1) + 2 * seconds(2), 1e-9);
}

}  // namespace
}  // namespace lockstep::testing
