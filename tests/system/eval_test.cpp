// `lockstep eval` on a run's own validation, and on each document; and its files of rows.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "core/file.hpp"
#include "support/record_files.hpp"
#include "support/tiny_run.hpp"

namespace lockstep::testing {
namespace {

using nlohmann::json;
using ::testing::HasSubstr;

class Eval : public ::testing::Test {
 protected:
  Outcome lockstep(const Words& words, int ranks = 0) const {
    return run_lockstep(words, {.ranks = ranks, .directory = tiny_.scratch().path()});
  }
  json eval(const Words& words, int ranks = 0) const {
    const Outcome outcome = lockstep(Words{"eval", "--json"} + words, ranks);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return json::parse(outcome.out);
  }
  void expect_refusal(const Words& words, const std::string& message) const {
    const Outcome outcome = lockstep(words);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }
  void prepare(const std::string& name, const Rows& rows, const Words& options = {}) const {
    const std::string file = write_rows(tiny_.scratch(), name, rows, records::Container::json_lines);
    ASSERT_EQ(lockstep(Words{"prepare", file, "--output", name} + options).status, 0);
  }
  // Each third is too long for a sample.
  void prepare_examples() const {
    Rows rows;
    for (std::size_t at = 0; at < 60; ++at)
      rows.push_back(
          {{"prompt", "a run"}, {"response", std::string(at % 3 == 2 ? 90 : at % 20 + 1, 'a' + at % 7)}});
    prepare("examples", rows);
  }
  std::vector<json> documents() const {
    std::vector<json> rows;
    std::istringstream lines(read_file(tiny_.scratch() / "losses"));
    for (std::string line; std::getline(lines, line);) rows.push_back(json::parse(line));
    return rows;
  }

  TinyRun tiny_;
};

TEST_F(Eval, RepeatsTheValidationOfARun) {
  prepare_examples();
  Rows texts;
  for (std::size_t at = 0; at < 200; ++at) texts.push_back({{"text", std::string(90 + at, 'a' + at % 23)}});
  prepare("texts", texts);
  const Words megatron = {"--data.path=texts", "--data.order=megatron", "--data.reset_attention=true"};
  for (const auto& [dir, words] : std::vector<std::pair<std::string, Words>>{
           {"drawn", {"--train.precision=bf16"}},
           {"periodic", megatron},
           {"closing", megatron + Words{"--train.steps=5"}},
           {"cut", {"--data.path=examples", "--data.long_examples=cut"}}}) {
    ASSERT_EQ(tiny_.train(dir, words).status, 0);
    EXPECT_EQ(eval({dir}, dir == "cut" ? 2 : 0)["loss"].get<float>(),
              std::stof(tiny_.column(dir, "valid_loss").back()))
        << dir;
  }
  EXPECT_GT(eval({"cut", "--data=examples"})["tokens"],
            eval({"cut", "--data=examples", "--long-examples=drop"})["tokens"]);
  EXPECT_THAT(lockstep({"eval", "drawn", "--data=examples"}).err, HasSubstr("--long-examples drop"));

  texts.pop_back();
  for (const char* extension : {".bin", ".idx", ".json", ".sums"})
    std::filesystem::remove(tiny_.scratch() / (std::string("texts") + extension));
  EXPECT_THAT(lockstep({"eval", "closing"}).err, HasSubstr("Without the run's data, give --data"));
  prepare("texts", texts);
  EXPECT_THAT(lockstep({"eval", "closing"}).err, HasSubstr("has changed since it was saved; give --data"));
}

TEST_F(Eval, ScoresEachDocumentOnItsOwn) {
  ASSERT_EQ(tiny_.train("run").status, 0);
  // With its end, a text of n bytes has n targets.
  const Rows texts = {{{"text", "the queue ends"}},
                      {{"text", "a run"}},
                      {{"text", "the queue resumes"}},
                      {{"text", std::string(60, 'a') + std::string(80, ' ')}}};
  prepare("all", texts);
  const json total = eval({"run", "--data=all", "--per-document=losses"});
  const std::vector<json> rows = documents();
  ASSERT_EQ(rows.size(), texts.size());
  double sum = 0;
  for (std::size_t at = 0; at < texts.size(); ++at) {
    const std::string name = "one" + std::to_string(at);
    prepare(name, {texts[at]});
    const std::size_t tokens = texts[at]["text"].get<std::string>().size();
    const json alone =
        eval({"run", "--data", name, "--sequence", std::to_string(std::min<std::size_t>(tokens, 70))});
    EXPECT_EQ(rows[at]["document"], at);
    EXPECT_EQ(rows[at]["tokens"], tokens);
    EXPECT_NEAR(rows[at]["loss"].get<double>(), alone["loss"].get<double>(), 1e-5);
    sum += rows[at]["loss"].get<double>() * static_cast<double>(tokens);
  }
  EXPECT_NEAR(total["loss"].get<double>() * total["tokens"].get<double>(), sum, 1e-9);
  EXPECT_THAT(lockstep({"eval", "run", "--data=one0"}).err, HasSubstr("--sequence 14 would take it all"));

  // Of examples, those that fit have the mean that packing gives.
  prepare_examples();
  eval({"run", "--data=examples", "--per-document=losses", "--overwrite"}, 2);
  const json packed = eval({"run", "--data=examples", "--long-examples=drop"});
  sum = 0;
  for (const json& row : documents())
    sum += row["tokens"] < 70 ? row["loss"].get<double>() * row["tokens"].get<double>() : 0;
  EXPECT_NEAR(sum / packed["tokens"].get<double>(), packed["loss"].get<double>(), 1e-5);
}

TEST_F(Eval, ReplacesAFileOnlyWhenAskedAndOnlyWithAllItsRows) {
  ASSERT_EQ(tiny_.train("run").status, 0);
  prepare("all", {{{"text", "a run"}}});
  const Scratch& scratch = tiny_.scratch();
  scratch.write("exam.jsonl", R"({"context": "a", "choices": ["b", "c"], "answer": 0})");
  for (const auto& [source, rows] :
       {std::pair{"--data=all", "--per-document"}, {"--task=exam.jsonl", "--per-question"}}) {
    const Words command = {"eval", "run", source, rows};
    scratch.write("losses", "mine\n");
    expect_refusal(command + Words{"losses"}, "losses exists; choose another file, or pass --overwrite");
    expect_refusal(command + Words{"run", "--overwrite"}, "run is not a regular file");
    expect_refusal(command + Words{"losses", "--overwrite", "--sequence=71"}, "beyond the context");
    EXPECT_EQ(read_file(scratch / "losses"), "mine\n");
    EXPECT_FALSE(std::filesystem::exists(scratch / "losses.partial"));
    EXPECT_EQ(lockstep(command + Words{"losses", "--overwrite"}).status, 0);
    EXPECT_EQ(documents().size(), 1);
  }
}

TEST_F(Eval, NumbersDocumentsAsTheSourceDoesOrRefuses) {
  ASSERT_EQ(tiny_.train("run").status, 0);
  const Rows texts = {
      {{"text", ""}}, {{"text", "a run"}}, {{"text", ""}}, {{"text", "the queue"}}, {{"text", ""}}};
  const Words command = {"eval", "run", "--data=all", "--per-document=losses", "--overwrite"};
  prepare("all", texts);
  expect_refusal(command, "lacks 3 empty or bad records of its source");
  prepare("all", {texts[1], {{"text", true}}, texts[3]}, {"--keep-empty", "--skip-bad"});
  expect_refusal(command, "lacks 1 empty or bad record of its source");
  for (const auto& [table, status] :
       {std::pair{"text,id\na,1\n,\nb,3\n", 2}, {"text,id\na,1\n,2\nb,3\n", 0}}) {
    if (!has_arrow()) break;
    ASSERT_EQ(lockstep({"prepare", tiny_.scratch().write("table.csv", table), "--keep-empty", "--output=all"})
                  .status,
              0);
    EXPECT_EQ(lockstep(command).status, status) << table;
  }
  prepare("all", texts, {"--keep-empty"});
  EXPECT_EQ(lockstep(command).err, "");
  std::vector<int> tokens;
  for (const json& row : documents()) tokens.push_back(row["tokens"]);
  EXPECT_THAT(tokens, ::testing::ElementsAre(0, 5, 0, 9, 0));

  std::filesystem::remove(tiny_.scratch() / "all.json");
  const Outcome unknown = lockstep(command);
  EXPECT_EQ(unknown.status, 0);
  EXPECT_THAT(unknown.err, HasSubstr("does not say whether records were left out"));
}

TEST_F(Eval, GivesTasksAndDocumentsTheWholeContextOfARun) {
  ASSERT_EQ(tiny_.train("run", {"--model.sequence=12", "--model.max_positions=40"}).status, 0);
  Rows questions;
  for (const std::size_t length : {3, 30})
    questions.push_back({{"context", std::string(length, 'a')}, {"choices", {"b", "c"}}, {"answer", 0}});
  const Words task = {"run", "--task",
                      write_rows(tiny_.scratch(), "exam", questions, records::Container::json_lines)};
  EXPECT_EQ(eval(task)["questions_cut"], 0);
  const Outcome cut = lockstep(Words{"eval", "--json", "--sequence=12"} + task);
  EXPECT_EQ(json::parse(cut.out)["questions_cut"], 1);
  EXPECT_THAT(cut.err, HasSubstr("--sequence 31 would cut no question"));

  prepare("all", {{{"text", std::string(30, 'a')}}});
  EXPECT_EQ(eval({"run", "--data=all", "--per-document=losses"})["sequence"], 40);
  EXPECT_EQ(eval({"run", "--data=all"})["sequence"], 12);
}

}  // namespace
}  // namespace lockstep::testing
