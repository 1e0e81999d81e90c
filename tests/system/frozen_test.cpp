// Frozen parameters, and the base in which a run saves them.
#include <fmt/core.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "support/hdf5_file.hpp"
#include "support/model_files.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;

const Words kFrozenSets = {
    // The backward pass stops at layer 1, which has frozen weights with trained biases, and the reverse.
    "embedding, layers.0, layers.1.attention_norm.weight, layers.1.attention.qkv.weight, "
    "layers.1.mlp_norm.bias, "
    "layers.1.mlp.up, *.down.bias",
    // It passes through a frozen layer, to a table that is tied.
    "embedding.positions, layers.0, final_norm"};

class FrozenRun : public ::testing::Test {
 protected:
  FrozenRun() { fs::create_directory(disk_); }
  ~FrozenRun() override { fs::remove(disk_); }

  Outcome attempt(const std::string& dir, const Words& words, const Launch& launch = {}) const {
    return run_.train(dir, kBrief + job_ + words, launch);
  }
  void train(const std::string& dir, const Words& words, int ranks = 0, const Words& environment = {}) const {
    const Outcome outcome = attempt(dir, words, {.ranks = ranks, .environment = environment});
    ASSERT_EQ(outcome.status, 0) << dir << ": " << outcome.err;
  }
  Hdf5File newest(const std::string& dir) const { return Hdf5File(run_.checkpoints(dir).back()); }
  fs::path path(const std::string& name) const { return run_.scratch() / name; }
  Words files_in(const std::string& dir) const {
    Words names;
    for (const auto& entry : fs::directory_iterator(path(dir) / "checkpoints"))
      names.push_back(entry.path().filename());
    std::ranges::sort(names);
    return names;
  }
  fs::path base_of(const std::string& dir) const { return path(dir) / "checkpoints" / files_in(dir).front(); }
  Words nvme() const {
    return {"--zero.offload=nvme", "--zero.offload_path=" + disk_.string(), "--zero.offload_piece=4096"};
  }

  inline static const Words kBrief = {"--model.sequence=12", "--train.steps=4"};
  Words job_;
  const TinyRun run_;
  // Beside the program, since /tmp may be kept in memory.
  const fs::path disk_ = fs::canonical(LOCKSTEP_PROGRAM).parent_path() / run_.scratch().path().filename();
};

class Frozen : public FrozenRun, public ::testing::WithParamInterface<int> {
 protected:
  Frozen() { job_ = {"--model.freeze=" + kFrozenSets[GetParam()]}; }
};

// The first update has a rate of zero, and leaves a tenth of the gradient in the first moment.
TEST_P(Frozen, WeightsStayAndTheOthersGetTheirUsualGradients) {
  const Words first_step = {"--optimizer.clip=0", "--run.stop_after=1"};
  ASSERT_EQ(run_.train("all", kBrief + first_step).status, 0);
  train("first", first_step);
  train("last", {});
  const Hdf5File all = newest("all"), first = newest("first"), last = newest("last"), base(base_of("last"));
  const Words trained = last.names_in("optimizer/first_moment");
  ASSERT_EQ(last.names_in("weights"), trained);
  ASSERT_THAT(trained + base.names_in("weights"),
              ::testing::UnorderedElementsAreArray(all.names_in("weights")));
  EXPECT_EQ(trained.size(), GetParam() == 0 ? 8U : 13U);
  for (const std::string& name : all.names_in("weights")) {
    const bool is_trained = std::ranges::count(trained, name) > 0;
    EXPECT_EQ((is_trained ? last : base).floats("weights/" + name) != all.floats("weights/" + name),
              is_trained)
        << name;
    if (!is_trained) continue;
    // Without its weight's product, a bias's gradient is added up in another order.
    const float error = GetParam() == 0 && name == "layers.1.attention.qkv.bias" ? 1e-8F : 0;
    const std::string moment = "optimizer/first_moment/" + name;
    EXPECT_THAT(first.floats(moment), Pointwise(FloatNear(error), all.floats(moment))) << name;
  }
}

TEST_P(Frozen, HasTheSameBitsOnAnyLayoutAndAfterAStop) {
  const std::vector<std::pair<int, Words>> layouts = {{2, {"--zero.stage=0"}},
                                                      {3, {"--zero.stage=2", "--train.recompute=full"}},
                                                      {2, {"--zero.stage=3"}},
                                                      {2, {"--zero.stage=3", "--run.shared_memory=false"}},
                                                      {2, Words{"--zero.stage=3"} + nvme()}};
  for (const std::string precision : {"fp32", "bf16"}) {
    const Words common = {"--train.precision=" + precision};
    train(precision, common);
    for (std::size_t i = 0; i < layouts.size(); ++i) {
      // Each layout resumes what the one before has saved.
      const std::string dir = fmt::format("{}-{}", precision, i);
      const auto& [ranks, words] = layouts[i];
      const auto& [next_ranks, next_words] = layouts[(i + 1) % layouts.size()];
      train(dir, common + words + Words{"--run.stop_after=2"}, ranks);
      train(dir, common + next_words, next_ranks);
      EXPECT_EQ(run_.difference(precision, dir), "") << fmt::to_string(fmt::join(words, " "));
      EXPECT_EQ(base_of(dir).filename(), base_of(precision).filename());
    }
  }
}

TEST_P(Frozen, SplitsLikeAnyOtherModel) {
  // A table that two stages share is added up in another order.
  const Words untied = {"--model.tied=false"};
  train("untied", untied);
  for (const int stages : {2, 4}) {
    const std::string dir = fmt::format("stages-{}", stages);
    train(dir, untied + Words{fmt::format("--parallel.pipeline={}", stages), "--zero.stage=3"}, 4);
    EXPECT_EQ(run_.difference("untied", dir), "") << stages;
  }
  train("whole", {});
  train("split", {"--parallel.pipeline=2", "--parallel.tensor=2"}, 4);
  EXPECT_LT(run_.distance("whole", "split"), 1e-4);
}

TEST_P(Frozen, StayUnderEveryKindOfUpdate) {
  train("first", {"--run.stop_after=1"});
  train("lamb", {"--optimizer.type=lamb"}, 2);
  train("signs", {"--optimizer.type=onebit-adam", "--optimizer.freeze_step=2", "--zero.stage=0"}, 2);
  const Hdf5File first = newest("first");
  const Words trained = first.names_in("optimizer/first_moment");
  EXPECT_EQ(newest("signs").names_in("optimizer/worker_error"), trained);
  for (const char* dir : {"lamb", "signs"}) {
    EXPECT_EQ(base_of(dir).filename(), base_of("first").filename());
    for (const std::string& name : trained)
      EXPECT_NE(newest(dir).floats("weights/" + name), first.floats("weights/" + name))
          << dir << ", " << name;
  }
}

INSTANTIATE_TEST_SUITE_P(Sets, Frozen, ::testing::Values(0, 1));

// Runs that start from the directory `source`, with frozen matrices and vectors in every unit.
class FrozenBase : public FrozenRun {
 protected:
  Outcome lockstep(const Words& arguments) const { return run_lockstep(arguments, {.directory = path("")}); }
  void export_to(const std::string& dir, const std::string& model, const std::string& precision) const {
    const Outcome outcome = lockstep({"export", model, "--output", dir, "--precision", precision});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }
  void start_from(const std::string& precision) {
    train("pretrained", {"--model.tied=false"});
    export_to("source", "pretrained", precision);
    job_ = {"--model.from=source", "--model.freeze=embedding, *.weight"};
  }
  nlohmann::json summary(const std::string& dir) const {
    return nlohmann::json::parse(read_file(path(dir) / "summary.json"));
  }
  static void expect_refusal(const Outcome& outcome, const std::string& words) {
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(words));
  }
};

TEST_F(FrozenBase, SixteenBitsGiveTheBitsOfTheirWidenedValues) {
  start_from("fp32");
  for (const std::string type : {"bf16", "fp16"}) {
    export_to(type, "source", type);
    export_to(type + "-widened", type, "fp32");
    for (const std::string kernels :
         {"--run.instruction_set=auto", "--run.instruction_set=portable", "--gpu=rehearse"}) {
      const std::string narrow = type + kernels, wide = narrow + "-widened";
      train(narrow, {"--model.from=" + type, kernels});
      train(wide, {"--model.from=" + type + "-widened", kernels});
      EXPECT_EQ(run_.difference(narrow, wide), "") << narrow;
      const double share = summary(narrow)["memory"]["weights"].get<double>() /
                           summary(wide)["memory"]["weights"].get<double>();
      EXPECT_NEAR(share, kernels == "--gpu=rehearse" ? 1 : 0.5, 0.02) << narrow;
      EXPECT_LT(fs::file_size(base_of(narrow)), 0.6 * fs::file_size(base_of(wide)));
    }
    // HDF5 alone can read them.
    EXPECT_EQ(Hdf5File(base_of(type + "--gpu=rehearse")).floats("weights/embedding.tokens"),
              read_weights(path(type + "-widened")).at("transformer.wte.weight").floats());
  }
}

TEST_F(FrozenBase, ResumesOnAnyLayoutWithoutItsSource) {
  start_from("bf16");
  // The keys' bias has a gradient of rounding errors alone, which a small epsilon would make into whole
  // steps.
  job_.emplace_back("--optimizer.epsilon=1e-5");
  // MPICH then deals the ranks to two nodes that share no memory.
  const Words two_nodes = {"MPIR_CVAR_NUM_CLIQUES=2"};
  const std::vector<std::tuple<int, Words, Words>> layouts = {
      {3, {"--zero.stage=0"}, two_nodes},        {4, {"--zero.stage=2", "--parallel.pipeline=2"}, {}},
      {4, {"--zero.stage=3"}, two_nodes},        {2, {"--zero.stage=3"}, {}},
      {2, Words{"--zero.stage=3"} + nvme(), {}}, {4, {"--zero.stage=1"}, two_nodes}};
  train("whole", {"--train.steps=6"});
  train("split", {"--train.steps=6", "--parallel.tensor=2"}, 4);
  EXPECT_LT(run_.distance("whole", "split"), 1e-4);
  EXPECT_EQ(base_of("split").filename(), base_of("whole").filename());
  for (const auto& [ranks, words, environment] : layouts) {
    train("broken", words + Words{"--train.steps=6", "--run.stop_after=1"}, ranks, environment);
    fs::remove_all(path("source"));
  }
  EXPECT_EQ(run_.difference("whole", "broken"), "");
  train("split", {"--train.steps=7", "--parallel.tensor=2"}, 2);
  train("whole", {"--train.steps=7"});
  EXPECT_LT(run_.distance("whole", "split"), 1e-4);
}

TEST_F(FrozenBase, HasTheSameBitsOnTheGpusRoute) {
  start_from("fp16");
  job_ = job_ + Words{"--gpu=rehearse", "--train.precision=bf16"};
  train("whole", {});
  train("broken", {"--run.stop_after=1", "--zero.stage=3", "--zero.offload=cpu"}, 2);
  train("broken", Words{"--run.stop_after=1", "--zero.stage=3"} + nvme(), 3);
  train("broken", {"--parallel.pipeline=2"}, 4);
  EXPECT_EQ(run_.difference("whole", "broken"), "");
}

TEST_F(FrozenBase, QuantisedItResumesOnAnyLayoutAndSavesTheSourcesValues) {
  const Words shape = {"--model.hidden=64", "--model.heads=4"};
  train("pretrained", shape + Words{"--model.tied=false"});
  export_to("original", "pretrained", "bf16");
  job_ = shape + Words{"--model.from=source", "--lora.rank=4", "--optimizer.epsilon=1e-5"};
  fs::copy(path("original"), path("source"));
  train("exact", {});
  EXPECT_THAT(attempt("cut", {"--model.frozen_weights=q8_0", "--parallel.tensor=4"}, {.ranks = 4}).err,
              HasSubstr("inside one of model.frozen_weights's blocks"));
  for (const auto& [type, bits, error] : {std::tuple{"q8_0", 8.5, 2e-3}, {"q4_0", 4.5, 5e-2}}) {
    const Words words = {fmt::format("--model.frozen_weights={}", type)};
    const std::string broken = fmt::format("broken-{}", type), split = fmt::format("split-{}", type);
    train(type, words);
    EXPECT_GT(run_.distance("exact", type), 0);
    EXPECT_LT(run_.distance("exact", type), error);
    const double saved = summary("exact")["memory"]["weights"].get<double>() -
                         summary(type)["memory"]["weights"].get<double>();
    EXPECT_GT(saved / fs::file_size(base_of(type)), 0.6 * (16 - bits) / 16);
    train(split, words + Words{"--parallel.tensor=2"}, 2);
    EXPECT_LT(run_.distance(split, type), 1e-3);

    train(broken, words + Words{"--run.stop_after=1", "--zero.stage=3"}, 3, {"MPIR_CVAR_NUM_CLIQUES=2"});
    fs::remove_all(path("source"));
    train(broken, words + Words{"--run.stop_after=1", "--zero.stage=3"} + nvme(), 2);
    train(broken, words + Words{"--run.stop_after=1", "--parallel.pipeline=2"}, 4);
    train(broken, words);
    EXPECT_EQ(run_.difference(broken, type), "");
    EXPECT_EQ(base_of(broken).filename(), base_of("exact").filename());
    fs::copy(path("original"), path("source"));
  }
  EXPECT_THAT(attempt("named", {"--model.frozen_weights=q4_0"}).out,
              HasSubstr("frozen, with their matrices in q4_0"));
  EXPECT_THAT(lockstep({"inspect", "named"}).out, HasSubstr("to q4_0 in training and validation"));
  EXPECT_THAT(lockstep({"eval", "named"}).err, HasSubstr("were on frozen weights in q4_0"));
  EXPECT_EQ(lockstep({"eval", "exact"}).err, "");
  train("rehearsed", {"--model.frozen_weights=q4_0", "--gpu=rehearse", "--zero.stage=3"}, 2);
  EXPECT_LT(run_.distance("rehearsed", "q4_0"), 1e-3);

  job_ = shape + Words{"--model.frozen_weights=q8_0"};
  expect_refusal(attempt("random", {"--lora.rank=4"}), "needs weights to quantise");
  expect_refusal(attempt("thawed", {"--model.from=source"}), "finds no frozen matrix");
}

TEST_F(FrozenBase, KeepsTheSourcesValuesWhateverThePrecision) {
  start_from("fp32");
  const Words widen = {"--train.precision=fp32", "--run.allow_changes=train.precision"};
  train("wide", {"--optimizer.lr=0"});
  train("run", {"--optimizer.lr=0", "--train.precision=bf16", "--run.stop_after=2"}, 2);
  train("run", widen + Words{"--optimizer.lr=0"});
  EXPECT_NE(run_.column("run", "loss").front(), run_.column("wide", "loss").front());
  EXPECT_EQ(run_.column("run", "loss").back(), run_.column("wide", "loss").back());
  export_to("same", "run", "fp32");
  EXPECT_EQ(read_weights(path("same")), read_weights(path("source")));

  train("random", {"--model.from=", "--train.precision=bf16", "--run.stop_after=2"});
  EXPECT_THAT(attempt("random", widen + Words{"--model.from="}).out, HasSubstr("were rounded to bf16"));
}

TEST_F(FrozenBase, GoesWhereverItsCheckpointsGo) {
  start_from("bf16");
  train("run", {"--run.save_every=2"});
  fs::remove_all(path("source"));
  const std::string second = run_.checkpoints("run").front();
  train("branch", {"--run.resume_from=" + second});
  EXPECT_TRUE(fs::equivalent(base_of("run"), base_of("branch")));
  EXPECT_EQ(run_.column("branch", "loss").back(), run_.column("run", "loss").back());

  fs::create_symlink(run_.checkpoints("run").back(), path("link.h5"));
  export_to("of-link", "link.h5", "fp32");
  fs::remove_all(path("run"));
  export_to("of-branch", "branch", "fp32");
  EXPECT_EQ(read_weights(path("of-link")), read_weights(path("of-branch")));
  for (const Words& command :
       {Words{"eval", "--json", "--data", "corpus", "--sequence", "12", "--windows", "4"},
        Words{"generate", "--prompt", "the", "--tokens", "4"}}) {
    const Outcome outcome = lockstep(command + Words{"branch"});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(outcome.out, lockstep(command + Words{"of-branch"}).out);
  }
  EXPECT_THAT(lockstep({"inspect", "branch"}).out, HasSubstr(base_of("branch").filename().string()));

  // A new run freezes what it says itself.
  job_ = {"--model.from=branch"};
  train("thawed", {});
  EXPECT_EQ(files_in("thawed"), Words{"step-00000004.h5"});
}

TEST_F(FrozenBase, ItsFaultsCostNoCheckpoint) {
  start_from("bf16");
  train("run", {"--run.stop_after=2", "--run.save_every=1"});
  train("other", {"--model.from=pretrained"});
  const fs::path base = base_of("run");
  const Words files = files_in("run");
  const std::string whole = read_file(base);
  std::string flipped = whole;
  flipped[whole.size() / 2] ^= 1;
  const auto expect_refusals = [&](const std::string& words) {
    for (const Outcome& outcome :
         {attempt("run", {}), lockstep({"inspect", "run"}), lockstep({"export", "run", "--output", "out"})}) {
      expect_refusal(outcome, words);
      EXPECT_THAT(outcome.err, HasSubstr(base.filename().string()));
    }
  };
  fs::remove(base);
  expect_refusals("is missing");
  for (const auto& [content, words] : {std::pair{flipped, "does not match its checksum"},
                                       {whole.substr(0, whole.size() / 2), "is damaged"},
                                       {read_file(base_of("other")), "holds other frozen tensors"}}) {
    replace_file(base, content);
    expect_refusals(words);
  }
  replace_file(base, whole);
  expect_refusal(lockstep({"export", base, "--output", "out"}), "name one of the run's checkpoints");
  expect_refusal(attempt("run", {"--model.freeze=embedding"}), "but the checkpoint has embedding,*.weight");
  EXPECT_EQ(files_in("run"), files);
  train("run", {});
}

TEST_F(FrozenBase, ReplacesWhatAKilledStartLeft) {
  job_ = {"--model.freeze=embedding"};
  fs::create_directories(path("run/checkpoints"));
  for (const std::string name : {"base.draft.partial", "base.draft", "base-0123456789abcdef.h5"})
    run_.scratch().write("run/checkpoints/" + name, "half");
  train("run", {});
  train("clean", {});
  EXPECT_EQ(files_in("run"), files_in("clean"));
  train("unsaved", {"--run.save=false"});
  EXPECT_EQ(files_in("unsaved"), Words{});
}

}  // namespace
}  // namespace lockstep::testing
