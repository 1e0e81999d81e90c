// Audits, fingerprints and `lockstep replay`. slurm_test.cpp has the way back under a scheduler.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "store/run_files.hpp"
#include "support/image_files.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

class Audits : public ::testing::Test {
 protected:
  Audits() {
    run.scratch().write("tiny.ini", R"(
        model.layers = 2
        model.hidden = 12
        model.heads = 2
        model.sequence = 9
        model.dropout = 0.1
        data.path = corpus
        data.split = 8,2,0
        train.steps = 4
        train.global_batch = 5
        train.eval_batches = 1
        optimizer.lr = 3e-3
        )");
  }

  // Rank r stands for the node `prefix`r, and rank `faulty` has `fault` in its environment.
  Outcome on_nodes(const std::string& dir, const Words& words, int ranks, int faulty = -1,
                   const std::string& fault = "", const std::string& prefix = "node") const {
    const std::string script = fmt::format(R"(rank=${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}}
        [ $rank != {} ] || export {}
        SLURMD_NODENAME={}$rank exec "$@")",
                                           faulty, fault, prefix);
    const Words command = {
        "sh", "-c", script, "sh", LOCKSTEP_FAULTY_PROGRAM, "train", "tiny.ini", "--run.dir=" + dir};
    return Process(command + words, {.ranks = ranks, .directory = run.scratch().path()}).wait();
  }
  void train(const std::string& dir, const Words& words = {}, int ranks = 0) const {
    const Outcome outcome = run.train(dir, words, {.ranks = ranks});
    ASSERT_EQ(outcome.status, 0) << dir << ": " << outcome.err;
  }
  Outcome lockstep(const Words& words, int ranks = 0) const {
    return run_lockstep(words, {.ranks = ranks, .directory = run.scratch().path()});
  }
  void expect_replay(const Words& words, int status, const std::string& text, int ranks = 0) const {
    const Outcome outcome = lockstep(Words{"replay"} + words, ranks);
    EXPECT_EQ(outcome.status, status) << outcome.err;
    EXPECT_THAT(status == 0 ? outcome.out : outcome.err, ::testing::ContainsRegex(text));
  }
  void expect_audits_to_change_nothing(const std::string& dir, const Words& words, int ranks) const {
    SCOPED_TRACE(dir);
    train(dir, words + Words{"--run.audit_every=1", "--run.instruction_set=auto"}, ranks);
    EXPECT_EQ(audits_of(dir), 4);
    const bool on_gpu = !words.empty() && words.back() == "--gpu=rehearse";
    expect_replay(on_gpu ? Words{dir, words.back()} : Words{dir}, 0, "Steps 1 to 4 have the same bits",
                  ranks);
  }
  Index audits_of(const std::string& dir) const {
    return nlohmann::json::parse(read_file(run.scratch() / (dir + "/summary.json")))["audits"];
  }
  std::vector<Index> saved(const std::string& dir) const {
    return store::checkpoint_steps(run.scratch() / dir);
  }

  TinyRun run;
};

TEST_F(Audits, PassAndChangeNoBitOnEveryLayout) {
  const Words offload = {"--zero.stage=3", "--zero.offload=nvme",
                         "--zero.offload_path=" + run.scratch() / "disk"};
  expect_audits_to_change_nothing("alone", {}, 0);
  expect_audits_to_change_nothing("offloaded", offload + Words{"--train.recompute=full"}, 3);
  expect_audits_to_change_nothing(
      "idle",
      {"--train.global_batch=2", "--zero.stage=0", "--train.precision=fp16", "--train.loss_scale=1e5"}, 3);
  expect_audits_to_change_nothing("tensor", {"--parallel.tensor=2", "--train.precision=bf16"}, 4);
  expect_audits_to_change_nothing("experts", {"--model.experts=4", "--parallel.expert=2"}, 4);
  expect_audits_to_change_nothing("served",
                                  {"--model.experts=4", "--parallel.expert=2", "--train.global_batch=3"}, 4);
  expect_audits_to_change_nothing("piped", {"--parallel.pipeline=2", "--gpu=rehearse"}, 4);
  expect_audits_to_change_nothing("frozen", {"--model.freeze=embedding,layers.0"}, 2);
  expect_audits_to_change_nothing(
      "one-bit", {"--optimizer.type=onebit-adam", "--optimizer.freeze_step=2", "--zero.stage=0"}, 2);

  nlohmann::json pairs;
  for (int pair = 0; pair < 40; ++pair)
    pairs.push_back({{"prompt", std::to_string(pair)}, {"chosen", "ab"}, {"rejected", "xyz"}});
  ASSERT_EQ(lockstep({"prepare", run.scratch().write("records", pairs.dump()), "-o", "pairs"}).status, 0);
  expect_audits_to_change_nothing("dpo",
                                  {"--train.objective=dpo", "--data.path=pairs", "--model.sequence=70"}, 2);

  write_idx_folder(run.scratch(), "images", {1, 8, 8}, 4, 40, 8);
  run.scratch().write("tiny.ini", R"(
      model.family = convnet
      model.image = 1x8x8
      model.classes = 4
      model.channels = 5
      model.kernel = 3
      model.linear = 7
      data.path = images
      data.flip = true
      train.steps = 4
      train.global_batch = 5
      optimizer.lr = 3e-3
      )");
  expect_audits_to_change_nothing("convnet", {}, 2);
}

TEST_F(Audits, AThousandHealthyOnesRaiseNoAlarm) {
  train("run",
        {"--train.steps=1000", "--train.global_batch=2", "--run.audit_every=1", "--run.instruction_set=auto"},
        2);
  EXPECT_EQ(audits_of("run"), 1000);
}

TEST_F(Audits, ComeByDefaultInOneRoundOf500UnlessBitsMayVary) {
  train("long", {"--train.steps=210"});
  EXPECT_EQ(audits_of("long"), 3);  // in steps 1, 100 and 200
  train("short");
  EXPECT_EQ(audits_of("short"), 0);
  train("varying", {"--run.audit_every=1", "--train.reproducible=false", "--gpu=rehearse"});
  EXPECT_EQ(audits_of("varying"), 0);
}

TEST_F(Audits, NameTheRankThatErrs) {
  struct Case {
    Words layout;
    int ranks, faulty, period;
    std::string finding, listed;
  };
  // A period that divides the products of a pass repeats its fault, which two ranks cannot settle.
  const std::vector<Case> cases = {
      {{}, 1, 0, 7, "rank 0 on node0 computed a wrong result", "node0\n"},
      {{}, 2, 1, 7, "rank 1 on node1 computed a wrong result", "node1\n"},
      {{}, 2, 1, 1, "ranks 0, 1 on node0, node1 disagree", ""},
      {{}, 3, 2, 1, "rank 2 on node2 computed a wrong result, first in the forward pass", "node2\n"},
      {{"--parallel.pipeline=2"}, 4, 1, 7, "rank 1 on node1 computed", "node1\n"},
      {{"--parallel.pipeline=2"}, 4, 2, 7, "rank 2 on node2 computed", "node2\n"},
      {{"--parallel.tensor=2"}, 4, 3, 7, "ranks 2, 3 on node2, node3 computed", "node2\nnode3\n"},
      {{"--model.experts=4", "--parallel.expert=2"},
       4,
       0,
       5,
       "ranks 0, 1 on node0, node1 computed",
       "node0\nnode1\n"}};
  for (const auto& [layout, ranks, faulty, period, finding, listed] : cases) {
    std::filesystem::remove_all(run.scratch() / "run");
    const Outcome outcome = on_nodes("run", layout + Words{"--run.audit_every=1"}, ranks, faulty,
                                     fmt::format("FAULT_PERIOD={}", period));
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, ::testing::HasSubstr(finding));
    const std::string list = run.scratch() / "run/faulty-nodes";
    EXPECT_EQ(std::filesystem::exists(list) ? read_file(list) : "", listed) << finding;
  }
}

TEST_F(Audits, SendTheRunBackToBeforeTheNodeJoined) {
  using ::testing::ElementsAre;
  using ::testing::HasSubstr;
  const Words keys = {"--train.steps=12", "--run.keep=1", "--run.keep_best=false"};
  ASSERT_EQ(on_nodes("run", keys + Words{"--run.stop_after=3"}, 2).status, 0);
  // The node's first job is too short for an audit.
  ASSERT_EQ(on_nodes("run", keys + Words{"--run.stop_after=8"}, 3, 2, "FAULT_PERIOD=1").status, 0);
  const Outcome found = on_nodes("run", keys + Words{"--run.audit_every=5"}, 3, 2, "FAULT_PERIOD=1");
  EXPECT_THAT(found.err, HasSubstr("goes back to step 3, and its later checkpoints are in run/suspect-1"));
  EXPECT_THAT(saved("run"), ElementsAre(3));
  EXPECT_THAT(saved("run/suspect-1"), ::testing::IsSupersetOf({3, 8}));
  expect_replay({"run/suspect-1", "--to=3"}, 0, "step 3 agrees, and so does");
  expect_replay({"run/suspect-1"}, 1,
                "step 4 is the first that differs: the gradient .* reaches [a-z_.0-9]+ first");

  const Outcome refused = on_nodes("run", keys, 3);
  EXPECT_EQ(refused.status, 1);
  EXPECT_THAT(refused.err, HasSubstr("an audit has found node2 faulty"));
  ASSERT_EQ(on_nodes("run", keys, 2).status, 0);
  train("healthy", keys);
  EXPECT_EQ(run.difference("run", "healthy"), "");
  EXPECT_THAT(saved("run/suspect-1"), ::testing::IsEmpty());
}

TEST_F(Audits, KeepAtMostTwoCheckpointsForNewNodes) {
  for (const int stop : {1, 9, 10, 12, 14, 16}) {
    const Words keys = {"--train.steps=20", "--run.keep=1", "--train.eval_every=1", "--run.keep_best=false",
                        fmt::format("--run.stop_after={}", stop)};
    ASSERT_EQ(on_nodes("run", keys, 1, -1, "", fmt::format("rack{}-", stop)).status, 0);
  }
  EXPECT_THAT(saved("run"), ::testing::ElementsAre(9, 14, 16));
}

TEST_F(Audits, NameARankThatIsSteadilySlower) {
  const Outcome outcome =
      on_nodes("run", {"--train.steps=32", "--train.global_batch=2"}, 2, 1, "FAULT_MICROSECONDS=5000");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, ::testing::HasSubstr("the job waits for rank 1 on node1,"));
}

TEST_F(Audits, AReplayTakesAnyLayoutAndLeavesTheRunAlone) {
  train("run", {"--train.steps=8", "--run.save_every=3", "--phase2.after=3", "--phase2.global_batch=4"}, 2);
  const auto files = [&] {
    std::map<std::filesystem::path, std::filesystem::file_time_type> times;
    for (const auto& file : std::filesystem::recursive_directory_iterator(run.scratch() / "run"))
      times[file.path()] = file.last_write_time();
    return times;
  };
  const auto before = files();
  expect_replay({"run"}, 0, "Steps 1 to 8 have the same bits");
  expect_replay({"run", "--from=4", "--to=7", "--zero.stage=3", "--train.recompute=full"}, 0,
                "Steps 4 to 7 have", 3);
  EXPECT_EQ(files(), before);

  ASSERT_EQ(lockstep({"branch", "run", "cooled", "--step=6", "--cooldown=3"}).status, 0);
  expect_replay({"cooled"}, 0, "Steps 7 to 9 have");
  expect_replay({"cooled", "--from=0"}, 2, "step 6 has no fingerprint.*use --from 6 or later");
  ASSERT_EQ(lockstep({"train", "cooled/branch.ini", "--train.steps=11"}).status, 0);
  expect_replay({"cooled"}, 0, "Steps 10 to 11 have");
  expect_replay({"cooled", "--from=6"}, 2, "settings changed after step 9");
  expect_replay({"cooled", "--to=9"}, 0, "Steps 7 to 9 have");
  expect_replay({"run", "--to=9"}, 2, "use 1 to 8");
  expect_replay({"run", "--optimizer.lr=1"}, 2, "--optimizer.lr is not about the layout");
  expect_replay({"corpus"}, 2, "corpus is no run");
  std::filesystem::remove(store::checkpoint_path(run.scratch() / "run", 3));
  expect_replay({"run", "--from=0"}, 2, "a phase begins after step 3");
}

TEST_F(Audits, AReplayFindsAMeshForItsRanksAndRefusesOtherBits) {
  train("run", {"--model.heads=6", "--parallel.tensor=2", "--parallel.pipeline=2"}, 4);
  expect_replay({"run"}, 0, "Steps 1 to 4 have the same bits");
  expect_replay({"run", "--parallel.tensor=3"}, 2,
                "parallel.tensor = 3 has another rounding than the run's 2", 3);
  expect_replay({"run", "--gpu=rehearse", "--parallel.tensor=2", "--parallel.pipeline=2"}, 2,
                "whose bits the rehearsal ones lack", 4);
  expect_replay({"run", "--from=4"}, 2, "use 0 to 3");
  ASSERT_EQ(
      lockstep({"prepare", run.scratch().write("other.txt", std::string(9000, 'a')), "--output", "other"})
          .status,
      0);
  expect_replay({"run", "--data.path=other"}, 2, "data.path = other is other data than the run had");
  EXPECT_THAT(lockstep({"plan", "run/input.ini", "--ranks=6", "--parallel.tensor=3"}).out,
              ::testing::HasSubstr("a rounding of its own; those that divide the model's 2 parts"));
}

TEST_F(Audits, FaultyNodesAreReadAsPeopleWriteThemAndPassToABranch) {
  train("run", {"--run.save_every=1", "--run.stop_after=2"});
  const std::vector<std::pair<std::string, int>> files = {{"n7,node0", 1},
                                                          {"\xef\xbb\xbfnode0\r\n", 1},
                                                          {"node[0-1]", 2},
                                                          {"node0 # bad memory\n", 1},
                                                          {"# node0 repaired\nn7", 0}};
  for (const auto& [text, status] : files) {
    run.scratch().write("run/faulty-nodes", text);
    EXPECT_EQ(on_nodes("run", {"--run.stop_after=3"}, 1).status, status) << text;
  }
  ASSERT_EQ(on_nodes("run", {"--run.audit_every=1"}, 1, 0, "FAULT_PERIOD=7").status, 1);
  EXPECT_THAT(lockstep({"inspect", "run"}).out,
              ::testing::ContainsRegex("faulty +n7, node0\n +suspect +run/suspect-1"));
  EXPECT_THAT(lockstep({"branch", "run/suspect-1/", "saved"}).err,
              ::testing::HasSubstr("--step that a replay has confirmed"));
  ASSERT_EQ(lockstep({"branch", "run/suspect-1", "saved", "--step=3", "--no-train"}).status, 0);
  EXPECT_EQ(read_file(run.scratch() / "saved/faulty-nodes"), "n7\nnode0\n");
}

TEST_F(Audits, ARunLeavesMetricsThatASpreadsheetHasSavedAlone) {
  train("run", {"--run.stop_after=2"});
  std::string saved = read_file(run.scratch() / "run/metrics.csv");
  std::ranges::replace(saved, ',', ';');
  run.scratch().write("run/metrics.csv", saved);
  EXPECT_THAT(run.train("run").err, ::testing::HasSubstr("metrics.csv no longer begins with step,tokens"));
  EXPECT_EQ(read_file(run.scratch() / "run/metrics.csv"), saved);
}

TEST_F(Audits, AReplayNamesTheTensorThatDiffers) {
  // A pass has 27 products, and the first step takes two passes. The 79th gives a gradient of the first
  // layer.
  const Words keys = {"--train.global_batch=1", "--run.save_every=1", "--run.keep=4"};
  ASSERT_EQ(on_nodes("flipped", keys, 1, 0, "FAULT_PERIOD=79 FAULT_BIT=22").status, 0);
  expect_replay({"flipped"}, 1, "step 2 is the first that differs: .* reaches layers.0.[a-z_.]+ first");

  train("run", keys);
  train("other", keys + Words{"--optimizer.beta2=0.5", "--run.stop_after=2"});
  std::filesystem::copy_file(store::checkpoint_path(run.scratch() / "other", 1),
                             store::checkpoint_path(run.scratch() / "run", 1),
                             std::filesystem::copy_options::overwrite_existing);
  expect_replay({"run", "--from=0"}, 1,
                "step 1 is the first that differs: the fingerprints agree, .* first in [a-z]+/");
}

}  // namespace
}  // namespace lockstep::testing
