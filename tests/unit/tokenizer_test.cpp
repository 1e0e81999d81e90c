#include "text/tokenizer.hpp"

#include <gmock/gmock.h>

#include <map>
#include <nlohmann/json.hpp>
#include <random>

#include "core/error.hpp"
#include "core/file.hpp"
#include "support/scratch.hpp"
#include "text/conversation.hpp"

namespace lockstep::text {
namespace {

using nlohmann::json;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Ids = std::vector<std::int32_t>;

const std::string kRecorded = LOCKSTEP_SOURCE_DIR "/tests/data/tokenizers/";
const std::string kMegatron = LOCKSTEP_SOURCE_DIR "/tests/data/megatron/";

json read_json(const std::string& path) { return json::parse(read_file(path)); }

Ids encoded(const Tokenizer& tokenizer, std::string_view text) {
  Ids ids;
  tokenizer.encode(text, ids);
  return ids;
}

std::string decoded(const Tokenizer& tokenizer, const Ids& ids) {
  std::string text;
  for (const std::int32_t id : ids) text += tokenizer.decode(id);
  return text;
}

std::unique_ptr<Tokenizer> exported(const Tokenizer& tokenizer) {
  const testing::Scratch scratch;
  for (const auto& [name, content] : tokenizer.hugging_face_files()) scratch.write(name, content);
  return open_tokenizer(scratch.path());
}

auto is_refused(const std::string& message) { return ThrowsMessage<InputError>(HasSubstr(message)); }

class Family : public ::testing::TestWithParam<std::string> {
 protected:
  // Stretches of the recorded texts, which may begin and end amid a character.
  std::string random_text(std::mt19937& random) const {
    std::string text;
    while (text.size() < 600) {
      const std::string& source = texts[random() % texts.size()];
      text += source.substr(random() % (source.size() + 1), random() % 60);
    }
    return text;
  }

  std::unique_ptr<Tokenizer> tokenizer = open_tokenizer(kRecorded + GetParam());
  std::vector<std::string> texts = read_json(kRecorded + "texts.json");
  json cases = read_json(kRecorded + GetParam() + "/cases.json");
};

INSTANTIATE_TEST_SUITE_P(Tokenizers, Family, ::testing::Values("gpt2", "smollm2", "qwen2", "llama3"));

TEST_P(Family, GivesTheIdsOfHuggingFaceAlsoWhenReopenedOrExported) {
  const auto reopened = tokenizer_from_json(tokenizer->json());
  const auto from_files = exported(*reopened);
  for (std::size_t at = 0; at < texts.size(); ++at) {
    const Ids expected = cases["ids"][at];
    EXPECT_EQ(tokenizer->encode_prompt(texts[at]), expected) << texts[at];
    EXPECT_EQ(from_files->encode_prompt(texts[at]), expected) << texts[at];
  }
  EXPECT_EQ(from_files->stop_tokens(), tokenizer->stop_tokens());
  EXPECT_EQ(find_mismatch(*tokenizer, *from_files), std::nullopt);
}

TEST_P(Family, FormatsChatsAsTransformersDoes) {
  EXPECT_EQ(tokenizer->has_chat_template(), !cases["chats"].empty());
  for (const json& recorded : cases["chats"]) {
    Conversation conversation{.messages = recorded["messages"]};
    const Chat chat = tokenizer->encode_chat(conversation, /*open_reply=*/false);
    EXPECT_EQ(chat.ids, recorded["ids"].get<Ids>()) << decoded(*tokenizer, chat.ids);
    EXPECT_EQ(chat.is_response, recorded["mask"].get<std::vector<std::uint8_t>>());
    conversation.messages.erase(conversation.messages.size() - 1);
    EXPECT_EQ(tokenizer->encode_chat(conversation, /*open_reply=*/true).ids, recorded["prompt"].get<Ids>());
    EXPECT_EQ(decoded(*tokenizer, tokenizer->stop_tokens()),
              GetParam() == "llama3" ? "<|endoftext|><|eot_id|>" : "<|endoftext|><|im_end|>");
  }
}

TEST_P(Family, ACutNeverChangesTheIds) {
  std::mt19937 random(1);
  int cuts = 0;
  for (int trial = 0; trial < 30; ++trial) {
    const std::string text = random_text(random);
    const Ids whole = encoded(*tokenizer, text);
    for (std::size_t seen = 0, last = 0; seen <= text.size(); ++seen) {
      const std::size_t cut = tokenizer->last_cut(std::string_view(text).substr(0, seen));
      if (std::exchange(last, cut) == cut) continue;
      Ids parts = encoded(*tokenizer, text.substr(0, cut));
      tokenizer->encode(text.substr(cut), parts);
      ASSERT_EQ(parts, whole) << text.substr(0, cut) << " | " << text.substr(cut);
      ++cuts;
    }
    // The others drop bytes or normalise.
    if (GetParam() == "gpt2" || GetParam() == "llama3") {
      EXPECT_EQ(decoded(*tokenizer, whole), text);
    }
  }
  EXPECT_GT(cuts, 1000);
}

// In quadratic time, this would not end.
TEST_P(Family, EncodesLongPieces) {
  for (const std::string unit : {"ranks", " ", "\n ", "!"}) {
    std::string text;
    while (text.size() < 200000) text += unit;
    EXPECT_TRUE(decoded(*tokenizer, encoded(*tokenizer, text)) == text);
    EXPECT_EQ(tokenizer->last_cut(text), 0);
  }
}

TEST(Tokenizer, APairGivesMegatronsIdsHoweverItIsNamedOrSaved) {
  const testing::Scratch scratch;
  std::string windows = "\xef\xbb\xbf";
  for (const char letter : read_file(kMegatron + "tiny-merges.txt"))
    windows += letter == '\n' ? "\r\n" : std::string(1, letter);
  windows.resize(windows.size() - 2);
  const std::string pair = name_of_pair(kMegatron + "tiny-vocab.json", scratch.write("a,b.bpe", windows));
  const json recorded = read_json(kMegatron + "bpe.json");
  for (const std::string& name : {kMegatron, kMegatron + "tiny-vocab.json", pair}) {
    const auto tokenizer = open_tokenizer(name);
    EXPECT_EQ(tokenizer->vocabulary(), recorded["vocab_size"]);
    EXPECT_EQ(tokenizer->end_of_document(), recorded["eod"]);
    for (const json& one : recorded["cases"]) {
      EXPECT_EQ(encoded(*tokenizer, one["text"].get<std::string>()), one["ids"].get<Ids>()) << one["text"];
    }
    EXPECT_THAT(tokenizer->encode_prompt("x<|endoftext|>"), ElementsAre(87, 499));
  }
}

TEST(Tokenizer, MegatronJoinsAllOccurrencesOfAMergeFirstAndGivesUnknownBytesIdZero) {
  const testing::Scratch scratch;
  scratch.write("vocab.json", R"({"a": 0, "aa": 1, "aaa": 2, "<|endoftext|>": 3})");
  scratch.write("merges.txt", "#version: 0.2\naa a\na a\n");
  const auto tokenizer = open_tokenizer(scratch.path());
  EXPECT_THAT(encoded(*tokenizer, "aaaaza"), ElementsAre(1, 1, 0, 0));
  EXPECT_THAT(encoded(*exported(*tokenizer), "aaaa"), ElementsAre(2, 0));
  scratch.write("merges.txt", "#version: 0.2\na a\nb a\n");
  EXPECT_THAT([&] { open_tokenizer(scratch.path()); }, is_refused("merges.txt:3: \"b a\""));
}

// The ids are those of transformers 5.27.
TEST(Tokenizer, APairWithTheSideFilesOfTransformersHasItsIds) {
  struct Case {
    std::map<std::string, std::string> files;
    Ids ids;
  };
  const std::string text = "ab<x><y><|endoftext|>";
  for (const auto& [files, ids] : std::vector<Case>{
           {{{"config.json", R"({"model_type": "gpt2"})"}}, {6, 2, 4, 3, 2, 5, 3, 7}},
           {{{"added_tokens.json", R"({"<x>": 9, "<y>": 8})"}}, {6, 9, 8, 7}},
           {{{"special_tokens_map.json", R"({"additional_special_tokens": ["<x>"], "pad_token": "<y>"})"}},
            {6, 9, 8, 7}},
           {{{"tokenizer_config.json", R"({"extra_special_tokens": ["<y>", "<x>"], "sep_token": "b"})"}},
            {0, 1, 9, 8, 7}},
           {{{"tokenizer_config.json", R"({"additional_special_tokens": ["<y>"]})"},
             {"special_tokens_map.json", R"({"additional_special_tokens": ["<x>"]})"}},
            {6, 2, 4, 3, 8, 7}},
           {{{"tokenizer_config.json", R"({"extra_special_tokens": ["<y>"]})"},
             {"special_tokens_map.json", R"({"extra_special_tokens": ["<x>"]})"}},
            {6, 9, 8, 7}},
           // The newer list replaces the older file.
           {{{"tokenizer_config.json", R"({"added_tokens_decoder": {"8": {"content": "<x>"}}})"},
             {"added_tokens.json", R"({"<y>": 8})"}},
            {6, 8, 2, 5, 3, 7}}}) {
    const testing::Scratch scratch;
    scratch.write("vocab.json",
                  R"({"a": 0, "b": 1, "<": 2, ">": 3, "x": 4, "y": 5, "ab": 6, "<|endoftext|>": 7})");
    scratch.write("merges.txt", "#version: 0.2\na b\n");
    for (const auto& [name, content] : files) scratch.write(name, content);
    const auto tokenizer = open_tokenizer(scratch.path());
    EXPECT_EQ(encoded(*tokenizer, text), ids) << files.begin()->second;
    EXPECT_EQ(encoded(*exported(*tokenizer_from_json(tokenizer->json())), text), ids);

    scratch.write("config.json", R"({"model_type": "qwen2"})");
    EXPECT_THAT([&] { open_tokenizer(scratch.path()); }, is_refused("add the model's tokenizer.json"));
  }
}

// As datasets and checkpoints have recorded it.
TEST(Tokenizer, ARecordedPairWithSettingsKeepsMegatronsIds) {
  const auto tokenizer = tokenizer_from_json(R"({"type": "pair",
      "config": {"pad_token": "<pad>", "auto_map": ["own"], "added_tokens_decoder": {"3": {"content": "aa"}}},
      "tokenizer": {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
                    "model": {"type": "BPE", "vocab": {"a": 0, "<|endoftext|>": 1}, "merges": []}}})");
  EXPECT_EQ(tokenizer->vocabulary(), 4);
  EXPECT_THAT(encoded(*tokenizer, "aa"), ElementsAre(0, 0));
  EXPECT_THAT(tokenizer->encode_prompt("aa"), ElementsAre(3));
}

TEST(Tokenizer, BytesAreTheirOwnIdsAlsoWhenExported) {
  const auto bytes = open_tokenizer("bytes");
  EXPECT_EQ(bytes->json(), R"({"type":"bytes"})");
  EXPECT_EQ(encoded(*bytes, "\xff<|endoftext|>").size(), 14);
  EXPECT_THAT(exported(*bytes)->encode_prompt("é <|endoftext|>"), ElementsAre(0xc3, 0xa9, ' ', 256));
  EXPECT_EQ(bytes->decode(257), "");
  EXPECT_TRUE(bytes->is_special(256));
  EXPECT_EQ(find_mismatch(*bytes, *open_tokenizer(kMegatron)),
            R"(id 0 is "\u0000" in the data and "!" in the model)");
}

class Altered : public ::testing::Test {
 protected:
  std::unique_ptr<Tokenizer> open(const std::string& pointer, const json& value) const {
    json files = {{"tokenizer", read_json(kRecorded + "qwen2/tokenizer.json")}, {"config", json::object()}};
    files[json::json_pointer(pointer)] = value;
    scratch.write("tokenizer.json", files["tokenizer"].dump());
    scratch.write("tokenizer_config.json", files["config"].dump());
    return open_tokenizer(scratch.path());
  }

  testing::Scratch scratch;
};

TEST_F(Altered, WhatWouldGiveOtherIdsIsRefusedByName) {
  const std::vector<std::tuple<std::string, json, std::string>> changes = {
      {"/tokenizer/model/type", "Unigram", "Unigram"},
      {"/tokenizer/model/byte_fallback", true, "byte_fallback"},
      {"/tokenizer/model/dropout", 0.1, "dropout"},
      {"/tokenizer/model/merges/3", "no such", "merge 4"},
      {"/tokenizer/model/vocab/a", 4000000000, "the id 4000000000"},
      {"/tokenizer/model/vocab/a", 0, "id 0 is both"},
      {"/tokenizer/model", {{"type", "BPE"}}, "the form of a tokenizer"},
      {"/tokenizer/model/merges/3", {"a", "b", "c"}, "not a pair"},
      {"/tokenizer/model/end_of_word_suffix", "</w>", "end_of_word_suffix"},
      {"/tokenizer/version", "3.0", "version \"3.0\""},
      {"/tokenizer/normalizer/type", "Precompiled", "Precompiled"},
      {"/tokenizer/pre_tokenizer", {{"type", "UnicodeScripts"}}, "UnicodeScripts"},
      {"/tokenizer/pre_tokenizer/pretokenizers/2", {{"type", "Digits"}}, "after ByteLevel"},
      {"/tokenizer/pre_tokenizer/pretokenizers/0/pattern/Regex", R"((x)\1)", R"(has \1,)"},
      {"/tokenizer/pre_tokenizer/pretokenizers/0/behavior", "Other", "Other"},
      {"/tokenizer/post_processor", {{"type", "Other"}}, "the post_processor \"Other\""},
      {"/tokenizer/post_processor",
       {{"type", "BertProcessing"}, {"cls", {"a", 1}}, {"sep", {"b", 2}}},
       "ends a text with id 2"},
      {"/tokenizer/decoder/type", "WordPiece", "WordPiece"},
      {"/config/split_special_tokens", true, "split_special_tokens"},
      {"/config/fix_mistral_regex", true, "fix_mistral_regex"},
      {"/tokenizer/added_tokens/0/id", 5000, "the id 5000, where transformers gives it"},
      {"/config/added_tokens_decoder", {{"5000", {{"content", "<job>"}}}}, "the id 5000, where transformers"},
      {"/config/added_tokens_decoder", {{"0", 1}}, "malformed added token"},
      {"/config/image_token", "<image>", "image_token"},
      {"/config/auto_map", {{"AutoTokenizer", "own.Tokenizer"}}, "auto_map"},
      {"/config/fast_tokenizer_files", {"tokenizer.4.0.json"}, "fast_tokenizer_files"},
      {"/config/eos_token", "<stop>", "<stop>"}};
  for (const auto& change : changes) {
    EXPECT_THAT([&] { open(std::get<0>(change), std::get<1>(change)); }, is_refused(std::get<2>(change)));
  }
}

TEST_F(Altered, CombiningMarksHaveALimit) {
  std::string marks = "a";
  for (int pair = 0; pair < 1000; ++pair) marks += "\u0307\u0323";
  EXPECT_THAT([&] { encoded(*open_tokenizer(kRecorded + "qwen2"), marks); }, is_refused("combining marks"));
}

TEST_F(Altered, ATokenThatOnlyTheSettingsNameGetsTheNextId) {
  const Index next = open_tokenizer(kRecorded + "qwen2")->vocabulary();
  EXPECT_THAT(encoded(*open("/config/pad_token", "<pad>"), "<pad>"), ElementsAre(next));
}

TEST_F(Altered, TheModelsOwnStopTokensCount) {
  scratch.write("generation_config.json", R"({"eos_token_id": [7, 8]})");
  const auto tokenizer = open("/config/eos_token", {{"content", "<|im_end|>"}});
  EXPECT_EQ(tokenizer->decode(tokenizer->end_of_document()), "<|im_end|>");
  EXPECT_THAT(tokenizer->stop_tokens(), ElementsAre(tokenizer->end_of_document(), 7, 8));
}

}  // namespace
}  // namespace lockstep::text
