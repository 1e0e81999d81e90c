#include <gmock/gmock.h>

#include <cmath>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <sstream>

#include "core/file.hpp"
#include "support/dataset_files.hpp"
#include "support/model_files.hpp"
#include "support/tiny_run.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::testing {
namespace {

using nlohmann::json;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

// A run on bytes that has learnt to spell a little; its context is 70 tokens.
class Generate : public ::testing::Test {
 protected:
  static const TinyRun& run() {
    static const TinyRun tiny;
    static const Outcome trained = tiny.train("run", {"--model.vocabulary=400"});
    EXPECT_EQ(trained.status, 0) << trained.err;
    return tiny;
  }

  static Outcome generate(std::vector<std::string> options, const Launch& launch = {}) {
    options.insert(options.begin(), {"generate", run().scratch() / "run"});
    return run_lockstep(options, launch);
  }

  static std::vector<json> lines_of(const Outcome& outcome) {
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    std::istringstream text(outcome.out);
    std::vector<json> lines;
    for (std::string line; std::getline(text, line);) lines.push_back(json::parse(line));
    return lines;
  }

  static void expect_refusal(const Outcome& outcome, const std::string& message) {
    EXPECT_EQ(outcome.status, 2);
    EXPECT_EQ(outcome.out, "");
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }
};

TEST_F(Generate, PrintsOnlyTheContinuationAndOnlyOnce) {
  const std::vector<std::string> options = {"--prompt=the queue ", "--tokens=40", "--temperature=1",
                                            "--ignore-eos"};
  const Outcome streamed = generate(options);
  EXPECT_THAT(streamed.err, ContainsRegex("Prompt: 10 tokens at [0-9.]+ tokens/s. Decode: 39 tokens at"));
  EXPECT_EQ(generate(options, {.ranks = 2}).out, streamed.out);

  std::vector<std::string> as_json = options;
  as_json.emplace_back("--json");
  const json reply = lines_of(generate(as_json, {.threads = 2})).at(0);
  EXPECT_EQ(reply["text"], streamed.out);
  EXPECT_EQ(reply["ending"], "length");
  EXPECT_EQ(reply["ids"].size(), 40);
  for (const int id : reply["ids"]) EXPECT_LE(id, 256);
}

TEST_F(Generate, AnswersAFileInItsOrder) {
  const std::string file =
      run().scratch().write("prompts.jsonl",
                            "\xEF\xBB\xBF{\"prompt\": \"the \", \"id\": \"long\", \"tokens\": 500}\r\n\r\n"
                            R"({"prompt": "a run", "temperature": 0.2, "seed": 1, "note": 1, "other": null}
         {"prompt": "a run", "temperature": 0.2, "seed": 2, "tokens": null, "top_p": NaN}
         {"prompt": "a run", "temperature": 0.2, "seed": 1, "stop": [" "]})");
  const Outcome outcome = generate({"--prompts", file, "--tokens=30", "--batch=2", "--ignore-key=note"});
  const std::vector<json> lines = lines_of(outcome);
  ASSERT_EQ(lines.size(), 4);
  EXPECT_EQ(lines[0]["id"], "long");
  EXPECT_EQ(lines[0]["ending"], "context");
  EXPECT_EQ(lines[0]["ids"].size(), 70 - 4 + 1);
  EXPECT_THAT(outcome.err, HasSubstr("1 text reached the end of the model's context of 70 tokens"));
  EXPECT_NE(lines[1]["ids"], lines[2]["ids"]);

  const std::string text = lines[1]["text"];
  EXPECT_EQ(lines[3]["text"], text.substr(0, text.find(' ')));
  EXPECT_EQ(lines[3]["ending"], "stop");
  EXPECT_EQ(generate({"--prompt=a run", "--temperature=0.2", "--seed=1", "--tokens=30"}).out, text);
  const std::string first_id = lines[0]["ids"][0].dump();
  EXPECT_EQ(lines_of(generate({"--prompt=the ", "--stop-id", first_id, "--json"})).at(0)["text"], "");
}

TEST_F(Generate, ALineWithTopKSamplesAsTheOptionDoes) {
  const std::string file = run().scratch().write("top.jsonl", R"({"prompt": "a", "top_k": 30})");
  const auto lines = lines_of(generate({"--prompts", file, "--tokens=20"}));
  EXPECT_EQ(lines, lines_of(generate({"--prompt=a", "--tokens=20", "--json", "--top-k=30"})));
  EXPECT_NE(lines, lines_of(generate({"--prompt=a", "--tokens=20", "--json"})));
}

TEST_F(Generate, QuantisedWeightsGiveOneResultOnAnyLayoutAndEvalAgrees) {
  const Scratch& scratch = run().scratch();
  // Its MLP's last matrix has rows that are no whole blocks, and stays as it is.
  const Words shape = {"--model.hidden=96", "--model.ffn_hidden=112", "--model.tied=false",
                       "--model.init_std=0.1"};
  ASSERT_EQ(run().train("wide", shape).status, 0);
  const Words prompts = {"the queue", "a", "ranks and nodes wait"};
  std::string lines;
  for (const std::string& prompt : prompts) lines += json{{"prompt", prompt}}.dump() + '\n';
  const auto lockstep = [&](const Words& words, Launch launch = {}) {
    launch.directory = scratch.path();
    return run_lockstep(words, launch);
  };
  const Words file = {"--prompts", scratch.write("quantised.jsonl", lines)};
  const Words score = {"eval", "wide", "--data=corpus", "--windows=6", "--json"};
  const double exact = lines_of(lockstep(score)).at(0).at("loss");

  for (const auto& [type, error] : {std::pair{"q8_0", 1e-3}, {"q4_0", 2e-2}}) {
    const Words weights = {"--weights", type};
    const Words words = Words{"generate", "wide", "--tokens=12", "--ignore-eos", "--logprobs=2"} + weights;
    const std::vector<json> together = lines_of(lockstep(words + file, {.threads = 2}));
    EXPECT_EQ(lines_of(lockstep(words + file + Words{"--batch=1"}, {.ranks = 2})), together);
    EXPECT_EQ(lines_of(lockstep(words + Words{"--json", "--prompt", prompts[2]}, {.ranks = 3})).at(0),
              together.at(2));

    const json scored = lines_of(lockstep(score + weights)).at(0);
    EXPECT_EQ(scored.at("weights"), type);
    EXPECT_NE(scored.at("loss"), exact);
    EXPECT_NEAR(scored.at("loss").get<double>() / exact, 1, error);
    EXPECT_EQ(lines_of(lockstep(score + weights + Words{"--shard"}, {.ranks = 3})).at(0), scored);

    // The decoder and the engine hold the same weights.
    const json& reply = together.at(0);
    const auto ids = reply.at("ids").get<IdList>();
    IdList text(prompts[0].begin(), prompts[0].end());
    text.insert(text.end(), ids.begin(), ids.end());
    write_entries(scratch / "reply", {text});
    const auto total = [&](Index targets) {
      const Words all = {"eval",   "wide",        "--data=reply",
                         "--json", "--windows=1", "--sequence=" + std::to_string(targets)};
      return targets * lines_of(lockstep(all + weights)).at(0).at("loss").get<double>();
    };
    const auto logprobs = reply.at("logprobs").get<std::vector<double>>();
    EXPECT_NEAR(total(std::ssize(text) - 1) - total(std::ssize(prompts[0]) - 1),
                -std::accumulate(logprobs.begin(), logprobs.end(), 0.0), 0.02);
  }
  expect_refusal(generate({"--prompt=a", "--weights=q4_k"}), "--weights q4_k is not one of q8_0, q4_0");
  expect_refusal(generate({"--prompt=a", "--weights=q8_0"}), "rows are a multiple of 32");
}

TEST_F(Generate, RefusesBadRequests) {
  expect_refusal(generate({}), "give one of --prompt, --prompt-file and --prompts");
  expect_refusal(generate({"--prompt", ""}), "the prompt is empty");
  expect_refusal(generate({"--prompt", std::string(71, 'a')}),
                 "71 tokens, more than the model's context of 70");
  expect_refusal(generate({"--prompt=a", "--top-p=1.5"}), "--top-p is 1.5; use more than 0 and at most 1");
  expect_refusal(generate({"--prompt=a", "--chat"}), "has no chat template");
  for (const auto& [line, message] :
       {std::pair(R"({"text": "a"})", R"(:2: it has neither "prompt" nor)"),
        {R"({"prompt": "a", "max_tokens": 1, "n": 2})", "or add --ignore-key max_tokens,n"},
        {R"({"prompt": "a", "tokens": 1.5})", R"(:2: "tokens" is 1.5)"},
        {R"({"prompt": "a", "tokens": "3"})", "without quotes"},
        {R"({"prompt": "a", "temperature": Infinity})", "is 1e+308; use 0 (greedy) to"},
        {R"({"a": NaN, "b": NaN, ? "c": NaN})", "invalid JSON at byte 22 "},
        {R"({"prompt": "a")", "bad.jsonl:2: "}}) {
    const std::string file = run().scratch().write("bad.jsonl", std::string("{\"prompt\": \"a\"}\n") + line);
    expect_refusal(generate({"--prompts", file}), message);
  }
  const std::string huge = run().scratch().write("huge.jsonl", "");
  std::filesystem::resize_file(huge, 3UL << 29);
  expect_refusal(generate({"--prompts", huge}), "huge.jsonl");
  expect_refusal(
      run_lockstep({"generate", LOCKSTEP_SOURCE_DIR "/tests/data/transformers/qwen2", "--prompt=a"}),
      "has no tokenizer");
}

TEST_F(Generate, FollowsLatestAndKnowsOtherFilesFromDamage) {
  const Scratch& scratch = run().scratch();
  EXPECT_EQ(run_lockstep({"generate", scratch / "run/latest", "--prompt=a", "--tokens=5"}).out,
            generate({"--prompt=a", "--tokens=5"}).out);
  EXPECT_THAT(run_lockstep({"inspect", scratch / "run/latest"}).out, HasSubstr("All checksums match"));
  expect_refusal(run_lockstep({"generate", scratch / "tiny.ini", "--prompt=a"}),
                 "tiny.ini is not a checkpoint");
  expect_refusal(run_lockstep({"inspect", scratch / "tiny.ini"}), "tiny.ini is not a checkpoint");
}

TEST_F(Generate, ChatsInTheModelsFormat) {
  const Scratch& scratch = run().scratch();
  const Outcome prepared =
      run_lockstep({"prepare", scratch / "text.txt", "--output", scratch / "words", "--tokenizer",
                    (LOCKSTEP_SOURCE_DIR "/tests/data/tokenizers/qwen2")});
  ASSERT_EQ(prepared.status, 0) << prepared.err;
  const Outcome trained = run().train(
      "chat", {"--data.path=words", "--train.steps=2", "--model.family=llama", "--train.precision=bf16"});
  ASSERT_EQ(trained.status, 0) << trained.err;
  const auto reply = [&](std::vector<std::string> options) {
    options.insert(options.begin(),
                   {"generate", scratch / "chat", "--json", "--tokens=5", "--temperature=1"});
    const Outcome outcome = run_lockstep(options);
    EXPECT_THAT(outcome.err, HasSubstr("of bf16 weights"));
    return lines_of(outcome).at(0);
  };
  const json expected = reply(
      {"--prompt=<|im_start|>system\nBe<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"});
  EXPECT_EQ(reply({"--prompt=Hi", "--system=Be"}), expected);
  const std::string file =
      scratch.write("chat.jsonl", R"({"messages": [{"role": "user", "content": "Hi"}]})");
  EXPECT_EQ(reply({"--prompts", file, "--system=Be"}), expected);
  scratch.write("chat.jsonl", R"({"messages": [{"role": "assistant", "content": "", "prefix": true}]})");
  expect_refusal(run_lockstep({"generate", scratch / "chat", "--prompts", file}),
                 R"(a message has "prefix")");
}

// The recorded Llama, reading bytes, against what `tools/reference transformers` got from transformers.
class GenerationConfig : public Generate {
 protected:
  GenerationConfig() {
    std::filesystem::copy(recorded_model("llama"), model.path());
    for (const auto& [name, content] : text::open_tokenizer("bytes")->hugging_face_files())
      model.write(name, content);
  }

  Outcome generate_with(const json& settings, const Words& options, const std::string& file = kFile) const {
    std::filesystem::remove(model / kFile);
    json content = json::parse(read_file(recorded_model("llama") / file));
    content.update(settings);
    model.write(file, content.dump());
    return run_lockstep(Words{"generate", model.path(), "--precision=fp32", "--json"} + options);
  }

  static constexpr const char* kFile = "generation_config.json";
  Scratch model;
  json recorded = json::parse(read_file(recorded_model("generation.json")));
};

TEST_F(GenerationConfig, GivesTheTokensOfTransformers) {
  ASSERT_FALSE(recorded["greedy"].empty());
  for (const json& one : recorded["greedy"]) {
    const Outcome outcome = generate_with(one["settings"], {"--prompt", one["prompt"]}, one["file"]);
    EXPECT_EQ(lines_of(outcome).at(0)["ids"], one["ids"]) << one["settings"];
  }
}

TEST_F(GenerationConfig, DrawsWithTheProbabilitiesOfTransformers) {
  constexpr int kDraws = 3000;
  std::string prompts;
  for (int seed = 0; seed < kDraws; ++seed)
    prompts += json{{"prompt", recorded["prompt"]}, {"seed", seed}}.dump() + '\n';
  const Words options = {"--prompts", model.write("prompts.jsonl", prompts), "--tokens=1", "--batch=256"};
  ASSERT_FALSE(recorded["sampled"].empty());
  for (const json& one : recorded["sampled"]) {
    SCOPED_TRACE(one["settings"].dump());
    std::map<std::string, double> shares;
    for (const json& line : lines_of(generate_with(one["settings"], options)))
      shares[line["ids"][0].dump()] += 1.0 / kDraws;
    EXPECT_EQ(shares.size(), one["probabilities"].size());
    for (const auto& item : one["probabilities"].items()) {
      const double expected = item.value();
      EXPECT_NEAR(shares[item.key()], expected, 4 * std::sqrt(expected / kDraws)) << item.key();
    }
  }
}

// They are the model's own, whatever the rules do to its logits.
TEST_F(GenerationConfig, GivesTheLogprobsOfTransformers) {
  const json& one = recorded["logprobs"].at(0);
  const json reply =
      lines_of(generate_with(one["settings"], {"--prompt", recorded["prompt"], "--logprobs=3"})).at(0);
  ASSERT_EQ(reply["ids"], one["ids"]);
  for (std::size_t place = 0; place < one["ids"].size(); ++place) {
    EXPECT_NEAR(reply["logprobs"].at(place), one["logprobs"][place], 1e-4);
    const json& top = reply["top_logprobs"].at(place);
    ASSERT_EQ(top.size(), 3);
    for (int rank = 0; rank < 3; ++rank) {
      EXPECT_EQ(top[rank]["id"], one["top_ids"][place][rank]);
      EXPECT_NEAR(top[rank]["logprob"], one["top_logprobs"][place][rank], 1e-4);
    }
  }
}

TEST_F(GenerationConfig, GivesWayToTheCommandLine) {
  const json settings = {{"num_beams", 4}, {"max_length", 3}, {"top_p", 7}};
  const Words options = {"--prompt=abc", "--top-p=0.5"};
  expect_refusal(generate_with(settings, options),
                 R"(generation_config.json: generate does not support "num_beams" = 4)");
  expect_refusal(generate_with(settings, options + Words{"--ignore-key=num_beams"}),
                 R"("max_length" = 3; give --tokens)");
  const Outcome outcome = generate_with(settings, options + Words{"--ignore-key=num_beams", "--tokens=5"});
  EXPECT_EQ(lines_of(outcome).at(0)["ids"].size(), 5);
}

}  // namespace
}  // namespace lockstep::testing
