// One input has one result on any mesh and any instruction set. tests/ports/run takes the same cases to other
// processors.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <iterator>
#include <sstream>

#include "core/file.hpp"
#include "support/random_layout.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

// Each is a name and some overrides.
std::vector<Words> one_result_cases() {
  std::istringstream file(read_file(LOCKSTEP_SOURCE_DIR "/tests/data/one-result/cases.txt"));
  std::vector<Words> cases;
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    cases.emplace_back(std::istream_iterator<std::string>(words), std::istream_iterator<std::string>());
  }
  return cases;
}

class OneResult : public ::testing::Test {
 protected:
  OneResult() {
    run_.scratch().write("tiny.ini", read_file(LOCKSTEP_SOURCE_DIR "/tests/data/one-result/base.ini"));
  }

  void train(const std::string& dir, const Words& overrides, const Launch& launch = {}) const {
    const Outcome outcome = run_.train(dir, overrides, launch);
    ASSERT_EQ(outcome.status, 0) << fmt::format("{} on {} ranks: {}", fmt::join(overrides, " "), launch.ranks,
                                                outcome.err);
  }

  TinyRun run_;
  const Words sets_ = instruction_sets_of_one_result();
};

class OneResultOf : public OneResult, public ::testing::WithParamInterface<Words> {};

INSTANTIATE_TEST_SUITE_P(, OneResultOf, ::testing::ValuesIn(one_result_cases()), [](const auto& test) {
  std::string name = test.param.front();
  std::ranges::replace(name, '-', '_');
  return name;
});

TEST_P(OneResultOf, HoldsOnAllInstructionSetsAndOnRandomMeshes) {
  const Words model(GetParam().begin() + 1, GetParam().end());
  for (const std::string& set : sets_) train(set.substr(2), model + Words{set});
  const std::string first = sets_.front().substr(2);
  for (const std::string& set : sets_) EXPECT_EQ(run_.difference(first, set.substr(2)), "") << set;

  std::string layouts;
  for (const Index step : {1, 2, 100}) {
    const RandomLayout layout(RandomKey(0).at(GetParam().front()).at(step), /*most_ranks=*/8,
                              /*most_stages=*/3);
    layouts += fmt::format("{} ranks: {}\n", layout.launch.ranks, fmt::join(layout.overrides, " "));
    train("moved", model + layout.overrides + Words{fmt::format("--run.stop_after={}", step)}, layout.launch);
  }
  EXPECT_EQ(run_.difference(first, "moved"), "") << layouts;
}

// Two chunks of tokens, a sum that is deeper than a slice, and a table that is joined from disk.
TEST_F(OneResult, HoldsForLongSumsAndOffloadedTables) {
  const Words model = {"--train.steps=2",     "--train.micro_batch=29",  "--train.global_batch=58",
                       "--model.layers=1",    "--model.ffn_hidden=4384", "--model.hidden=24",
                       "--train.eval_every=0"};
  // Beside the program, since /tmp may be kept in memory.
  const std::string disk = std::filesystem::canonical(LOCKSTEP_PROGRAM).parent_path();
  train("one", model);
  train("mesh",
        model + Words{"--parallel.tensor=2", "--parallel.pipeline=2", "--run.shared_memory=false",
                      "--zero.stage=3", "--zero.offload=nvme", "--zero.offload_weights=nvme",
                      "--zero.offload_path=" + disk},
        {.ranks = 4});
  EXPECT_EQ(run_.difference("one", "mesh"), "");
}

TEST_F(OneResult, HoldsWhereExpertsAreDividedBothWays) {
  const Words model = {"--model.family=qwen3_moe", "--model.experts=4", "--model.experts_per_token=2",
                       "--model.expert_hidden=24"};
  train("one", model);
  train("mesh", model + Words{"--parallel.tensor=2", "--parallel.expert=2", "--run.stop_after=2"},
        {.ranks = 4});
  train("mesh", model + Words{"--parallel.tensor=4"}, {.ranks = 4});
  EXPECT_EQ(run_.difference("one", "mesh"), "");
}

TEST_F(OneResult, HoldsForAdaptersOnAQuantisedBase) {
  train("base", {"--model.family=llama", "--model.hidden=32", "--model.head_size=32",
                 "--model.ffn_hidden=256", "--train.steps=1"});
  run_.scratch().write(
      "tiny.ini",
      "[model]\nfrom = base\nfrozen_weights = q8_0\n[lora]\nrank = 2\n[data]\npath = corpus\n"
      "[train]\nsteps = 3\nglobal_batch = 2\nprecision = bf16\neval_every = 0\n[optimizer]\nlr = 1e-2\n");
  train("one", {sets_.front()});
  train("mesh", {sets_.back(), "--parallel.tensor=4"}, {.ranks = 4});
  EXPECT_EQ(run_.difference("one", "mesh"), "");
}

TEST_F(OneResult, HoldsWhereEachRankHasAnInstructionSetOfItsOwn) {
  train("one", {});
  const std::string script = R"(set=$1; [ "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" = 0 ] && set=auto; shift
                                exec "$@" --run.instruction_set=$set)";
  const Outcome outcome =
      Process({"sh", "-c", script, "sh", "portable", LOCKSTEP_PROGRAM, "train", "tiny.ini", "--run.dir=mixed",
               "--run.audit_every=1", "--parallel.tensor=2"},
              {.ranks = 4, .directory = run_.scratch().path()})
          .wait();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(run_.difference("one", "mixed"), "");
}

}  // namespace
}  // namespace lockstep::testing
