#include "prepare/prepare.hpp"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <map>
#include <numeric>
#include <random>

#include "core/error.hpp"
#include "core/file.hpp"
#include "data/tokens/dataset.hpp"
#include "prepare/groups.hpp"
#include "support/record_files.hpp"
#include "support/scratch.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::prepare {
namespace {

using namespace std::string_literals;
using data::Dataset;
using records::Container;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;

constexpr std::size_t kPiece = 256 << 10;
const std::string kData = LOCKSTEP_SOURCE_DIR "/tests/data/";

class Prepare : public ::testing::Test {
 protected:
  // The dataset as text, with | for the end of a document.
  std::string prepared(const std::string& name, const std::string& content) {
    std::string text;
    for (const std::int32_t id : ids_of(name, content)) text += id == 256 ? '|' : static_cast<char>(id);
    return text;
  }

  std::vector<std::int32_t> ids_of(const std::string& name, const std::string& content) {
    settings.inputs = {scratch.write(name, content)};
    result = prepare(settings, comm::Communicator::self());
    const Dataset dataset(settings.prefix);
    dataset.index().verify();
    std::vector<std::int32_t> ids(dataset.tokens());
    dataset.read(0, ids, 1000);
    return ids;
  }

  // The message. Every other file must be as it was.
  std::string refusal(const std::string& name, const std::string& content) {
    scratch.write(name, content);
    const auto before = files();
    try {
      return "accepted: " + prepared(name, content);
    } catch (const InputError& error) {
      EXPECT_EQ(files(), before);
      return error.what();
    }
  }

  std::map<std::string, std::string> files() const {
    std::map<std::string, std::string> contents;
    for (const auto& file : std::filesystem::directory_iterator(scratch.path())) {
      contents[file.path()] = read_file(file);
    }
    return contents;
  }

  testing::Scratch scratch;
  Settings settings{.prefix = scratch / "corpus", .threads = 2};
  Prepared result;
};

TEST_F(Prepare, LegacyTextNeedsItsEncoding) {
  settings.tokenizer = kData + "tokenizers/gpt2";
  EXPECT_THAT(refusal("a.txt", "one\ncaf\xe9 \x80\n"),
              AllOf(HasSubstr("a.txt:2: "), HasSubstr("--encoding")));
  const std::vector<std::int32_t> expected = ids_of("a.txt", "one\ncafé €\n");
  settings.encoding = "windows-1252";
  EXPECT_EQ(ids_of("a.txt", "one\r\ncaf\xe9 \x80\r\n"), expected);
  EXPECT_THAT(refusal("a.txt", std::string(2 * kPiece, ' ') + "café\n"),
              HasSubstr("a.txt is UTF-8, which --encoding"));
}

TEST_F(Prepare, ALineIsADocumentAndAStringAnEntry) {
  EXPECT_EQ(prepared("a.jsonl", R"({"text": "a\r\n\u00e9\ud83d\ude00", "meta": {"text": 1}}
{"text": ""}
{"text": ["b", "", "cd", ""]}
{"text": []}
{"score": NaN, "low": -Infinity, "text": "NaN \" [{"}
)"),
            "a\r\né😀|bcd|NaN \" [{|");
  EXPECT_EQ(result.findings.documents, 3);
  EXPECT_EQ(result.findings.empty_documents, 2);
  EXPECT_EQ(Dataset(settings.prefix).index().entries(), 4);
}

TEST_F(Prepare, RecordsAreNeverTakenForPlainText) {
  const std::string line = R"({"body":"a"})";
  EXPECT_THAT(refusal("part-00000", line), HasSubstr("--json-key NAME"));
  const std::string chat = prepared("part-00000", R"({"prompt":"a","response":"b"})");
  EXPECT_EQ(result.kind, records::Kind::chats);
  const std::string table = "prompt,response\na,b\n";
  if (testing::has_arrow()) {
    EXPECT_EQ(prepared("a.txt", table), chat);
  } else {
    EXPECT_THAT(refusal("a.txt", table), HasSubstr("Arrow"));
  }
  settings.columns.read_text_from("body");
  EXPECT_EQ(prepared("a.txt", line), "a|");
  settings.container = Container::text;
  EXPECT_EQ(prepared("a.jsonl", line), line + "|");
}

TEST_F(Prepare, ABrokenLineIsNamedAndHarmsNothing) {
  prepared("earlier.txt", "an earlier dataset");
  const std::vector<std::pair<std::string, std::string>> faults = {
      {R"({"text": "cut)", "invalid JSON at byte 14"},
      {R"({"text": "a"})"s + std::string(5000, ' ') + '\0' + "lost", "zero byte"},
      {R"({"id": 1, "body": "a"})", R"((it has "id", "body"); name the)"},
      {R"({"text": null})", R"("text" (null))"},
      {R"({"text": ["a", 3]})", "JSON number"},
      {R"({"text": "a", "size": 1e999})", "1e308"},
      {R"([{"text": "a"}])", "a JSON array is not a record"},
      {R"({"prompt": "a", "response": "b"})", "a chat cannot join"},
      {"plain words", "--format text"},
      {"{\"text\": \"caf\xe9\"}", "--encoding"},
      {std::string(100000, '['), "nested over 256 deep"}};
  for (const auto& [line, message] : faults) {
    const std::string lines = "{\"text\": \"fine\"}\r\n\r\n" + line + "\r\n{\"text\": \"too\"}";
    settings.skip_bad = false;
    EXPECT_THAT(refusal("a.jsonl", lines),
                AllOf(HasSubstr("a.jsonl:3: "), HasSubstr(message), HasSubstr("--skip-bad")));
    settings.skip_bad = true;
    EXPECT_EQ(prepared("a.jsonl", lines), "fine|too|");
    EXPECT_THAT(result.findings.first_bad_records,
                ElementsAre(AllOf(Field(&Remark::row, 3), Field(&Remark::text, HasSubstr(message)))));
  }
  EXPECT_THAT(refusal("a.jsonl", "{}"), HasSubstr("no record can be used; the first is "));
  EXPECT_THAT(refusal("a.jsonl", "{}\n{}"), HasSubstr("--skip-bad does not skip a file that begins with 2"));
  EXPECT_THAT(refusal("a.txt", "\xef\xbb\xbf"), HasSubstr("no text"));
}

TEST_F(Prepare, AMisspelledColumnIsNoticed) {
  settings.columns.map("input=contxt");
  EXPECT_THAT(refusal("a.jsonl", R"({"prompt": "a", "context": "c", "response": "b"})"),
              HasSubstr(R"(--columns names "contxt")"));
}

TEST_F(Prepare, WritesTheFilesOfMegatronsTool) {
  const std::string corpus = read_file(kData + "megatron/corpus.jsonl");
  settings.tokenizer = kData + "megatron";
  ids_of("a.jsonl", corpus);
  EXPECT_TRUE(read_file(scratch / "corpus.bin") == read_file(kData + "megatron/shortidx_text_document.bin"));
  settings.end_of_document = false;
  settings.keep_empty = true;
  ids_of("a.jsonl", corpus);
  for (const char* extension : {".bin", ".idx"}) {
    EXPECT_TRUE(read_file(scratch / "corpus" + extension) ==
                read_file(kData + "megatron/corpus_text_document" + extension))
        << extension;
  }
}

TEST_F(Prepare, ADocumentOfManyChunksHasTheIdsOfTheWhole) {
  std::string text;
  while (text.size() < 3 * kPiece) text += read_file(kData + "tokenizers/texts.json");
  for (const char* family : {"qwen2", "llama3", "sentencepiece.model"}) {
    settings.tokenizer = kData + "tokenizers/" + family;
    const auto tokenizer = text::open_tokenizer(settings.tokenizer);
    std::vector<std::int32_t> expected = tokenizer->encode_prompt(text);
    expected.push_back(tokenizer->end_of_document());
    EXPECT_TRUE(ids_of("a.txt", text) == expected) << family;
    EXPECT_EQ(Dataset(settings.prefix).index().entries(), 1);
  }
}

TEST_F(Prepare, AWordHasALimit) {
  settings.tokenizer = kData + "tokenizers/gpt2";
  EXPECT_THAT(refusal("a.txt", "one\ntwo" + std::string(text::Tokenizer::kLongestWord + 1, 'o')),
              HasSubstr("a.txt:1: over 16.0 MiB"));
}

TEST_F(Prepare, TheFirstBrokenLineIsNamedHoweverLateItComes) {
  std::string lines(2 * kPiece, '\n');
  for (int line = 0; line < 20000; ++line) lines += "{\"text\": \"a line that is whole\"}\n";
  EXPECT_THAT(refusal("a.jsonl", lines + "{\n" + lines + "[\n"),
              HasSubstr("a.jsonl:" + std::to_string(2 * kPiece + 20001) + ": "));
}

TEST_F(Prepare, ChatsGetAMaskOverTheirResponses) {
  const std::string text =
      prepared("a.jsonl", R"({"prompt": "a", "response": "bc"}
{"messages": [{"role": "user", "content": "d"}, {"role": "assistant", "content": "e"}, )"
                          R"({"role": "user", "content": "f"}, {"role": "assistant", "content": "g"}]})");
  EXPECT_THAT(text,
              ::testing::StartsWith("<|im_start|>user\na|\n<|im_start|>assistant\nbc|\n<|im_start|>user"));
  const std::string mask = read_file(scratch / "corpus.mask");
  ASSERT_EQ(mask.size(), text.size());
  std::string responses;
  for (std::size_t at = 0; at < text.size(); ++at) responses.append(mask[at], text[at]);
  EXPECT_EQ(responses, "bc|e|g|");
  EXPECT_EQ(result.findings.response_tokens, 7);
  EXPECT_EQ(result.findings.length_at(0.5), 46);
  EXPECT_EQ(result.findings.length_at(0.99), 90);
  EXPECT_THAT(result.findings.first_example.text, HasSubstr("assistant\n  | ⟦bc<|endoftext|>⟧"));
  EXPECT_EQ(Dataset(settings.prefix).index().entries(), 2);
  const auto manifest = data::read_manifest(scratch / "corpus.json").value_or(data::Manifest{});
  EXPECT_TRUE(manifest.loss_mask);
  EXPECT_TRUE(text::tokenizer_from_json(manifest.tokenizer)->has_chat_template());

  prepared("a.txt", "no chat");
  EXPECT_FALSE(std::filesystem::exists(scratch / "corpus.mask"));
}

// The same three conversations, by the name of their shape.
std::map<std::string, testing::Rows> conversations_in_every_shape() {
  using Json = nlohmann::ordered_json;
  const std::vector<std::array<std::string, 4>> turns = {{"Be brief.", "Add, please; \"now\".", "1\t2", "3"},
                                                         {"", "Как дела? 😀", "", "ça va\n\n très bien"},
                                                         {"", "007", "NA", "[1]"}};
  std::map<std::string, testing::Rows> shapes;
  for (const auto& [system, task, input, reply] : turns) {
    const std::string prompt = input.empty() ? task : fmt::format("{}\n\n{}", task, input);
    Json asked = Json::array();
    Json share_gpt = Json::array();
    if (!system.empty()) {
      asked.push_back(text::message_of("system", system));
      share_gpt.push_back({{"from", "system"}, {"value", system}});
    }
    asked.push_back(text::message_of("user", prompt));
    share_gpt.push_back({{"from", "human"}, {"value", prompt}});
    share_gpt.push_back({{"from", "gpt"}, {"value", reply}});
    const Json answer = text::message_of("assistant", reply);
    Json messages = asked;
    messages.push_back(answer);
    Json in_parts = messages;
    for (Json& message : in_parts)
      message["content"] = Json::array({{{"type", "text"}, {"text", message["content"]}}});

    shapes["openai"].push_back({{"messages", messages}});
    shapes["parts"].push_back({{"messages", in_parts}});
    shapes["sharegpt"].push_back({{"id", 7}, {"conversations", share_gpt}});
    shapes["alpaca"].push_back(
        {{"system", system}, {"instruction", task}, {"input", input}, {"output", reply}, {"text", task}});
    shapes["dolly"].push_back(
        {{"system", system}, {"instruction", task}, {"context", input}, {"response", reply}});
    shapes["trl"].push_back({{"system", system}, {"prompt", prompt}, {"completion", reply}});
    shapes["trl-lists"].push_back({{"prompt", asked}, {"completion", Json::array({answer})}});
  }
  return shapes;
}

TEST_F(Prepare, ConversationsAreTheSameInEveryShapeAndContainer) {
  const auto dataset_of = [&](const std::string& path) {
    settings.inputs = {path};
    prepare(settings, comm::Communicator::self());
    return read_file(scratch / "corpus.bin") + read_file(scratch / "corpus.mask");
  };
  const auto shapes = conversations_in_every_shape();
  const std::string expected =
      dataset_of(write_rows(scratch, "first", shapes.at("openai"), Container::json_lines));
  std::size_t turn = 0;
  for (const auto& [shape, rows] : shapes) {
    for (const Container container : testing::row_containers()) {
      const bool is_binary = container == Container::parquet || container == Container::arrow;
      for (const std::string_view compression : {std::string_view(), testing::kCompressions[turn++ % 4]}) {
        const std::string path = write_rows(scratch, shape, rows, container, is_binary ? "" : compression);
        EXPECT_TRUE(dataset_of(path) == expected) << path;
      }
    }
  }
}

TEST_F(Prepare, AnotherTemplateGoesWithTheDataset) {
  settings.chat_template =
      scratch.write("own.jinja",
                    "{% for m in messages %}{{ m.role }}> {{ m.content }}{{ eos_token }}{% endfor %}"
                    "{% if add_generation_prompt %}assistant> {% endif %}");
  EXPECT_EQ(prepared("a.jsonl", R"({"prompt": "a\u001b", "response": "b"})"), "user> a\x1b|assistant> b|");
  EXPECT_THAT(result.findings.first_example.text, HasSubstr("a\\x1b<"));
  EXPECT_THAT(read_file(scratch / "corpus.json"), HasSubstr("assistant> "));
}

TEST(PrepareGroups, CoverTheFilesAndRanksInOrderAndEvenly) {
  EXPECT_EQ(form_groups(std::vector<Index>(4096, 1 << 30), 1024).size(), 1024);
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const auto ranks = static_cast<Index>(1 + random() % 100);
    std::vector<Index> sizes(1 + random() % 200);
    for (Index& size : sizes) size = Index{1} << (30 + random() % (1 + trial % 8));
    const Index total = std::accumulate(sizes.begin(), sizes.end(), Index{0});
    Group last;
    for (const Group& group : form_groups(sizes, ranks)) {
      ASSERT_TRUE(group.files.begin == last.files.end && group.ranks.begin == last.ranks.end);
      ASSERT_FALSE(group.files.empty() || group.ranks.empty());
      const Index bytes =
          std::accumulate(sizes.begin() + group.files.begin, sizes.begin() + group.files.end, Index{0});
      EXPECT_LE(100 * bytes * ranks, 126 * total * group.ranks.size());
      last = group;
    }
    EXPECT_TRUE(last.files.end == std::ssize(sizes) && last.ranks.end == ranks);
  }
}

TEST_F(Prepare, ReplacesOnlyADataset) {
  EXPECT_THAT(refusal("corpus.json", R"({"text":"a"})"), HasSubstr("would overwrite the input"));
  EXPECT_THAT(refusal("a.txt", "a"), HasSubstr("corpus.json, which `lockstep prepare` did not write"));
  std::filesystem::rename(scratch / "corpus.json", scratch / "corpus.bin");
  EXPECT_THAT(refusal("a.txt", "a"), HasSubstr("corpus.bin, which `lockstep prepare` did not write"));

  // What a killed process leaves.
  std::filesystem::rename(scratch / "corpus.bin", scratch / "corpus.bin.partial");
  EXPECT_EQ(prepared("a.txt", "a"), "a|");
  EXPECT_EQ(read_file(scratch / "corpus.bin"), "a\0\0\1"s);
  EXPECT_EQ(prepared("a.txt", "b"), "b|");
  EXPECT_EQ(files().size(), 5);
}

TEST_F(Prepare, AnotherProgramsFilesAreReplacedOnlyIfAsked) {
  const std::string theirs = kData + "megatron/corpus_text_document";
  for (const std::string extension : {".bin", ".idx"})
    scratch.write("corpus" + extension, read_file(theirs + extension));
  // Before the broken line is reached.
  EXPECT_THAT(refusal("a.jsonl", "{"), AllOf(HasSubstr("corpus.bin, "), HasSubstr("corpus.idx, which")));
  settings.overwrite = true;
  EXPECT_EQ(prepared("a.txt", "a"), "a|");
  EXPECT_THAT(refusal("corpus.bin", "a"), HasSubstr("would overwrite the input"));

  settings.overwrite = false;
  scratch.write("corpus.mask", "\1\1");
  EXPECT_THAT(refusal("a.txt", "b"), HasSubstr("delete " + scratch / "corpus.mask" + ", which"));
  settings.overwrite = true;
  EXPECT_EQ(prepared("a.txt", "b"), "b|");
  EXPECT_FALSE(std::filesystem::exists(scratch / "corpus.mask"));
}

}  // namespace
}  // namespace lockstep::prepare
