#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>

#include "core/file.hpp"
#include "support/process.hpp"

namespace lockstep::testing {
namespace {

using namespace std::string_literals;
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
    EXPECT_EQ(std::ranges::count(outcome.out, '\n'), 1);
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
  scratch.write("a.txt", "plain " + text);
  scratch.write("b.jsonl", text);
  scratch.write("c.jsonl", chats);
  const auto prepared = [&](std::vector<std::string> arguments, int ranks, int threads) {
    arguments.insert(arguments.end(),
                     {"-o", "corpus", "--tokenizer", LOCKSTEP_SOURCE_DIR "/tests/data/tokenizers/llama3"});
    const Outcome outcome =
        run_lockstep(arguments, {.ranks = ranks, .threads = threads, .directory = scratch.path()});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    std::string files;
    for (const std::string name : {"corpus.bin", "corpus.idx", "corpus.json", "corpus.mask"}) {
      if (std::filesystem::exists(scratch / name)) files += read_file(scratch / name);
    }
    return files;
  };
  // With nine threads, rank 0 keeps two for reading and writing.
  EXPECT_TRUE(prepared({"prepare", "a.txt", "b.jsonl"}, 3, 3) ==
              prepared({"prepare", "a.txt", "b.jsonl"}, 0, 1));
  EXPECT_TRUE(prepared({"prepare", "c.jsonl"}, 2, 1) == prepared({"prepare", "c.jsonl"}, 0, 2));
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
      {{"prepare", "a.txt", "b.txt", "-o", "x"}, "cannot read b.txt"},
      {{"prepare", "a.txt", "-o", "data/"}, "data/corpus"},
      {{"prepare", "a.txt", "-o", "a.txt/x"}, "cannot create"},
      {{"prepare", "a.txt", "-o", "x", "--format", "csv"}, "--format csv"},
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
