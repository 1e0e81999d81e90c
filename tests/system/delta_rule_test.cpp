// What a recurrent state must get right beyond the tests of every family.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "support/model_files.hpp"
#include "support/tiny_run.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;

// Several chunks with documents that begin inside them, and a head that two threads divide.
const Words kDeltaModel = {
    "--model.family=qwen3_5_text", "--model.hidden=24",           "--model.layers=2",
    "--model.delta_layers=1,0",    "--model.delta_key_heads=1",   "--model.delta_value_size=40",
    "--model.sequence=150",        "--data.reset_attention=true", "--train.steps=3",
    "--train.micro_batch=1",       "--train.global_batch=3"};

TEST(DeltaRule, HasTheSameBitsOnAnyRanksThreadsAndRestarts) {
  const TinyRun run;
  for (const std::string precision : {"fp32", "bf16"}) {
    const auto train = [&](const std::string& dir, const Words& words, int ranks, int threads) {
      const Outcome outcome =
          run.train(dir + precision, kDeltaModel + words + Words{"--train.precision=" + precision},
                    {.ranks = ranks, .threads = threads});
      ASSERT_EQ(outcome.status, 0) << outcome.err;
    };
    train("one", {"--zero.stage=0"}, 0, 1);
    train("moved", {"--run.stop_after=1", "--zero.stage=1"}, 0, 2);
    train("moved", {"--run.stop_after=2", "--zero.stage=3", "--train.recompute=full"}, 3, 1);
    train("moved", {"--parallel.pipeline=2"}, 2, 1);
    EXPECT_EQ(run.difference("one" + precision, "moved" + precision), "");
  }
}

TEST(DeltaRule, ScoresChoicesAsATreeAsItWouldOneByOne) {
  const Scratch scratch;
  std::filesystem::copy(recorded_model("qwen3_5_text"), scratch / "model");
  for (const auto& [name, content] : text::open_tokenizer("bytes")->hugging_face_files())
    scratch.write("model/" + name, content);
  const auto score = [&](const std::vector<std::string>& choices) {
    scratch.write("task.jsonl",
                  nlohmann::json{{"context", "once"}, {"choices", choices}, {"answer", 0}}.dump());
    const Outcome outcome = run_lockstep(
        {"eval", "model", "--task=task.jsonl", "--precision=fp32", "--per-question=rows", "--overwrite"},
        {.directory = scratch.path()});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return nlohmann::json::parse(read_file(scratch / "rows")).at("logprobs").get<std::vector<double>>();
  };
  const std::vector<std::string> choices = {"more", "upon a", "upon the"};
  const std::vector<double> together = score(choices);
  for (std::size_t at = 0; at < choices.size(); ++at)
    EXPECT_NEAR(together.at(at), score({choices[at], choices[at]}).front(), 1e-4) << choices[at];
}

TEST(DeltaRule, RefusesByNameWhatCannotWork) {
  const TinyRun run;
  EXPECT_THAT(run.train("run", kDeltaModel + Words{"--parallel.tensor=2"}, {.ranks = 2}).err,
              HasSubstr("is more than model.delta_key_heads = 1"));
  EXPECT_THAT(
      run.train("run", {"--model.delta_layers=1", "--model.delta_key_heads=2", "--model.delta_value_heads=3"})
          .err,
      HasSubstr("does not divide model.delta_value_heads = 3"));
  EXPECT_THAT(run.train("run", {"--model.delta_key_size=8"}).err, HasSubstr("model.delta_layers"));
  ASSERT_EQ(run.train("run", kDeltaModel).status, 0);
  EXPECT_THAT(
      run_lockstep({"export", "run", "--format=gguf", "--output=file"}, {.directory = run.scratch().path()})
          .err,
      HasSubstr("model.delta_layers"));
}

}  // namespace
}  // namespace lockstep::testing
