// Each family's recorded model, through the commands and on the layouts.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "support/model_files.hpp"
#include "support/tiny_run.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::testing {
namespace {

class EachFamily : public ::testing::TestWithParam<std::string> {
 protected:
  void train(const std::string& dir, const Words& words, int ranks = 0) const {
    const Outcome outcome = run_.train(dir, words, {.ranks = ranks, .threads = 1});
    ASSERT_EQ(outcome.status, 0) << dir << ": " << outcome.err;
  }
  nlohmann::json ask(const Words& words, int ranks = 0) const {
    const Outcome outcome =
        run_lockstep(words + Words{"--json"}, {.ranks = ranks, .directory = run_.scratch().path()});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return nlohmann::json::parse(outcome.out);
  }

  TinyRun run_;
};
// The first three have tests of their own.
INSTANTIATE_TEST_SUITE_P(, EachFamily,
                         ::testing::ValuesIn(kRecordedModels.begin() + 3, kRecordedModels.end()),
                         [](const auto& test) { return test.param; });

TEST_P(EachFamily, TrainsAlikeOnEveryLayout) {
  run_.scratch().write(
      "tiny.ini", "[model]\nsequence = 19\ndropout = 0.1\nfrom = " + recorded_model(GetParam()).string() +
                      "\n[data]\npath = corpus\n[train]\nsteps = 2\nglobal_batch = 3\neval_every = "
                      "0\n[optimizer]\nlr = 1e-3\nepsilon = 1e-4\n");
  train("one", {"--zero.stage=0"});
  train("sharded", {"--zero.stage=3", "--train.recompute=full"}, 2);
  EXPECT_EQ(run_.difference("one", "sharded"), "");
  train("split", {"--parallel.tensor=2", "--parallel.pipeline=2", "--gpu=rehearse", "--train.recompute=full"},
        4);
  EXPECT_LT(run_.distance("one", "split"), 1e-4);
}

// Three ranks share key/value heads.
TEST_P(EachFamily, GeneratesWhatTransformersDoes) {
  const std::filesystem::path model = run_.scratch() / "model";
  std::filesystem::copy(recorded_model(GetParam()), model);
  for (const text::NamedFile& file : text::open_tokenizer("bytes")->hugging_face_files(32))
    run_.scratch().write("model/" + file.name, file.content);
  const std::vector<float> expected = read_tensors(model / "outputs.safetensors").at("greedy").floats();
  for (const int ranks : {0, 3}) {
    const auto reply = ask(
        {"generate", "model", "--prompt=abcab", "--tokens=20", "--repetition-penalty=3", "--precision=fp32"},
        ranks);
    EXPECT_EQ(reply.at("ids").get<std::vector<float>>(), expected) << ranks << " ranks";
  }
}

TEST_P(EachFamily, LearnsFromScratchAndExportsAsItself) {
  train("run", {"--model.family=" + GetParam(), "--model.hidden=24", "--model.layers=6",
                "--model.sequence=16", "--train.precision=bf16"});
  const std::vector<std::string> losses = run_.column("run", "loss");
  EXPECT_LT(std::stod(losses.back()), std::stod(losses.front()) - 0.1);
  const Outcome exported =
      run_lockstep({"export", "run", "--output=model"}, {.directory = run_.scratch().path()});
  EXPECT_THAT(exported.out, ::testing::HasSubstr(GetParam())) << exported.err;
  EXPECT_EQ(ask({"eval", "model", "--data=corpus"}), ask({"eval", "run", "--data=corpus"}));
}

}  // namespace
}  // namespace lockstep::testing
