// `lockstep eval` on a run's own validation, and on each document.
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
  void prepare(const std::string& name, const Rows& rows) const {
    const std::string file = write_rows(tiny_.scratch(), name, rows, records::Container::json_lines);
    ASSERT_EQ(lockstep({"prepare", file, "--output", name}).status, 0);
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
  eval({"run", "--data=examples", "--per-document=losses"}, 2);
  const json packed = eval({"run", "--data=examples", "--long-examples=drop"});
  sum = 0;
  for (const json& row : documents())
    sum += row["tokens"] < 70 ? row["loss"].get<double>() * row["tokens"].get<double>() : 0;
  EXPECT_NEAR(sum / packed["tokens"].get<double>(), packed["loss"].get<double>(), 1e-5);
}

}  // namespace
}  // namespace lockstep::testing
