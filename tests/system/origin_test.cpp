// Runs that differ from the model that they start from: in their weights, vocabulary or sequence.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "support/hdf5_file.hpp"
#include "support/model_files.hpp"
#include "support/tiny_run.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using ::testing::AllOf;
using ::testing::HasSubstr;

class Origin : public ::testing::Test {
 protected:
  void start_from(const std::string& name) {
    fs::copy(recorded_model(name), path("source"));
    write_tokenizer("source", 0);
    tiny_.scratch().write("tiny.ini", R"(
        model.from = source
        model.sequence = 16
        data.path = corpus
        data.split = 1
        train.steps = 2
        train.global_batch = 2
        optimizer.lr = 0)");
  }
  // The bytes, their end of a document, and `added` tokens more.
  void write_tokenizer(const std::string& folder, int added) const {
    fs::create_directories(path(folder));
    for (const text::NamedFile& file : text::open_tokenizer("bytes")->hugging_face_files())
      tiny_.scratch().write(folder + "/" + file.name, file.content);
    json file = read_json(folder + "/tokenizer.json");
    for (int id = 257; id < 257 + added; ++id) {
      json token = file["added_tokens"][0];
      token.update({{"id", id}, {"content", fmt::format("<{}>", id)}});
      file["added_tokens"].push_back(token);
    }
    tiny_.scratch().write(folder + "/tokenizer.json", file.dump());
  }
  // The dataset `larger`, whose tokenizer has three more ids.
  void prepare_larger() const {
    write_tokenizer("tokenizer", 3);
    tiny_.scratch().write("larger.txt",
                          "The <258> of <259> ends <257> a run that <258> resumes <259> again.");
    ASSERT_EQ(lockstep({"prepare", "larger.txt", "--tokenizer=tokenizer", "--output=larger"}).status, 0);
  }
  fs::path path(const std::string& name) const { return tiny_.scratch() / name; }
  json read_json(const std::string& name) const { return json::parse(read_file(path(name))); }
  Outcome lockstep(Words arguments) const {
    return run_lockstep(std::move(arguments), {.directory = path("")});
  }
  std::string train(const std::string& dir, Words words, int ranks = 0) const {
    const Outcome outcome = tiny_.train(dir, std::move(words), {.ranks = ranks});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.out;
  }
  std::string refusal(const std::string& dir, Words words) const {
    const Outcome outcome = tiny_.train(dir, std::move(words));
    EXPECT_EQ(outcome.status, 2);
    return outcome.err;
  }
  std::vector<float> weights(const std::string& dir, const std::string& name) const {
    return Hdf5File(tiny_.checkpoints(dir).back()).floats("weights/" + name);
  }

  TinyRun tiny_;
};

TEST_F(Origin, AConfigGivesAShapeThatKeysMayChange) {
  start_from("gpt2");
  fs::remove(path("source/model.safetensors"));
  EXPECT_THAT(refusal("run", {}), HasSubstr("random ones with model.from = source/config.json"));

  patch_json(path("source/config.json"), R"({"initializer_range": 0.25, "n_inner": null})");
  patch_json(path("source/tokenizer_config.json"), R"({"chat_template": "{{ messages[0].content }}"})");
  const Words words = {
      "--model.from=source/config.json", "--model.hidden=40",     "--model.heads=5", "--optimizer.lr=1e-3",
      "--model.freeze=layers.0",         "--train.precision=bf16"};
  EXPECT_THAT(lockstep(Words{"plan", "tiny.ini"} + words).out, HasSubstr("hidden 40, 5 heads, sequence 16"));
  EXPECT_THAT(train("whole", words), AllOf(HasSubstr("with random weights"), HasSubstr("of width 160")));
  double squares = 0;
  for (const float value : weights("whole", "embedding.tokens")) squares += value * value;
  EXPECT_NEAR(std::sqrt(squares / (257 * 40)), 0.25, 0.01);

  train("broken", words + Words{"--run.stop_after=1"});
  fs::remove_all(path("source"));
  EXPECT_THAT(refusal("broken", words + Words{"--model.layers=5"}), HasSubstr("but the checkpoint has"));
  train("broken", words, 2);
  EXPECT_EQ(tiny_.difference("whole", "broken"), "");
  ASSERT_EQ(lockstep({"export", "broken", "--output=out"}).status, 0);
  EXPECT_EQ(read_file(path("out/chat_template.jinja")), "{{ messages[0].content }}");
}

TEST_F(Origin, ARunSaysWhereItDepartsFromAConfig) {
  start_from("qwen3");
  patch_json(path("source/config.json"),
             R"({"vocab_size": 200, "attention_dropout": 0.1, "num_experts": 8})");
  fs::rename(path("source/config.json"), path("source/mine.JSON"));
  const Words words = {"--model.from=source/mine.JSON"};
  const Outcome outcome = tiny_.train("run", words);
  EXPECT_THAT(outcome.out,
              HasSubstr("with 57 rows added to its vocabulary, without its model.attention_dropout = 0.1"));
  EXPECT_THAT(outcome.err, HasSubstr(R"(warning: source/mine.JSON: "num_experts" has no effect)"));
  EXPECT_THAT(train("asked", words + Words{"--model.attention_dropout=0.1"}),
              ::testing::Not(HasSubstr("without its")));
}

TEST_F(Origin, AddedRowsAreTheMeanOfTheOthersOnAnyLayout) {
  start_from("llama");
  prepare_larger();
  train("same", {});
  EXPECT_THAT(train("grown", {"--data.path=larger"}), HasSubstr("with 3 rows added"));
  EXPECT_THAT(lockstep({"plan", "tiny.ini", "--data.path=larger"}).out, HasSubstr("vocabulary 260"));
  train("sharded", {"--model.vocabulary=260", "--zero.stage=3", "--train.precision=bf16"}, 3);
  train("split", {"--model.vocabulary=260", "--parallel.tensor=2"}, 2);
  for (const std::string name : {"embedding.tokens", "output.weight"}) {
    std::vector<float> expected = weights("same", name);
    const std::size_t cols = expected.size() / 257;
    for (std::size_t at = 0; at < 3 * cols; ++at) {
      double sum = 0;
      for (std::size_t row = 0; row < 257; ++row) sum += expected[row * cols + at % cols];
      expected.push_back(static_cast<float>(sum / 257));
    }
    for (const char* dir : {"grown", "sharded", "split"}) EXPECT_EQ(weights(dir, name), expected) << dir;
  }
}

TEST_F(Origin, AGrownRunResumesAndExportsWithTheLargerTokenizer) {
  start_from("qwen2");
  prepare_larger();
  patch_json(path("source/tokenizer_config.json"), R"({"chat_template": "{{ messages[0].content }}"})");
  const Words words = {"--data.path=larger", "--optimizer.lr=0.01"};
  train("whole", words);
  train("broken", words + Words{"--run.stop_after=1"});
  train("broken", words);
  EXPECT_EQ(tiny_.difference("whole", "broken"), "");
  ASSERT_EQ(lockstep({"export", "broken", "--output=out"}).status, 0);
  EXPECT_EQ(read_json("out/config.json").at("vocab_size"), 260);
  EXPECT_EQ(read_json("out/tokenizer.json").at("added_tokens").back().at("content"), "<259>");
  EXPECT_TRUE(fs::exists(path("out/chat_template.jinja")));

  EXPECT_THAT(refusal("new", words + Words{"--model.vocabulary=258"}), HasSubstr("use at least 260"));
  EXPECT_THAT(refusal("new", {"--model.vocabulary=256"}), HasSubstr("contradicts source"));
  train("small", {"--run.stop_after=1"});
  EXPECT_THAT(refusal("small", {"--data.path=larger", "--run.allow_changes=data.path"}),
              HasSubstr("to add rows, start a new run"));
}

TEST_F(Origin, NoRowIsAddedToAFrozenMatrix) {
  start_from("llama");
  prepare_larger();
  EXPECT_THAT(refusal("run", {"--data.path=larger", "--model.freeze=embedding"}),
              AllOf(HasSubstr("data.path = larger adds ids"), HasSubstr("embedding.tokens is frozen")));
  EXPECT_THAT(refusal("run", {"--model.vocabulary=300", "--model.freeze=output"}),
              AllOf(HasSubstr("model.vocabulary = 300 adds ids"), HasSubstr("output.weight is frozen")));
  EXPECT_THAT(refusal("run", {"--data.path=larger", "--lora.rank=2"}), HasSubstr("is frozen"));

  // The model's own tokenizer has ids without a row, which this data does not use.
  write_tokenizer("source", 3);
  ASSERT_EQ(lockstep({"prepare", "text.txt", "--tokenizer=source", "--output=plain"}).status, 0);
  EXPECT_THAT(train("frozen", {"--data.path=plain", "--model.freeze=embedding"}),
              HasSubstr("vocabulary 257"));
  EXPECT_THAT(train("grown", {"--data.path=plain", "--model.freeze=layers"}), HasSubstr("vocabulary 260"));
}

TEST_F(Origin, TheSequenceGrowsAndTheEpochsEndWhereTheyShould) {
  start_from("llama");
  const auto tokens = static_cast<Index>(fs::file_size(path("text.txt")));
  const Words words = {"--train.epochs=0.1", "--train.global_batch=4", "--optimizer.lr=1e-3"};
  const Words longer = {"--model.sequence=48", "--model.max_positions=48"};
  const Words allowed = {"--run.allow_changes=model.sequence,model.max_positions"};
  for (const std::string dir : {"whole", "broken"}) train(dir, words + Words{"--run.stop_after=10"});
  EXPECT_THAT(refusal("whole", words + longer), HasSubstr(allowed.front()));
  train("whole", words + longer + allowed);
  train("broken", words + longer + allowed + Words{"--run.stop_after=12"}, 2);
  train("broken", words + longer);
  EXPECT_EQ(tiny_.difference("whole", "broken"), "");

  const std::vector<std::string> counts = tiny_.column("whole", "tokens");
  EXPECT_EQ(counts.at(10), std::to_string(10 * 4 * 16 + 4 * 48));
  EXPECT_NEAR(std::stod(counts.back()), 0.1 * tokens + 2 * 48, 3 * 48);
  ASSERT_EQ(lockstep({"export", "whole", "--output=out"}).status, 0);
  EXPECT_EQ(read_json("out/config.json").at("max_position_embeddings"), 48);
}

}  // namespace
}  // namespace lockstep::testing
