// `generate --prompts`: its rows, its teams of ranks, and --output.

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <iterator>
#include <nlohmann/json.hpp>
#include <random>
#include <sstream>

#include "core/file.hpp"
#include "support/endless_run.hpp"
#include "support/model_files.hpp"
#include "support/record_files.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::testing {
namespace {

using nlohmann::json;
using ::testing::HasSubstr;

// The recorded Llama, reading bytes, with a context of 100 tokens and 4 heads.
class GenerateJob : public ::testing::Test {
 protected:
  GenerateJob() {
    std::filesystem::copy(recorded_model("llama"), scratch_ / "model");
    for (const auto& [name, content] : text::open_tokenizer("bytes")->hugging_face_files())
      scratch_.write("model/" + name, content);
    patch_json(scratch_ / "model/config.json", R"({"max_position_embeddings": 100})");
  }

  // A third begin alike, and some are too long.
  void write_prompts(int count) const {
    std::mt19937 random(1);
    std::string lines;
    for (int id = 0; id < count; ++id) {
      const std::string prompt = (id % 3 == 0 ? "Answer as in these examples. " : "") +
                                 std::to_string(random()).substr(random() % 6) +
                                 std::string(id % 997 == 5 ? 100 : 0, '.');
      lines +=
          json{{"id", id}, {"prompt", prompt}, {"tokens", 1 + random() % 40}, {"part", id % 7}}.dump() + '\n';
    }
    scratch_.write("prompts", lines);
  }

  // Each rank notes its process id.
  Process start(const Words& options, int ranks = 0, int threads = 1) const {
    scratch_.write("ranks", "");
    return {Words{"sh", "-c", R"(echo $$ >>ranks && exec "$@")", "sh", LOCKSTEP_PROGRAM, "generate", "model",
                  "--prompts=prompts"} +
                options,
            {.ranks = ranks, .threads = threads, .directory = scratch_.path()}};
  }
  Outcome run(const Words& options, int ranks = 0, int threads = 1) const {
    Outcome outcome = start(options, ranks, threads).wait();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome;
  }
  void expect_refused(const Words& options, const std::string& message) const {
    const std::string before = file("out");
    const Outcome outcome = start(options).wait();
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(message));
    EXPECT_EQ(file("out"), before);
  }

  std::vector<pid_t> processes() const {
    std::istringstream ids(file("ranks"));
    return {std::istream_iterator<pid_t>(ids), {}};
  }
  std::string file(const std::string& name) const {
    return std::filesystem::exists(scratch_ / name) ? read_file(scratch_ / name) : "";
  }
  std::string status() const { return file("out.progress/status"); }
  static std::vector<json> rows_in(const std::string& text) {
    std::istringstream lines(text);
    std::vector<json> rows;
    for (std::string line; std::getline(lines, line);) rows.push_back(json::parse(line));
    return rows;
  }

  Scratch scratch_;
};

TEST_F(GenerateJob, KilledFiveTimesOnChangingRanksGivesTheBytesOfAnUnbrokenOne) {
  write_prompts(10'000);
  const Words options = {"--temperature=1", "--logprobs=1"};
  const std::string unbroken = run(options).out;
  ASSERT_EQ(std::ranges::count(unbroken, '\n'), 10'000);

  const std::vector<std::pair<int, Words>> layouts = {{2, {"--batch=7"}},
                                                      {0, {"--batch=64"}},
                                                      {3, {}},
                                                      {2, {"--tensor-parallel=2", "--batch=256"}},
                                                      {4, {"--batch=100"}}};
  for (const auto& [ranks, layout] : layouts) {
    const std::size_t goal = std::min(file("out").size() + unbroken.size() / 25, unbroken.size());
    Process job = start(options + layout + Words{"--output=out"}, ranks);
    await("more rows", [&] {
      std::error_code missing;
      const auto size = std::filesystem::file_size(scratch_ / "out", missing);
      return !missing && size >= goal;
    });
    if (status() != "finished\n") {
      for (const pid_t rank : processes()) ::kill(rank, SIGKILL);
    }
    EXPECT_NE(job.wait().status, 2);
    ASSERT_TRUE(unbroken.starts_with(file("out")));
    fmt::print("killed after {} rows\n", std::ranges::count(file("out"), '\n'));
  }
  EXPECT_THAT(run(options + Words{"--output=out"}, 2).err,
              HasSubstr("Finished: out has all 10000 rows, 11 of them with an"));
  EXPECT_TRUE(file("out") == unbroken);
  EXPECT_EQ(status(), "finished\n");
}

TEST_F(GenerateJob, TeamsOfAnySizeGiveTheSameRows) {
  write_prompts(30);
  const Words options = {"--samples=3", "--logprobs=2", "--batch=4"};
  const std::string alone = run({"--samples=3", "--logprobs=2", "--batch=1"}).out;
  EXPECT_EQ(run(options, 0, /*threads=*/3).out, alone);
  const Outcome three = run(options, 3);
  EXPECT_EQ(three.out, alone);
  EXPECT_THAT(three.err, HasSubstr("of 3 ranks, which divide the prompts."));
  const Outcome pairs = run(options + Words{"--tensor-parallel=2"}, 4);
  EXPECT_EQ(pairs.out, alone);
  EXPECT_THAT(pairs.err, HasSubstr("which divide the prompts among 2 teams."));
  EXPECT_EQ(run(options + Words{"--gpu=rehearse"}, 2).out, run(options + Words{"--gpu=rehearse"}).out);
  expect_refused({"--tensor-parallel=2"}, "use a divisor of the job's 1 rank");

  // Ranks that would have no prompt split the layers, among 4 at most.
  write_prompts(1);
  EXPECT_THAT(run(options, 2).err, HasSubstr("of the first of 2 ranks."));
  EXPECT_TRUE(alone.starts_with(run(options, 5).out));
}

TEST_F(GenerateJob, GoesOnFromAnyPartOfItsFile) {
  write_prompts(20);
  const Words options = {"--samples=3", "--output=out"};
  run(options);
  const std::string whole = file("out");
  const std::size_t fourth_end = whole.find('\n', whole.find(R"("id": 1,)")) + 1;
  for (const std::string& left : {whole.substr(0, fourth_end), whole.substr(0, fourth_end + 9),
                                  whole.substr(0, fourth_end + 9) + std::string(500, '\0') + "}\n"}) {
    scratch_.write("out", left);
    EXPECT_THAT(run(options).err, HasSubstr("Resuming after row 4 of 60."));
    EXPECT_EQ(file("out"), whole);
  }
  EXPECT_EQ(run(options).err, "Finished: out has all 60 rows, 3 of them with an \"error\".\n");
}

TEST_F(GenerateJob, AnEmptyPromptSpoilsOnlyItsRow) {
  const Rows prompts = {{{"id", "a"}, {"question", "Hi"}},
                        {{"id", "b"}, {"question", ""}},
                        {{"id", "c"}, {"question", nullptr}},
                        {{"id", "d"}, {"question", "Bye"}}};
  for (const records::Container container : row_containers()) {
    const std::string path = write_rows(scratch_, "questions", prompts, container);
    const Outcome outcome = run_lockstep({"generate", scratch_ / "model", "--prompts", path, "--tokens=1",
                                          "--columns=prompt=question", "--keep-key=prompt"});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.err, ::testing::ContainsRegex("2 prompts will get an .*the prompt is empty"));
    const std::vector<json> rows = rows_in(outcome.out);
    ASSERT_EQ(rows.size(), 4);
    for (std::size_t at = 0; at < 4; ++at)
      EXPECT_EQ(rows[at]["ending"] == "error", at == 1 || at == 2) << path;
    EXPECT_EQ(rows[3]["question"], "Bye");
    EXPECT_EQ(run_lockstep({"generate", scratch_ / "model", "--prompts", path}).status, 2) << path;
  }
}

TEST_F(GenerateJob, NamesAMappedColumnThatNoRecordHas) {
  scratch_.write("prompts", R"({"prompt": "a"}
      {"prompt": "b", "question": "c"})");
  EXPECT_EQ(rows_in(run({"--columns=prompt=question", "--tokens=1"}).out).size(), 2);
  expect_refused({"--columns=prompt=questoin"},
                 R"(names "questoin", which prompts does not have; choose among "prompt", "question")");
}

TEST_F(GenerateJob, AFullDiskFailsItAndLosesNoRow) {
  write_prompts(20);
  const Words options = {"--logprobs=100", "--samples=10"};
  const std::string whole = run(options).out;
  const Words limited = {"prlimit",        fmt::format("--fsize={}", whole.size() - 9),
                         LOCKSTEP_PROGRAM, "generate",
                         "model",          "--prompts=prompts",
                         "--output=out"};
  const Outcome outcome = Process(limited + options, {.directory = scratch_.path()}).wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("/out: File too large"));
  EXPECT_EQ(status(), "failed\n");
  EXPECT_THAT(run(options + Words{"--output=out"}).err, HasSubstr("out is torn after 199 rows"));
  EXPECT_TRUE(file("out") == whole);
}

TEST_F(GenerateJob, NeverMixesOrOverwrites) {
  write_prompts(5);
  const Words options = {"--output=out", "--top-p=0.9"};
  scratch_.write("out", "mine\n");
  expect_refused(options, "out exists, and without out.progress/identity.json no job can resume it");
  EXPECT_FALSE(std::filesystem::exists(scratch_ / "out.progress"));
  expect_refused({"--output=model"}, "is not a regular file");
  expect_refused({"--output=out.jsonl.gz"}, "it gets plain JSON Lines");
  std::filesystem::remove(scratch_ / "out");
  run(options);
  const std::string whole = file("out");

  for (const auto& [changed, message] :
       {std::pair{whole + "mine\n", "out:6: this line is not what the job wrote"},
        {whole + "{mine", "out:6: "},
        {" " + whole, "out:1: "},
        {"mine", "out:1: "}}) {
    scratch_.write("out", changed);
    expect_refused(options, message);
  }
  scratch_.write("out", whole.substr(0, whole.find('\n') + 1));
  expect_refused({"--output=out"}, "out was begun with --top-p 0.9; repeat the command");
  expect_refused(options + Words{"--logprobs=0"}, "begun without --logprobs;");
  expect_refused(options + Words{"--precision=fp32"}, R"(begun with --precision "bf16";)");

  const auto with_other = [&](const std::string& name, const std::string& content,
                              const std::string& message) {
    const std::string before = file(name);
    scratch_.write(name, content);
    expect_refused(options, message);
    scratch_.write(name, before);
  };
  with_other("prompts", file("prompts") + R"({"prompt": "a"})", "begun with other prompts;");
  with_other("model/generation_config.json", R"({"top_k": 3})", "another generation_config.json;");
  json config = json::parse(file("model/config.json"));
  config["rms_norm_eps"] = 0.1;
  with_other("model/config.json", config.dump(), "begun with another model;");
  const std::string shard = "model/model-00003-of-00003.safetensors";
  std::string weights = read_file(scratch_ / shard);
  weights.end()[-2] ^= 1;
  with_other(shard, weights, "begun with another model;");
  run(options + Words{"--batch=2"});
  EXPECT_EQ(file("out"), whole);

  std::filesystem::remove(scratch_ / "out");
  run({"--output=out", "--seed=1"});
  EXPECT_EQ(file("out"), run({"--seed=1"}).out);
}

TEST_F(GenerateJob, PausesBeforeTheWallTimeAndStopsWhenAsked) {
  scratch_.write("prompts", R"({"prompt": "a"}
      {"prompt": "b"}
      {"prompt": "c"})");
  const Words options = {"--tokens=1", "--batch=2", "--output=out"};
  EXPECT_THAT(run(options + Words{"--walltime=0.001s"}).err,
              HasSubstr("Paused after row 2 of 3: the job's time is nearly up."));
  EXPECT_EQ(status(), "paused\n");
  scratch_.write("out.progress/STOP", "");
  EXPECT_THAT(run(options).err, HasSubstr("Stopped after row 2 of 3"));
  EXPECT_EQ(status(), "stopped\n");
  std::filesystem::remove(scratch_ / "out.progress/STOP");
  run(options);
  EXPECT_EQ(file("out"), run({"--tokens=1"}).out);
}

TEST_F(GenerateJob, ASignalToAnyRankPausesAndASecondJobIsRefused) {
  patch_json(scratch_ / "model/config.json", R"({"max_position_embeddings": 300000})");
  scratch_.write("prompts", R"({"prompt": "a", "tokens": 1}
      {"prompt": "for hours"}
      {"prompt": "and hours"})");
  const Words options = {"--tokens=300000", "--ignore-eos", "--batch=1", "--output=out"};
  for (const int victim : {0, 1, 2, 3}) {
    std::filesystem::remove(scratch_ / "out");
    Process job = start(options + Words{"--tensor-parallel=2"}, 4);
    await("the first row", [&] { return !file("out").empty(); });
    const pid_t rank = processes().at(victim);
    if (victim == 0) expect_refused(options, "out is in use by another job (process ");
    ::kill(rank, SIGUSR1);
    const Outcome outcome = job.wait();
    EXPECT_EQ(outcome.status, 0);
    EXPECT_THAT(outcome.err, ::testing::ContainsRegex("Paused after row 1 of 3: rank . received SIGUSR1"));
    EXPECT_EQ(status(), "paused\n");
  }
}

TEST_F(GenerateJob, ComputesABeginningOnceForAllPromptsAndSamples) {
  const std::string beginning(70, '-');
  std::string lines;
  for (const char* ending : {"ab", "cd", "ef"}) lines += json{{"prompt", beginning + ending}}.dump() + '\n';
  scratch_.write("prompts", lines);
  const Outcome outcome = run({"--samples=4", "--tokens=8", "--ignore-eos"});
  // Each further sample needs the logits of its prompt's last token.
  EXPECT_THAT(outcome.err, HasSubstr(fmt::format("Prompt: {} tokens at", 70 + 3 * 2 + 3 * 3)));

  const std::vector<json> rows = rows_in(outcome.out);
  ASSERT_EQ(rows.size(), 12);
  EXPECT_EQ(rows[6]["sample"], 2);
  EXPECT_NE(rows[6]["ids"], rows[7]["ids"]);
  const Words single = {"generate", scratch_ / "model", "--prompt=" + beginning + "cd", "--tokens=8",
                        "--ignore-eos"};
  EXPECT_EQ(rows_in(run_lockstep(single + Words{"--samples=3", "--batch=2"}).out),
            std::vector(rows.begin() + 4, rows.begin() + 7));
  EXPECT_EQ(rows_in(run_lockstep(single + Words{"--temperature=1", "--json"}).out).at(0)["ids"],
            rows[4]["ids"]);
}

TEST_F(GenerateJob, PassesColumnsOnAndFailsALongPromptInItsRow) {
  scratch_.write(
      "prompts",
      fmt::format(R"({{"topic": {{"a": [1]}}, "prompt": "a", "text": "t", "gone": 1, "step": 2, "id": 7}}
      {{"prompt": "{}", "label": null, "max_tokens": null}})",
                  std::string(101, 'a')));
  expect_refused({}, R"(prompts:1: it has "step", which generate does not read)");
  const Outcome outcome = run({"--tokens=1", "--ignore-key=gone", "--keep-key=step"});
  EXPECT_THAT(outcome.out, ::testing::StartsWith(
                               R"({"id": 7, "topic": {"a":[1]}, "input_text": "t", "step": 2, "text": )"));
  EXPECT_THAT(
      outcome.out,
      ::testing::EndsWith(
          R"({"label": null, "text": "", "ending": "error", "prompt_tokens": 101, "ids": [], "error": )"
          R"("the prompt has 101 tokens, more than the model's context of 100; shorten it"})"
          "\n"));
  EXPECT_THAT(outcome.err,
              HasSubstr(R"(1 prompt will get an "error" in place of a reply, beginning with prompts:2)"));
  for (const char* key : {"temprature", "Top-P", "toekns", "stops", "max_new_tokens", "system", "tools"}) {
    scratch_.write("prompts", json{{"prompt", "a"}, {key, 1}}.dump());
    expect_refused({}, fmt::format("--ignore-key {}", key));
  }
}

TEST_F(GenerateJob, ReadsTablesAndPipes) {
  const std::string lines = R"({"question": "a, b", "Tokens": 2, "note": "x"}
      {"question": "c", "Tokens": null, "note": ""})";
  scratch_.write("prompts", lines);
  const Words options = {"--columns=prompt=question", "--tokens=3", "--keep-key=question"};
  const std::string expected = run(options).out;
  EXPECT_THAT(expected, ::testing::StartsWith(R"({"question": "a, b", "note": "x", "text": )"));
  const Words piped = {"sh",       "-c",    R"(cat prompts | "$@")", "sh", LOCKSTEP_PROGRAM,
                       "generate", "model", "--prompts=/dev/stdin"};
  EXPECT_EQ(Process(piped + options, {.directory = scratch_.path()}).wait().out, expected);
  Rows rows;
  std::istringstream text(lines);
  for (std::string line; std::getline(text, line);) rows.push_back(nlohmann::ordered_json::parse(line));
  rows.back().erase("Tokens");
  for (const records::Container container : row_containers()) {
    scratch_.write("prompts", rows_as(rows, container));
    EXPECT_EQ(run(options, 2).out, expected) << records::name_of(container);
  }
  scratch_.write("prompts", compressed(lines, "gzip"));
  EXPECT_EQ(run(options).out, expected);
  scratch_.write("prompts", "What is it?\n");
  expect_refused(options, "prompts:1: it is not JSON");
}

}  // namespace
}  // namespace lockstep::testing
