#include "data/prepare.hpp"

#include <gmock/gmock.h>
#include <zlib.h>

#include <filesystem>
#include <map>

#include "core/error.hpp"
#include "core/file.hpp"
#include "data/dataset.hpp"
#include "support/scratch.hpp"
#include "text/reader.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::data {
namespace {

using namespace std::string_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr std::size_t kPiece = text::Reader::kPieceBytes;
const std::string kData = LOCKSTEP_SOURCE_DIR "/tests/data/";

std::string utf16(const std::u16string& text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : u'\ufeff' + text) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

std::string gzipped(const std::string& text) {
  const testing::Scratch scratch;
  gzFile file = ::gzopen((scratch / "text.gz").c_str(), "wb");
  ::gzwrite(file, text.data(), text.size());
  ::gzclose(file);
  return read_file(scratch / "text.gz");
}

class Prepare : public ::testing::Test {
 protected:
  // The dataset as text, with | for the end of a document.
  std::string prepared(const std::string& name, const std::string& content) {
    std::string text;
    for (const std::int32_t id : ids_of(name, content)) text += id == 256 ? '|' : static_cast<char>(id);
    return text;
  }

  std::vector<std::int32_t> ids_of(const std::string& name, const std::string& content) {
    preparation.inputs = {scratch.write(name, content)};
    result = prepare(preparation, comm::Communicator::self());
    const Dataset dataset(preparation.prefix);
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
  Preparation preparation{.prefix = scratch / "corpus", .threads = 2};
  Prepared result;
};

TEST_F(Prepare, TextIsTheSameWhicheverSystemSavedIt) {
  const std::string expected = "é €\n\n😀\n|";
  EXPECT_EQ(prepared("a.txt", "é €\n\n😀\n"), expected);
  EXPECT_TRUE(result.warnings.empty());
  EXPECT_EQ(prepared("a.txt", "\xef\xbb\xbfé €\r\n\r\n😀\r\n"), expected);
  EXPECT_EQ(prepared("a.txt", "é €\r\r😀\r"), expected);
  EXPECT_EQ(prepared("a.txt", utf16(u"é €\r\n\r\n😀\r\n", false)), expected);
  EXPECT_EQ(prepared("a.txt", utf16(u"é €\n\n😀\n", true)), expected);
}

TEST_F(Prepare, APieceMayEndAnywhere) {
  const std::string filler(kPiece - 1, 'x');
  EXPECT_TRUE(prepared("a.txt", filler + "\r\ny") == filler + "\ny|");
  EXPECT_TRUE(prepared("a.txt", filler + "\r\n") == filler + "\n|");
  EXPECT_TRUE(prepared("a.txt", filler + "€") == filler + "€|");
  EXPECT_TRUE(result.warnings.empty());
  const std::size_t units = kPiece / 2 - 2;
  EXPECT_TRUE(prepared("a.txt", utf16(std::u16string(units, u'x') + u"😀", false)) ==
              std::string(units, 'x') + "😀|");
  EXPECT_TRUE(prepared("a.jsonl", R"({"text":")" + filler + filler + "yyy\"}\n{\"text\":\"z\"}") ==
              filler + filler + "yyy|z|");
}

TEST_F(Prepare, LegacyTextIsKeptWithAWarning) {
  EXPECT_EQ(prepared("a.txt", "one\ncaf\xe9\nthree"), "one\ncaf\xe9\nthree|");
  EXPECT_THAT(result.warnings, ::testing::ElementsAre(HasSubstr("a.txt:2: not UTF-8")));
}

TEST_F(Prepare, ALineIsADocumentAndAStringAnEntry) {
  EXPECT_EQ(prepared("a.jsonl", R"({"text": "a\r\n\u00e9\ud83d\ude00", "meta": {"text": 1}}
{"text": ""}
{"text": ["b", "", "cd", ""]}
{"text": []}
{"score": NaN, "low": -Infinity, "text": "NaN \" [{"}
)"),
            "a\r\né😀|bcd|NaN \" [{|");
  EXPECT_EQ(result.documents, 3);
  EXPECT_EQ(result.skipped, 2);
  EXPECT_EQ(Dataset(preparation.prefix).index().entries(), 4);
}

TEST_F(Prepare, JsonLinesAreTheSameHoweverTheyWereSaved) {
  const std::string a = R"({"text":"a"})";
  const std::string b = R"({"text":"b"})";
  EXPECT_EQ(prepared("A.JSONL", a + "\n" + b), "a|b|");
  EXPECT_EQ(prepared("a.ndjson", "\xef\xbb\xbf" + a + "\r\n\r\n \t\r\n" + b + "\r\n"), "a|b|");
  EXPECT_EQ(prepared("a.json", a + "\n\xef\xbb\xbf" + b + "\n"), "a|b|");
  EXPECT_EQ(prepared("a.jsonl", utf16(u"{\"text\":\"a\"}\r\n{\"text\":\"b\"}", false)), "a|b|");
}

TEST_F(Prepare, TheFormatAndTheKeyCanBeGiven) {
  const std::string line = R"({"body":"a"})";
  preparation.json_key = "body";
  EXPECT_THAT(refusal("a.txt", line), HasSubstr("--format jsonl"));
  preparation.format = Format::json_lines;
  EXPECT_EQ(prepared("a.txt", line), "a|");
  preparation.format = Format::text;
  EXPECT_EQ(prepared("a.jsonl", line), line + "|");
}

TEST_F(Prepare, ABrokenLineIsNamedAndHarmsNothing) {
  prepared("earlier.txt", "an earlier dataset");
  const std::vector<std::pair<std::string, std::string>> faults = {
      {R"({"text": "cut)", "invalid JSON at byte 14"},
      {R"({"text": "a"}{"text": "b"})", "invalid JSON"},
      {R"({"text": "a"})"s + std::string(5000, ' ') + '\0' + "lost", "zero byte"},
      {R"({"id": 1, "body": "a"})", R"((it has "body", "id"); name the key)"},
      {R"({"text": null})", "JSON null"},
      {R"({"text": ["a", 3]})", "JSON number"},
      {R"({"text": "a", "size": 1e999})", "1e308"},
      {R"([{"text": "a"}])", "jq -c '.[]'"},
      {"{", "jq -c ."},
      {"plain words", "--format text"},
      {"{\"text\": \"caf\xe9\"}", "iconv"},
      {std::string(100000, '['), "nested over 256 deep"}};
  for (const auto& [line, message] : faults) {
    EXPECT_THAT(refusal("a.jsonl", "{\"text\": \"fine\"}\r\n\r\n" + line + "\r\n"),
                AllOf(HasSubstr("a.jsonl:3: "), HasSubstr(message)));
  }
}

TEST_F(Prepare, ALineHasALimit) {
  preparation.inputs = {scratch.write("a.jsonl", std::string(5000, ' '))};
  std::filesystem::resize_file(preparation.inputs.front(), text::Reader::kLongestLine + 1);
  EXPECT_THAT([&] { prepare(preparation, comm::Communicator::self()); },
              ThrowsMessage<InputError>(HasSubstr("a.jsonl:1: the line is longer than 256 MiB")));
}

TEST_F(Prepare, WhatIsNotTextGetsARemedy) {
  EXPECT_THAT(refusal("a.jsonl.zst", "\x28\xb5\x2f\xfd"), HasSubstr("unzstd"));
  EXPECT_THAT(refusal("a.txt", "h\0i\0"s), HasSubstr("iconv -f UTF-16LE"));
  EXPECT_THAT(refusal("a.txt", utf16(u"hi", false) + "x"), HasSubstr("half a character"));
  EXPECT_THAT(refusal("a.txt", utf16({0xd83d}, false)), HasSubstr("half a character"));
  EXPECT_THAT(refusal("a.txt", "\xef\xbb\xbf"), HasSubstr("no text"));
}

TEST_F(Prepare, UnpacksGzipAndRefusesADamagedOne) {
  EXPECT_EQ(prepared("a.txt.gz", gzipped("\xef\xbb\xbfone\r") + gzipped("\ntwo")), "one\ntwo|");
  std::string packed = gzipped("{\"text\": \"a\"}\n");
  EXPECT_EQ(prepared("a.JSONL.GZ", packed), "a|");
  EXPECT_THAT(refusal("a.jsonl.gz", packed.substr(0, packed.size() - 1)), HasSubstr("cut short"));
  packed[packed.size() - 6] ^= 1;
  EXPECT_THAT(refusal("a.jsonl.gz", packed), HasSubstr("damaged"));
}

TEST_F(Prepare, WritesTheFilesOfMegatronsTool) {
  const std::string corpus = read_file(kData + "megatron/corpus.jsonl");
  preparation.tokenizer = kData + "megatron";
  ids_of("a.jsonl", corpus);
  EXPECT_TRUE(read_file(scratch / "corpus.bin") == read_file(kData + "megatron/shortidx_text_document.bin"));
  preparation.end_of_document = false;
  preparation.keep_empty = true;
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
  for (const char* family : {"qwen2", "llama3"}) {
    preparation.tokenizer = kData + "tokenizers/" + family;
    const auto tokenizer = text::open_tokenizer(preparation.tokenizer);
    std::vector<std::int32_t> expected = tokenizer->encode_prompt(text);
    expected.push_back(tokenizer->end_of_document());
    EXPECT_TRUE(ids_of("a.txt", text) == expected) << family;
    EXPECT_EQ(Dataset(preparation.prefix).index().entries(), 1);
  }
}

TEST_F(Prepare, AWordHasALimit) {
  preparation.tokenizer = kData + "tokenizers/gpt2";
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
  EXPECT_THAT(result.examples, ::testing::Optional(::testing::FieldsAre(7, 46, 90, 90)));
  EXPECT_EQ(Dataset(preparation.prefix).index().entries(), 2);
  const Manifest manifest = read_manifest(scratch / "corpus.json").value_or(Manifest{});
  EXPECT_TRUE(manifest.loss_mask);
  EXPECT_TRUE(text::tokenizer_from_json(manifest.tokenizer)->has_chat_template());

  prepared("a.txt", "no chat");
  EXPECT_FALSE(std::filesystem::exists(scratch / "corpus.mask"));
}

TEST_F(Prepare, ABrokenChatIsNamed) {
  const std::string chat = "{\"prompt\": \"a\", \"completion\": \"b\"}\n";
  const std::vector<std::pair<std::string, std::string>> faults = {
      {R"({"text": "a"})", R"(no key "messages")"},
      {R"({"prompt": "a"})", R"(no key "response")"},
      {R"({"messages": "a"})", "a JSON string"},
      {R"({"messages": [{"role": "user", "content": "a"}]})", "nothing to learn"},
      {R"({"messages": [{"role": "gpt", "content": "a"}]})", R"(the role "gpt")"},
      {R"({"messages": [{"role": "assistant", "content": ["a"]}]})", "JSON array"},
      {R"({"messages": [{"role": "assistant", "tool_calls": [{}]}]})", "tool_calls"}};
  for (const auto& [line, message] : faults) {
    EXPECT_THAT(refusal("a.jsonl", chat + line), AllOf(HasSubstr("a.jsonl:2: "), HasSubstr(message)));
  }
  EXPECT_THAT(refusal("a.jsonl", "{\"text\": \"a\"}\n" + chat), HasSubstr("a.jsonl:2: a chat cannot join"));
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
  for (const std::string extension : {".bin", ".idx"})
    scratch.write("corpus" + extension, read_file(kData + "megatron/corpus_text_document" + extension));
  // Before the broken line is reached.
  EXPECT_THAT(refusal("a.jsonl", "{"), AllOf(HasSubstr("corpus.bin, "), HasSubstr("corpus.idx, which")));
  preparation.overwrite = true;
  EXPECT_EQ(prepared("a.txt", "a"), "a|");
  EXPECT_THAT(refusal("corpus.bin", "a"), HasSubstr("would overwrite the input"));

  preparation.overwrite = false;
  scratch.write("corpus.mask", "\1\1");
  EXPECT_THAT(refusal("a.txt", "b"), HasSubstr("delete " + scratch / "corpus.mask" + ", which"));
  preparation.overwrite = true;
  EXPECT_EQ(prepared("a.txt", "b"), "b|");
  EXPECT_FALSE(std::filesystem::exists(scratch / "corpus.mask"));
}

}  // namespace
}  // namespace lockstep::data
