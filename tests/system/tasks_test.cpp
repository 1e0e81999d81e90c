// Multiple choice: `lockstep eval --task` beside lm-evaluation-harness, and data.tasks.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <iomanip>
#include <nlohmann/json.hpp>
#include <sstream>

#include "core/file.hpp"
#include "support/model_files.hpp"
#include "support/record_files.hpp"
#include "support/tiny_run.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using nlohmann::ordered_json;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// As `tools/reference harness` wrote it.
std::string recorded_task(const std::string& name) {
  return fs::path(LOCKSTEP_SOURCE_DIR) / "tests/data/harness" / (name + ".jsonl");
}

Rows json_lines_of(const std::string& text) {
  Rows rows;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) rows.push_back(ordered_json::parse(line));
  return rows;
}

class Tasks : public ::testing::Test {
 protected:
  Tasks() {
    const fs::path data = fs::path(LOCKSTEP_SOURCE_DIR) / "tests/data";
    fs::copy(data / "harness/model", scratch_ / "model");
    fs::copy(data / "tokenizers/llama3", scratch_ / "model");
  }

  Outcome eval(const Words& words, int ranks = 0, const std::string& model = "model") const {
    return run_lockstep(
        Words{"eval", model, "--precision=fp32", "--json", "--per-question=rows", "--overwrite"} + words,
        {.ranks = ranks, .directory = scratch_.path()});
  }
  Rows rows() const { return json_lines_of(read_file(scratch_ / "rows")); }
  std::vector<ordered_json> logprobs(const Words& words) const {
    const Outcome outcome = eval(words);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    std::vector<ordered_json> values;
    for (const ordered_json& row : rows()) values.push_back({row["logprobs"], row["answer"]});
    return values;
  }
  static Rows questions(const std::string& task) { return json_lines_of(read_file(recorded_task(task))); }

  Scratch scratch_;
};

TEST_F(Tasks, HaveTheScoresOfTheHarness) {
  const Rows cases = questions("cases");
  ASSERT_EQ(cases.size(), 14);
  for (const ordered_json& expected : cases) {
    const std::string model = expected["model"], task = expected["task"];
    SCOPED_TRACE(fmt::format("{} on {}, {}-shot", model, task, expected["shots"].dump()));
    if (model != "model") {
      fs::copy(recorded_model(model), scratch_ / model);
      for (const auto& [name, content] : text::open_tokenizer("bytes")->hugging_face_files())
        scratch_.write(fmt::format("{}/{}", model, name), content);
    }
    Words words = {"--task", recorded_task(task), "--shots", expected["shots"].dump()};
    if (expected["has_examples"]) words = words + Words{"--examples", recorded_task(task + "-examples")};
    const Outcome outcome = eval(words, 0, model);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(outcome.err.find("of the 5 questions") != std::string::npos, model != "model") << outcome.err;
    const ordered_json score = ordered_json::parse(outcome.out);
    EXPECT_EQ(score["questions_cut"] > 0, model != "model");
    for (const auto& [name, value] : expected.items()) {
      if (!name.starts_with("accuracy")) continue;
      EXPECT_NEAR(score.at(name).get<double>(), value.get<double>(), 1e-12) << name;
    }
    const Rows found = rows();
    ASSERT_EQ(found.size(), expected["logprobs"].size());
    EXPECT_EQ(score["questions"], found.size());
    for (std::size_t at = 0; at < found.size(); ++at) {
      EXPECT_THAT(found[at]["logprobs"].get<std::vector<double>>(),
                  ::testing::Pointwise(::testing::DoubleNear(1e-3),
                                       expected["logprobs"][at].get<std::vector<double>>()))
          << "question " << at;
    }
  }
}

TEST_F(Tasks, AreReadFromAnyContainer) {
  Words all, plain;
  for (const std::string task : {"own", "hellaswag", "arc", "piqa", "mmlu"}) {
    for (const records::Container container : row_containers()) {
      all.push_back("--task=" +
                    write_rows(scratch_, task + std::to_string(all.size()), questions(task), container));
      plain.push_back("--task=" + recorded_task(task));
    }
  }
  EXPECT_EQ(logprobs(all), logprobs(plain));
}

TEST_F(Tasks, AreReadFromTheOriginalFiles) {
  std::string arc, piqa, labels;
  for (const ordered_json& row : questions("arc")) {
    ordered_json choices;
    for (std::size_t at = 0; at < row["choices"]["text"].size(); ++at)
      choices.push_back({{"text", row["choices"]["text"][at]}, {"label", row["choices"]["label"][at]}});
    const ordered_json question = {{"stem", row["question"]}, {"choices", choices}};
    arc += ordered_json{{"question", question}, {"answerKey", row["answerKey"]}}.dump() + '\n';
  }
  for (ordered_json row : questions("piqa")) {
    labels += row["label"].dump() + (labels.empty() ? ".0\n" : "\n");  // as pandas may save it
    row.erase("label");
    piqa += row.dump() + '\n';
  }
  scratch_.write("valid-labels.lst", labels);
  EXPECT_EQ(
      logprobs({"--task", scratch_.write("arc.jsonl", arc), "--task", scratch_.write("valid.jsonl", piqa)}),
      logprobs({"--task", recorded_task("arc"), "--task", recorded_task("piqa")}));
  scratch_.write("valid-labels.lst", labels + "1\n");
  EXPECT_THAT(eval({"--task=valid.jsonl"}).err, HasSubstr("valid-labels.lst has more labels than"));

  if (!has_arrow()) return;
  for (const auto& [split, task] : {std::pair{"test", "mmlu"}, {"dev", "mmlu-examples"}}) {
    std::map<std::string, std::string> files;
    for (const ordered_json& row : questions(task)) {
      std::ostringstream line;
      line << std::quoted(row["question"].get<std::string>(), '"', '"');
      for (const ordered_json& choice : row["choices"])
        line << ',' << std::quoted(choice.get<std::string>(), '"', '"');
      files[row["subject"].get<std::string>()] +=
          fmt::format("{},{}\n", line.str(), "ABCD"[row["answer"].get<int>()]);
    }
    fs::create_directory(scratch_ / split);
    for (const auto& [subject, content] : files)
      scratch_.write(fmt::format("{0}/{1}_{0}.csv", split, subject), content);
  }
  EXPECT_EQ(
      logprobs({"--shots=3", "--task=test", "--examples=dev"}),
      logprobs({"--shots=3", "--task", recorded_task("mmlu"), "--examples", recorded_task("mmlu-examples")}));
  EXPECT_EQ(rows().back()["subject"], "world_religions");
}

TEST_F(Tasks, HaveTheSameBitsOnAnyRanks) {
  const Words words = {"--shots=7", "--task", recorded_task("piqa-examples"), "--task", recorded_task("own")};
  const std::string alone = eval(words).out;
  const Rows expected = rows();
  ASSERT_EQ(expected.size(), 38);
  EXPECT_EQ(eval(words + Words{"--shard"}, 3).out, alone);
  EXPECT_EQ(rows(), expected);
}

TEST_F(Tasks, RefuseBadInputWithItsPlaceAndARemedy) {
  const std::string good = R"({"context": "a", "choices": ["b", "c"], "answer": 0})"
                           "\n";
  struct Case {
    std::string second_line, message;
    Words words;
  };
  for (const auto& [line, message, words] : std::vector<Case>{
           {R"({"context": "a", "choices": ["b", "c"], "answer": 2})",
            R"(t.jsonl:2: "answer" is "2"; give the right choice's number, from 0 to 1)"},
           {R"({"context": "a", "choices": ["b"], "answer": 0})",
            "t.jsonl:2: it has 1 choice; give two or more"},
           {R"({"context": "a", "choices": ["b", []], "answer": 0})", "holds a JSON array; make it a string"},
           {R"({"context": "a", "answer": 0})", R"(t.jsonl:2: "choices" is missing; add it)"},
           {R"({"context": "a", "question": "b"})", R"(has both "context" and "question")"},
           {R"({"text": "a"})", "t.jsonl:2: it is no question of HellaSwag, ARC, PIQA or MMLU; write it as"},
           {"[1]", "t.jsonl:2: it is no question"},
           {"{", "; mend it"},
           {R"({"goal": "a", "sol1": "b", "sol2": "c", "label": -1})",
            "take a split whose answers are published"},
           {R"({"goal": "a", "sol1": "b", "sol2": "c"})", "none in t-labels.lst; copy that file"},
           {R"({"question": "a", "choices": {"text": ["b", "c"], "label": ["A", "B"]}, "answerKey": "1"})",
            "give one of A, B"},
           {R"({"question": "a", "choices": ["b", "c"], "answer": 0})", "MMLU's questions have four choices"},
           {good, "t.jsonl has 0 examples for t.jsonl:1; use fewer shots", {"--shots=1"}},
           {R"({"context": "a", "choices": ["b", "1 2 3 4"], "answer": 0})",
            "and the sequence only 3",
            {"--sequence=3"}},
           {"", "--examples needs --shots", {"--examples=t.jsonl"}},
           {"", "give either --task or --data", {"--data=corpus"}},
           {"", "rows is being read", {"--task=rows"}}}) {
    scratch_.write("t.jsonl", good + line);
    scratch_.write("rows", good);
    const Outcome outcome = eval(Words{"--task=t.jsonl"} + words);
    EXPECT_EQ(outcome.status, 2) << line;
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }
}

class TasksInTraining : public ::testing::Test {
 protected:
  // The answers are of the training's words, so that the scores move.
  TasksInTraining() {
    const Words words = {"the", "queue", "ends", "a", "run", "that", "resumes", "zq", "xkj", "QQQQ", "#"};
    Rows rows;
    for (std::size_t at = 0; at < 150; ++at) {
      rows.push_back({{"context", words[at % 7] + " " + words[at / 7 % 7]},
                      {"choices", {words[at % 11], words[(at / 11 + at + 1) % 11], words[at % 5] + " a"}},
                      {"answer", at % 3}});
    }
    write_rows(tiny_.scratch(), "quiz", rows, records::Container::json_lines);
  }

  std::string train(const std::string& dir, const Words& words, int ranks = 0) const {
    const Outcome outcome = tiny_.train(dir, words, {.ranks = ranks});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.out;
  }
  void expect_scores_of_eval(const std::string& dir) const {
    const ordered_json score = ordered_json::parse(
        run_lockstep({"eval", dir, "--task=quiz.jsonl", "--json"}, {.directory = tiny_.scratch().path()})
            .out);
    for (const std::string name : {"accuracy", "accuracy_norm"})
      EXPECT_EQ(std::stod(tiny_.column(dir, "quiz/" + name).back()), score[name].get<double>()) << dir;
  }

  TinyRun tiny_;
  const Words quiz_ = {"--data.tasks=quiz.jsonl"};
};

TEST_F(TasksInTraining, ChangeNoBitAndSurviveAChangedList) {
  train("plain", {});
  EXPECT_THAT(train("scored", quiz_),
              ::testing::ContainsRegex("task quiz: accuracy 0.[0-9]+, accuracy_norm 0.[0-9]+ after step 2"));
  EXPECT_EQ(tiny_.difference("plain", "scored"), "");
  expect_scores_of_eval("scored");
  const Words scores = tiny_.column("scored", "quiz/accuracy_norm");

  train("changed", {"--run.stop_after=1"});
  train("changed", quiz_ + Words{"--run.stop_after=3"});
  train("changed", {"--data.tasks=other=quiz.jsonl", "--run.stop_after=5"}, 2);
  train("changed", {"--data.tasks=other=quiz.jsonl, quiz.jsonl"});
  EXPECT_EQ(tiny_.difference("plain", "changed"), "");
  EXPECT_THAT(tiny_.column("changed", "quiz/accuracy_norm"),
              ElementsAre("", scores[1], "", "", "", scores[5]));
  EXPECT_THAT(tiny_.column("changed", "other/accuracy_norm"),
              ElementsAre("", "", "", scores[3], "", scores[5]));
}

TEST_F(TasksInTraining, AreScoredOnEveryLayout) {
  for (const auto& [dir, ranks, words] : std::vector<std::tuple<std::string, int, Words>>{
           {"offload", 3, {"--zero.stage=3", "--zero.offload=nvme", "--zero.offload_path=."}},
           {"tensor", 3, {"--parallel.tensor=3"}},
           {"pipeline", 4, {"--parallel.pipeline=2", "--data.split=1,0,0"}},
           {"lora",
            0,
            {"--lora.rank=2", "--model.from=tensor", "--train.recompute=full", "--gpu=rehearse"}}}) {
    const std::string log = train(dir, quiz_ + words + Words{"--train.steps=2"}, ranks);
    EXPECT_EQ(log.find("accuracy_norm") < log.find("step 1/2"), dir == "lora") << log;
    expect_scores_of_eval(dir);
  }
}

TEST_F(TasksInTraining, AreScoredBesideDpo) {
  const Rows pairs(40, {{"prompt", "the queue"}, {"chosen", " ends"}, {"rejected", " a run"}});
  const std::string file = write_rows(tiny_.scratch(), "pairs", pairs, records::Container::json_lines);
  ASSERT_EQ(run_lockstep({"prepare", file, "--output", tiny_.scratch() / "pairs"}).status, 0);
  train("base", {"--train.steps=1"});
  train("dpo",
        quiz_ + Words{"--train.objective=dpo", "--data.path=pairs", "--model.from=base", "--train.steps=2"});
  expect_scores_of_eval("dpo");
}

TEST_F(TasksInTraining, AreCheckedBeforeTheRunBegins) {
  for (const auto& [words, message] : std::vector<std::pair<Words, std::string>>{
           {{"--data.tasks=quiz.jsonl,./quiz.jsonl"},
            "has two tasks called quiz; name one, as in other=./quiz.jsonl"},
           {{"--data.tasks=text.txt"}, "cannot be scored: text.txt is plain text"},
           {quiz_ + Words{"--train.eval_every=0"}, "would never be scored"},
           {quiz_ + Words{"--data.task_examples=quiz.jsonl"}, "needs data.task_shots"}}) {
    for (const std::string command : {"train", "plan"}) {
      const Outcome outcome = run_lockstep(Words{command, "tiny.ini", "--run.dir=run"} + words,
                                           {.directory = tiny_.scratch().path()});
      EXPECT_EQ(outcome.status, 2);
      EXPECT_THAT(outcome.err, AllOf(HasSubstr("data.task"), HasSubstr(message)));
    }
  }
  EXPECT_FALSE(fs::exists(tiny_.scratch() / "run"));
}

}  // namespace
}  // namespace lockstep::testing
