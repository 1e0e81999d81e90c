#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "core/file.hpp"
#include "support/process.hpp"

namespace lockstep::testing {
namespace {

using namespace std::string_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;

TEST(PrepareCommand, WritesTheSameFilesOnAnyNumberOfRanks) {
  const Scratch scratch;
  scratch.write("a.txt", "hi");
  scratch.write("b.jsonl", "{\"body\": \"!\"}\n");
  for (const int ranks : {0, 3}) {
    const Outcome outcome = run_lockstep(
        {"prepare", "a.txt", "b.jsonl", "--json-key=body", "--output", "new/" + std::to_string(ranks)},
        {.ranks = ranks, .directory = scratch.path()});
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.out, HasSubstr("5 tokens in 2 documents"));
    EXPECT_EQ(outcome.out.find("Wrote"), outcome.out.rfind("Wrote"));
  }
  EXPECT_EQ(read_file(scratch / "new/0.bin"), "h\0i\0\0\1!\0\0\1"s);
  for (const std::string extension : {".bin", ".idx", ".json"}) {
    EXPECT_EQ(read_file(scratch / "new/3" + extension), read_file(scratch / "new/0" + extension));
  }
}

TEST(PrepareCommand, RanksAndThreadsShareLargeFilesWithoutChangingThem) {
  const Scratch scratch;
  std::string text;
  std::string chats;
  for (int line = 0; line < 150000; ++line) text += "{\"text\": \"ranks " + std::to_string(line) + " é\"}\n";
  for (int line = 0; line < 500; ++line) {
    chats +=
        R"({"prompt": "a", "response": ")" + std::to_string(line) + "\"}" + std::string(2000, ' ') + '\n';
  }
  std::string prose = text;
  std::erase(prose, '{');
  scratch.write("a.txt", prose);
  scratch.write("b.jsonl", text);
  scratch.write("c.jsonl", chats);
  const auto prepared = [&](std::vector<std::string> arguments, int ranks, int threads) {
    arguments.insert(arguments.end(),
                     {"-o", "corpus", "--tokenizer", LOCKSTEP_SOURCE_DIR "/tests/data/tokenizers/llama3"});
    const Outcome outcome =
        run_lockstep(arguments, {.ranks = ranks, .threads = threads, .directory = scratch.path()});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    std::string files;
    for (const std::string name : {"corpus.bin", "corpus.idx", "corpus.json", "corpus.mask", "corpus.sums"}) {
      if (std::filesystem::exists(scratch / name)) files += read_file(scratch / name);
    }
    return files;
  };
  // With nine threads, rank 0 keeps two for reading and writing.
  EXPECT_TRUE(prepared({"prepare", "a.txt", "b.jsonl"}, 3, 3) ==
              prepared({"prepare", "a.txt", "b.jsonl"}, 0, 1));
  EXPECT_TRUE(prepared({"prepare", "c.jsonl"}, 2, 1) == prepared({"prepare", "c.jsonl"}, 0, 2));
}

// What a user sees of a dataset as it comes, with a bad row in it.
TEST(PrepareCommand, TellsWhatItFound) {
  const Scratch scratch;
  scratch.write("a.json",
                R"([{"instruction": "Add.", "input": "1 2", "output": "3", "text": "Add. 3", "id": 1},
                              {"instruction": "Add."}])");
  const Outcome outcome =
      run_lockstep({"prepare", "a.json", "-o", "x", "--skip-bad"}, {.directory = scratch.path()});
  EXPECT_THAT(outcome.out, HasSubstr(R"(Records:  Alpaca (1)
Columns:  "input", "instruction", "output"
Not used: "id", "text"
)"));
  EXPECT_THAT(
      outcome.out,
      HasSubstr("  | Add.\n  | \n  | 1 2<|endoftext|>\n  | <|im_start|>assistant\n  | ⟦3<|endoftext|>⟧\n"));
  EXPECT_THAT(outcome.out, HasSubstr("Skipped 1 bad record."));
  EXPECT_THAT(outcome.err, ::testing::ContainsRegex("skipped a.json.* 2: the record has no \"response\""));
}

class PrepareShards : public ::testing::Test {
 protected:
  // Seven files of about one size, of which one has no text, and two have a bad row.
  void write_shards(bool are_chats) const {
    for (int shard = 0; shard < 7; ++shard) {
      std::string rows = shard % 3 == 2 ? "{}\n" : "";
      for (int row = 0; row < 300 + shard; ++row) {
        const std::string text = shard == 3 ? "" : std::to_string(row) + std::string(200, "abcdefg"[shard]);
        const std::string line = are_chats ? R"({"prompt": "a", "response": ")" + text + "\"}"
                                           : R"({"text": [")" + text + R"(", ")" + text.substr(0, 2) + "\"]}";
        rows += line + std::string(300 - line.size(), ' ') + '\n';
      }
      std::filesystem::create_directories(scratch / "shards");
      scratch.write("shards/part-" + std::to_string(shard), rows);
    }
  }

  Outcome prepare(int ranks, std::vector<std::string> options) const {
    options.insert(options.begin(), {"prepare", "shards", "-o", "out/corpus"});
    return run_lockstep(options, {.ranks = ranks, .directory = scratch.path()});
  }

  std::map<std::string, std::string> outputs() const {
    std::map<std::string, std::string> contents;
    for (const auto& file : std::filesystem::directory_iterator(scratch / "out"))
      contents[file.path()] = read_file(file);
    return contents;
  }

  Scratch scratch;
};

TEST_F(PrepareShards, EveryRankReadsItsOwnAndNothingChanges) {
  const auto report = [](const std::string& out) {
    return out.substr(out.find("Records"), out.find(".json in") - out.find("Records"));
  };
  for (const bool are_chats : {false, true}) {
    write_shards(are_chats);
    const Outcome alone = prepare(0, {"--skip-bad", "--keep-empty"});
    ASSERT_EQ(alone.status, 0) << alone.err;
    const auto expected = outputs();
    for (const auto& [ranks, readers] : {std::pair{2, 2}, {4, 4}, {5, 2}}) {
      const Outcome shared = prepare(ranks, {"--skip-bad", "--keep-empty"});
      EXPECT_THAT(shared.out, HasSubstr("read by " + std::to_string(readers) + " ranks"));
      EXPECT_EQ(report(shared.out), report(alone.out));
      EXPECT_THAT(shared.err,
                  ::testing::ContainsRegex("skipped shards/part-2:1: .*skipped shards/part-5:1: "));
      EXPECT_TRUE(outputs() == expected) << ranks;
    }
  }
}

TEST_F(PrepareShards, AnErrorOfAnyRankLosesNoEarlierDataset) {
  write_shards(false);
  ASSERT_EQ(prepare(2, {"--skip-bad"}).status, 0);
  const auto expected = outputs();
  std::filesystem::copy(scratch / "shards/part-1", scratch / "shards/part-2",
                        std::filesystem::copy_options::overwrite_existing);
  EXPECT_THAT(prepare(2, {}).err, HasSubstr("error: shards/part-5:1: "));
  scratch.write("shards/part-5", "\x1f\x8b\x08" + std::string(90000, '\0'));
  EXPECT_THAT(prepare(2, {"--skip-bad"}).err, HasSubstr("shards/part-5"));
  EXPECT_TRUE(outputs() == expected);
}

// As with data on one node's own disk: the second rank starts in another directory.
TEST_F(PrepareShards, OnlyTheFirstRankMustSeeThem) {
  write_shards(false);
  ASSERT_EQ(prepare(0, {"--skip-bad"}).status, 0);
  const auto expected = outputs();
  for (const bool sees_inputs : {false, true}) {
    const Scratch elsewhere;
    if (sees_inputs) std::filesystem::create_symlink(scratch / "shards", elsewhere / "shards");
    const std::string script = R"sh([ "${PMI_RANK:-$OMPI_COMM_WORLD_RANK}" = 0 ] || cd "$0"; exec "$@")sh";
    const Outcome outcome = Process({LOCKSTEP_MPIEXEC, "-n", "2", "sh", "-c", script, elsewhere.path(),
                                     LOCKSTEP_PROGRAM, "prepare", "shards", "-o", "out/corpus", "--skip-bad"},
                                    {.directory = scratch.path()})
                                .wait();
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.out, ::testing::Not(HasSubstr("read by")));
    EXPECT_TRUE(outputs() == expected);
  }
}

TEST(PrepareCommand, ABrokenLineIsReportedOnce) {
  const Scratch scratch;
  scratch.write("a.jsonl", "{\"text\": \"a\"}\n{\"text\"\n");
  const Outcome outcome =
      run_lockstep({"prepare", "a.jsonl", "--output", "corpus"}, {.ranks = 3, .directory = scratch.path()});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("a.jsonl:2:"));
  EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 1);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(scratch.path()), {}), 1);
}

// Its ids alone take more than the limit.
TEST(PrepareCommand, ARecordThatTheMemoryCannotHoldIsNamed) {
  const Scratch scratch;
  scratch.write("a.jsonl", R"({"text": ")" + std::string(150 << 20, 'a') + "\"}\n");
  const Outcome outcome = Process({"bash", "-c", R"(ulimit -d 600000; exec "$@")", "bash", LOCKSTEP_PROGRAM,
                                   "prepare", "a.jsonl", "-o", "x", "--skip-bad"},
                                  {.directory = scratch.path()})
                              .wait();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("a.jsonl"), HasSubstr("the memory is too small")));
}

TEST(PrepareCommand, NeedsOverwriteForFilesThatItDidNotWrite) {
  const Scratch scratch;
  scratch.write("a.txt", "hi");
  scratch.write("corpus.bin", "theirs");
  scratch.write("corpus.idx", "theirs");
  const Launch launch{.ranks = 2, .directory = scratch.path()};
  EXPECT_EQ(run_lockstep({"prepare", "a.txt", "-o", "corpus"}, launch).status, 2);
  EXPECT_EQ(read_file(scratch / "corpus.bin"), "theirs");
  EXPECT_EQ(run_lockstep({"prepare", "a.txt", "-o", "corpus", "--overwrite"}, launch).status, 0);
  EXPECT_EQ(read_file(scratch / "corpus.bin"), "h\0i\0\0\1"s);
}

TEST(PrepareCommand, ExplainsItsArguments) {
  EXPECT_THAT(run_lockstep({"prepare", "--help"}).out, HasSubstr("--json-key"));
  const Scratch scratch;
  scratch.write("a.txt", "hi");
  const std::string run = LOCKSTEP_SOURCE_DIR "/tests/data/format-1/run";
  const std::vector<std::pair<std::vector<std::string>, std::string>> mistakes = {
      {{"prepare", "a.txt"}, "--output"},
      {{"prepare", "-o", "x"}, "no input file"},
      {{"prepare", "a.txt", "b.txt", "-o", "x"}, "cannot open b.txt"},
      {{"prepare", "a.txt", "-o", "data/"}, "data/corpus"},
      {{"prepare", "a.txt", "-o", "a.txt/x"}, "cannot create"},
      {{"prepare", "a.txt", "-o", "x", "--format", "xml"}, "--format xml"},
      {{"prepare", "a.txt", "-o", "x", "--columns", "prompt"}, "FIELD=COLUMN"},
      {{"prepare", "a.txt", "-o", "x", "--tokenizer", "gpt2"}, "`gpt2`"},
      {{"prepare", "a.txt", "-o", "x", "--tokenizer", run}, "is a run; `lockstep export"}};
  for (const auto& [arguments, message] : mistakes) {
    const Outcome outcome = run_lockstep(arguments, {.directory = scratch.path()});
    EXPECT_EQ(outcome.status, 2) << message;
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }
}

}  // namespace
}  // namespace lockstep::testing
