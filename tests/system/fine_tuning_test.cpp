// model.from, eval and export, as a user runs them.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "data/tokens/dataset_writer.hpp"
#include "support/dataset_files.hpp"
#include "support/model_files.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using ::testing::HasSubstr;

constexpr const char* kInput = R"([model]
from = source
sequence = 19
[data]
path = corpus
[train]
steps = 3
global_batch = 3
eval_every = 0
[optimizer]
lr = 1e-2
)";

class FineTuning : public ::testing::Test {
 protected:
  void start_from(const std::string& name) {
    fs::copy(recorded_model(name), path("source"));
    tiny_.scratch().write("tiny.ini", kInput);
  }
  fs::path path(const std::string& name) const { return tiny_.scratch() / name; }
  Outcome lockstep(std::vector<std::string> arguments, int ranks = 0) const {
    return run_lockstep(std::move(arguments), {.ranks = ranks, .directory = path("")});
  }
  json eval(std::vector<std::string> arguments, int ranks = 0) const {
    arguments.insert(arguments.begin(), {"eval", "--json"});
    const Outcome outcome = lockstep(arguments, ranks);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return json::parse(outcome.out);
  }

  TinyRun tiny_;
};

TEST_F(FineTuning, StartsFromTheSourceAndResumesWithoutIt) {
  start_from("gpt2");
  ASSERT_EQ(tiny_.train("frozen", {"--optimizer.lr=0", "--zero.stage=3"}, {.ranks = 2}).status, 0);
  ASSERT_EQ(lockstep({"export", "frozen", "--output", "same"}).status, 0);
  EXPECT_EQ(read_weights(path("same")), read_weights(path("source")));

  patch_json(path("source/generation_config.json"),
             R"({"do_sample": true, "temperature": 0.7, "num_beams": 4})");
  ASSERT_EQ(tiny_.train("whole").status, 0);
  ASSERT_EQ(tiny_.train("broken", {"--run.stop_after=1"}).status, 0);
  fs::remove_all(path("source"));
  const Outcome resumed = tiny_.train("broken");
  ASSERT_EQ(resumed.status, 0) << resumed.err;
  EXPECT_EQ(tiny_.difference("whole", "broken"), "");
  ASSERT_EQ(lockstep({"export", "broken", "--output", "tuned"}).status, 0);
  EXPECT_EQ(json::parse(read_file(path("tuned/generation_config.json"))).at("temperature"), 0.7);
  EXPECT_EQ(json::parse(read_file(path("tuned/generation_config.json"))).at("num_beams"), 4);
  // The model's context, and not the run's sequence.
  EXPECT_EQ(json::parse(read_file(path("tuned/tokenizer_config.json"))).at("model_max_length"), 32);

  const Outcome orphan = tiny_.train("new");
  EXPECT_EQ(orphan.status, 2);
  EXPECT_THAT(orphan.err, HasSubstr("tiny.ini:2: model.from = source cannot be used: source does not exist"));
  EXPECT_FALSE(fs::exists(path("new")));
}

TEST_F(FineTuning, ARunAndItsExportHaveOneLossOnAnyRanks) {
  start_from("llama");
  ASSERT_EQ(tiny_.train("run", {"--zero.stage=3"}, {.ranks = 2}).status, 0);
  ASSERT_EQ(lockstep({"export", "run", "--output", "tuned", "--shard-size", "3e-5"}, 2).status, 0);
  EXPECT_TRUE(fs::exists(path("tuned/model.safetensors.index.json")));
  EXPECT_TRUE(fs::exists(path("tuned/tokenizer.json")));
  EXPECT_THAT(lockstep({"inspect", "tuned"}).out, HasSubstr("llama: 2 layers"));

  const json of_run = eval({"run", "--data=corpus"});
  const auto tokens = static_cast<Index>(fs::file_size(path("text.txt"))) + 1;
  EXPECT_EQ(of_run.at("windows"), (tokens - 1) / 19);
  EXPECT_EQ(eval({"tuned", "--data=corpus", "--sequence=19"}, 2), of_run);
  EXPECT_EQ(eval({tiny_.checkpoints("run").back(), "--data=corpus", "--shard"}, 2), of_run);
  const json before = eval({"source", "--data=corpus", "--sequence=19"});
  EXPECT_EQ(before.at("precision"), "bf16");
  EXPECT_LT(of_run.at("loss"), before.at("loss").get<double>() - 0.5);
}

TEST_F(FineTuning, ExportAveragesCheckpoints) {
  start_from("gpt2");  // whose matrices are written transposed
  ASSERT_EQ(tiny_.train("run", {"--run.save_every=1"}).status, 0);
  ASSERT_EQ(tiny_.train("adapted", {"--lora.rank=2"}).status, 0);
  const std::vector<std::string> saved = tiny_.checkpoints("run");
  const auto exported = [&](std::vector<std::string> words, int ranks = 0) {
    words.insert(words.begin(), {"export", "--output=out", "--overwrite", "--precision=fp32"});
    const Outcome outcome = lockstep(words, ranks);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return read_weights(path("out"));
  };
  const RawTensors newest = exported({"run"});
  const RawTensors adapted = exported({"adapted"});
  const RawTensors mean = exported({"adapted", "run", "run"});
  ASSERT_NE(newest, adapted);
  for (const auto& [name, tensor] : newest) {
    std::vector<float> expected = tensor.floats();
    std::ranges::transform(
        expected, adapted.at(name).floats(), expected.begin(),
        [](double twice, double once) { return static_cast<float>((2 * twice + once) / 3); });
    EXPECT_THAT(mean.at(name).floats(), ::testing::Pointwise(::testing::FloatEq(), expected)) << name;
  }
  EXPECT_EQ(exported({"run", "--last=2", "--shard-size=3e-5"}, 2), exported({saved[1], saved[2]}));

  const std::pair<std::vector<std::string>, std::string> refused[] = {
      {{"run", "--last=4"}, "more than the 3 checkpoints in run"},
      {{"source", "--last=1"}, "--last needs a run directory"},
      {{"adapted", "adapted", "--adapter"}, "leave --adapter out"},
      {{recorded_model("llama"), "run"}, "differ in model.activation, which is swiglu and gelu"}};
  for (auto [words, message] : refused) {
    words.insert(words.begin(), {"export", "--output=refused"});
    EXPECT_THAT(lockstep(words).err, HasSubstr(message));
  }
}

TEST_F(FineTuning, EvalGivesTheLossOfTransformers) {
  start_from("qwen2");
  const RawTensors outputs = read_tensors(path("source/outputs.safetensors"));
  const std::vector<float> tokens = outputs.at("tokens").floats();
  const std::vector<float> logits = outputs.at("logits").floats();
  double expected = 0;
  for (Index t = 0; t < 19; ++t) {
    double sum = 0;
    for (Index v = 0; v < 257; ++v) sum += std::exp(double{logits[t * 257 + v]});
    expected += (std::log(sum) - logits[t * 257 + std::lround(tokens[t + 1])]) / 19;
  }
  // One whole window, and a rest that is too short for another.
  const auto bytes = text::open_tokenizer("bytes");
  data::DatasetWriter writer(path("recorded"), *bytes);
  writer.append(std::vector<std::int32_t>(tokens.begin(), tokens.begin() + 30));
  writer.end_document();
  writer.commit();
  const json result = eval({"source", "--data=recorded", "--sequence=19", "--precision=fp32"});
  EXPECT_EQ(result.at("tokens"), 19);
  EXPECT_NEAR(result.at("loss"), expected, 1e-5);
  EXPECT_NEAR(result.at("perplexity").get<double>() / std::exp(expected), 1, 1e-5);
}

TEST_F(FineTuning, EvalLeavesOutOverOnePercentOfTheExamplesOnlyByChoice) {
  start_from("qwen2");
  const Words command = {"eval", "source", "--data=chat", "--sequence=8", "--json"};
  std::vector<IdList> examples(98, IdList(9, 1));
  examples.emplace_back(30, 1);
  write_entries(path("chat"), examples, /*masked=*/true);
  const Outcome refused = lockstep(command);
  EXPECT_EQ(refused.status, 2);
  EXPECT_EQ(refused.out, "");
  EXPECT_THAT(refused.err, HasSubstr("1 of the 99 examples in chat have over 9 tokens; --sequence 29 would"));
  const Outcome chosen = lockstep(command + Words{"--long-examples", "drop"});
  EXPECT_EQ(json::parse(chosen.out).at("tokens"), 98 * 8);
  EXPECT_THAT(chosen.err, HasSubstr("left out 1 of 99 examples"));

  examples.emplace_back(5, 1);
  write_entries(path("chat"), examples, /*masked=*/true);
  const Outcome few = lockstep(command);
  EXPECT_EQ(json::parse(few.out).at("tokens"), 98 * 8 + 4);
  EXPECT_THAT(few.err, HasSubstr("left out 1 of 100 examples"));
}

TEST_F(FineTuning, EvalCountsEachWindowOnceAndNoneWithoutTargets) {
  start_from("qwen2");
  // Even ids are not predicted.
  write_entries(path("all"), {IdList(9, 2), IdList(9, 1), IdList(9, 4), IdList(9, 3), IdList(9, 5)}, true);
  write_entries(path("some"), {IdList(9, 1), IdList(9, 3), IdList(9, 5)}, true);
  const json expected = eval({"source", "--data=some", "--sequence=8"});
  EXPECT_EQ(expected.at("windows"), 3);
  EXPECT_EQ(expected.at("tokens"), 24);
  EXPECT_EQ(eval({"source", "--data=all", "--sequence=8", "--windows=100"}, 2), expected);
}

TEST_F(FineTuning, OlderWeightsNeverStandInForADamagedCheckpoint) {
  start_from("gpt2");
  ASSERT_EQ(tiny_.train("run", {"--run.save_every=1"}).status, 0);
  const std::vector<std::string> saved = tiny_.checkpoints("run");
  fs::resize_file(saved.back(), fs::file_size(saved.back()) / 2);
  const Outcome outcome = lockstep({"export", "run", "--output=out"});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("step-00000003.h5 is damaged"));
  EXPECT_THAT(outcome.err, HasSubstr("give run/checkpoints/step-00000002.h5 in place of run"));
  EXPECT_FALSE(fs::exists(path("out")));
  EXPECT_EQ(lockstep({"export", saved.end()[-2], "--output=out"}).status, 0);
}

TEST_F(FineTuning, RefusesDataAndOptionsThatDoNotSuitTheModel) {
  start_from("qwen2");
  const auto expect_refusal = [&](const std::vector<std::string>& arguments, const std::string& words) {
    const Outcome outcome = lockstep(arguments);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(words));
  };
  expect_refusal({"eval", "source", "--data=corpus", "--sequence=33"}, "use at most 32");
  expect_refusal({"export", "source", "--output=out", "--precision=int8"}, "--precision int8");

  for (const text::NamedFile& file : text::open_tokenizer("bytes")->hugging_face_files())
    tiny_.scratch().write("source/" + file.name, file.content);
  patch_json(path("source/tokenizer.json"), R"({"model": {"vocab": {"a": 98, "b": 97}}})");
  expect_refusal({"eval", "source", "--data=corpus"}, "corpus was not made with the tokenizer of source: ");
  expect_refusal({"train", "tiny.ini"}, "data.path = corpus was not made with the tokenizer of source: ");
}

}  // namespace
}  // namespace lockstep::testing
