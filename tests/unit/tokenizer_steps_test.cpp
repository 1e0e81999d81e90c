#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "core/error.hpp"
#include "core/file.hpp"
#include "support/scratch.hpp"
#include "text/definition.hpp"
#include "text/encoder.hpp"
#include "text/pattern.hpp"
#include "text/tokenizer.hpp"
#include "text/unicode.hpp"

namespace lockstep::text {
namespace {

using nlohmann::json;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class TokenizerSteps : public ::testing::Test {
 protected:
  using Ids = std::vector<std::int32_t>;

  std::unique_ptr<Tokenizer> open(const std::string& base, const json& changes) const {
    const testing::Scratch scratch;
    json files = {{"config", {{"eos_token", "</s>"}}}, {"model", {{"model_type", "llama"}}}};
    if (base == "sentencepiece") {
      scratch.write("tokenizer.model", read_file(folder + "sentencepiece.model"));
    } else {
      files["tokenizer"] = json::parse(read_file(folder + base + ".json"));
    }
    for (const auto& change : changes.items()) files[json::json_pointer(change.key())] = change.value();
    if (files.contains("tokenizer")) scratch.write("tokenizer.json", files["tokenizer"].dump());
    scratch.write("tokenizer_config.json", files["config"].dump());
    scratch.write("config.json", files["model"].dump());
    EXPECT_TRUE(holds_tokenizer(scratch.path()));
    return open_tokenizer(scratch.path());
  }

  std::unique_ptr<Tokenizer> open(const std::string& name) const {
    return open(variants.at(name)["base"], variants.at(name)["changes"]);
  }

  static std::unique_ptr<Tokenizer> recorded_and_exported(const Tokenizer& tokenizer) {
    const testing::Scratch scratch;
    for (const auto& [name, content] : tokenizer_from_json(tokenizer.json())->hugging_face_files())
      scratch.write(name, content);
    return open_tokenizer(scratch.path());
  }

  void expect_ids_of(const std::string& name, const Tokenizer& tokenizer) const {
    for (std::size_t at = 0; at < texts.size(); ++at) {
      const Ids ids = variants.at(name)["ids"][at];
      EXPECT_EQ(tokenizer.encode_prompt(texts[at]), ids) << name << ": " << texts[at];
      EXPECT_EQ(tokenizer.decode_text(ids), variants.at(name)["decoded"][at].get<std::string>()) << name;
    }
  }

  // Stretches of the texts, which may begin and end amid a character.
  std::string random_text(std::mt19937& random, std::size_t size) const {
    std::string text;
    while (text.size() < size) {
      const std::string& source = texts[random() % texts.size()];
      text += source.substr(random() % (source.size() + 1), random() % 30);
    }
    return text;
  }

  static std::vector<std::size_t> ends_of_matches(const Pattern& pattern, std::string_view text) {
    std::vector<std::size_t> ends;
    Search search(pattern);
    search.start(text);
    while (const auto match = search.next()) ends.push_back(match->end);
    return ends;
  }

  std::string folder = LOCKSTEP_SOURCE_DIR "/tests/data/tokenizers/variants/";
  json cases = json::parse(read_file(folder + "cases.json"));
  std::vector<std::string> texts = cases["texts"];
  json variants = cases["variants"];
};

TEST_F(TokenizerSteps, GiveTheIdsAndTextOfTransformersAlsoWhenExported) {
  for (const auto& variant : variants.items()) {
    const auto tokenizer = open(variant.key());
    const auto exported = recorded_and_exported(*tokenizer);
    expect_ids_of(variant.key(), *tokenizer);
    expect_ids_of(variant.key(), *exported);
    EXPECT_EQ(find_mismatch(*tokenizer, *exported), std::nullopt);
  }
  EXPECT_THAT(find_mismatch(*open("prepend"), *open("digits")),
              ::testing::Optional(HasSubstr("in the data")));
}

TEST_F(TokenizerSteps, MarkTheIdsWhoseOffsetsOverlapARange) {
  const std::string& text = texts[3];
  for (const auto& variant : variants.items()) {
    if (variant.key() == "dropped_unknown") continue;  // the library's offsets slip there
    const Definition definition = define(parse_description(open(variant.key())->json()));
    const Encoder encoder(definition);
    for (Index begin = 0; begin + 2 <= std::ssize(text); ++begin) {
      std::vector<std::uint8_t> expected;
      for (const json& offsets : variant.value()["offsets"])
        expected.push_back(offsets[0] < begin + 2 && offsets[1] > begin ? 1 : 0);
      Ids ids;
      std::vector<std::uint8_t> marks;
      encoder.encode_marked(text, {{{begin, begin + 2}}}, ids, marks);
      ASSERT_EQ(marks, expected) << variant.key() << " at " << begin;
    }
  }
}

TEST_F(TokenizerSteps, BytesHaveTheirOwnMarks) {
  const Definition definition = define(parse_description(open_tokenizer("bytes")->json()));
  Ids ids;
  std::vector<std::uint8_t> marks;
  Encoder(definition)
      .encode_marked("a longer stretch é<|endoftext|>ab", {{{2, 4}, {17, 20}, {33, 34}}}, ids, marks);
  EXPECT_THAT(marks,
              ::testing::ElementsAre(0, 0, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 1));
}

TEST_F(TokenizerSteps, ACutNeverChangesTheIds) {
  std::mt19937 random(1);
  for (const auto& variant : variants.items()) {
    const auto tokenizer = open(variant.key());
    int cuts = 0;
    for (int trial = 0; trial < 20; ++trial) {
      const std::string text = random_text(random, 100);
      Ids whole;
      tokenizer->encode(text, whole);
      for (std::size_t seen = 0, last = 0; seen <= text.size(); ++seen) {
        const std::size_t cut = tokenizer->last_cut(std::string_view(text).substr(0, seen));
        if (std::exchange(last, cut) == cut) continue;
        Ids parts;
        tokenizer->encode(text.substr(0, cut), parts);
        tokenizer->encode(text.substr(cut), parts, /*continues=*/true);
        ASSERT_EQ(parts, whole) << variant.key() << ": " << text.substr(0, cut) << " | " << text.substr(cut);
        ++cuts;
      }
    }
    if (variant.key() != "oniguruma" && variant.key() != "empty_matches") {
      EXPECT_GT(cuts, 20) << variant.key();
    }
  }
}

// In quadratic time, this would not end.
TEST_F(TokenizerSteps, EncodeLongRuns) {
  for (const std::string name : {"lstrip", "rstrip", "strip", "o200k", "classes"}) {
    const auto tokenizer = open(name);
    for (const std::string unit : {" ", "A", "\n ", "<think>", "节A"}) {
      std::string text = "a";
      while (text.size() < 100000) text += unit;
      EXPECT_THAT(tokenizer->decode_text(tokenizer->encode_prompt(text + " b")), ::testing::EndsWith("b"));
    }
  }
}

TEST_F(TokenizerSteps, TokensDecodeOneByOneAsTheyDoTogether) {
  for (const std::string name :
       {"prepend", "metaspace_first", "gemma_class_characters", "no_decoder", "digits"}) {
    const auto tokenizer = open(name);
    const Ids ids = tokenizer->encode_prompt(texts[5]);
    std::string text = tokenizer->decode_first(ids.front());
    for (const std::int32_t id : std::span(ids).subspan(1)) text += tokenizer->decode(id);
    EXPECT_EQ(text, variants[name]["decoded"][5].get<std::string>()) << name;
  }
}

TEST_F(TokenizerSteps, Version2OfTheFileMeansTheSame) {
  const json common = json::parse(R"({"/tokenizer/version": "2.0", "/config": {},
                                      "/tokenizer/role_to_token": {"eos_token": "</s>"}})");
  json rewritten = json::parse(R"({
    "metaspace_first_split": {
      "/tokenizer/piece_normalizer":
        {"type": "Metaspace", "replacement": "▁", "prepend": "first", "whitespace_match": "only_space"},
      "/tokenizer/pre_tokenizer": {"type": "Split", "pattern": {"String": "▁"}, "behavior": "MergedWithNext"}},
    "strip": {
      "/tokenizer/normalizer/normalizers/1/pattern/Regex": {"pattern": "\\s{2,}", "syntax": "oniguruma"},
      "/tokenizer/piece_normalizer": {"type": "Metaspace", "replacement": "▁", "prepend": "first"},
      "/tokenizer/pre_tokenizer": null},
    "prefix_space": {"/tokenizer/model/byte_level": true, "/tokenizer/piece_normalizer": {"type": "PrefixSpace"}},
    "both_ends": {
      "/tokenizer/model/byte_level": true, "/tokenizer/pre_tokenizer": null,
      "/tokenizer/post_processor": {"type": "TemplateProcessing", "single": [{"ids": [1]}, {"seq": "A"}, {"ids": [2]}]}}
  })");
  const auto split_by = [](std::string_view pattern) {
    return json{{"type", "Split"},
                {"pattern", {{"Regex", {{"pattern", pattern}, {"syntax", "fancy_regex"}}}}}};
  };
  rewritten["prefix_space"]["/tokenizer/pre_tokenizer"] = split_by(kGpt2Pattern);
  json changes;
  for (const auto& item : rewritten.items()) {
    changes = variants[item.key()]["changes"];
    changes.update(common);
    changes.update(item.value());
    expect_ids_of(item.key(), *recorded_and_exported(*open(variants[item.key()]["base"], changes)));
  }
  changes["/tokenizer/pre_tokenizer"] = split_by("a$");
  EXPECT_THAT([&] { open("characters", changes); }, ThrowsMessage<InputError>(HasSubstr("$ in the syntax")));
}

TEST_F(TokenizerSteps, ScannersMatchWhatTheirExpressionsDo) {
  std::vector<std::string> expressions = {std::string(kGpt2Pattern)};
  for (const char* name : {"o200k", "tekken", "qwen3_5"}) {
    const json& split = variants[name]["changes"]["/tokenizer/pre_tokenizer"]["pretokenizers"][0];
    expressions.push_back(split["pattern"]["Regex"]);
  }
  const std::array<std::string, 16> alphabet = {"a", "S",  "'", "ll", "节", "\u0301", "ǅ", "1",
                                                " ", "\n", "/", "!",  "\t", "\u3000", "ſ", "\r"};
  std::mt19937 random(2);
  for (const std::string& expression : expressions) {
    ASSERT_NE(scanner_for(expression), nullptr);
    std::string text;
    while (text.size() < 100000) text += alphabet[random() % alphabet.size()];
    EXPECT_TRUE(ends_of_matches(Pattern::of_regex(expression), text) ==
                ends_of_matches(Pattern::of_regex("(?:" + expression + ")"), text))
        << expression;
  }
}

TEST_F(TokenizerSteps, CodesAreThoseOfIcu) {
  for (int first = 0x80; first < 0x100; ++first) {
    for (int second = 0; second < 0x100; ++second) {
      for (const char* rest : {"", "a", "\x80", "\xbf\xbf", "\xc0\x80"}) {
        const std::string text = std::string{static_cast<char>(first), static_cast<char>(second)} + rest;
        std::size_t end = 0;
        const std::int32_t code = take_code(text, end);
        ASSERT_EQ(std::pair(code, static_cast<std::int32_t>(end)), wide_code_at(text, 0));
      }
    }
  }
}

TEST_F(TokenizerSteps, ADescriptionIsReadAsTheJsonLibraryReadsIt) {
  const std::string text = R"({"type": "x", "vocab": [1.5, null, {"model": "}"}], "tokenizer": {"model": {
    "merges": [["\"", "\u00e9 "], ["\\", "\n"]],	"vo\u0063ab": {"\"": 0, "é ": 10, "\ud83d\ude42": 2}}}})";
  EXPECT_EQ(json::parse(json_of(parse_description(text))), json::parse(text));

  // Whatever byte is lost or changed, it refuses all that the library refuses.
  for (std::size_t at = 0; at < text.size(); ++at) {
    for (const std::string_view other : {"", "0", ",", "\"", "\\", "]", "\n", "\xff"}) {
      const std::string changed = std::string(text).replace(at, 1, other);
      if (json::accept(changed)) continue;
      EXPECT_THROW(parse_description(changed), InputError) << changed;
    }
    EXPECT_THAT([&] { parse_description(text.substr(0, at)); },
                ThrowsMessage<InputError>(HasSubstr("invalid JSON at line")));
  }
  EXPECT_THAT([&] { parse_description(std::string(100000, '[')); },
              ThrowsMessage<InputError>(HasSubstr("nested")));
  for (const std::string merge : {"1", "[]", R"(["a"])", R"(["a", 1])", R"(["a", "b", "c"])"}) {
    EXPECT_THAT([&] { parse_tokenizer_file(R"({"model": {"merges": [)" + merge + "]}}"); },
                ThrowsMessage<InputError>(HasSubstr("not a pair")));
  }
}

TEST_F(TokenizerSteps, APatternHasLimits) {
  const std::string text(10000, 'a');
  for (const std::string expression : {"(a+)+b", "a*b", "a*+b", "(?=a*)a"}) {
    EXPECT_THAT([&] { ends_of_matches(Pattern::of_regex(expression), text); },
                ThrowsMessage<InputError>(HasSubstr("takes too many steps")));
  }
  const std::vector<std::pair<std::string, std::string>> refused = {
      {"(?m:.)", "the group"},    {"[[:alpha:]]", "POSIX"},  {R"(\p{Other_Thing})", "Other_Thing"},
      {"(a", "unmatched ("},      {"[b-a]", "range"},        {std::string(100, '('), "nesting"},
      {"+", "of nothing"},        {"(?<=a*)b", "supported"}, {"[a", "early end"},
      {"(a*){2}", "may be empty"}};
  for (const auto& one : refused)
    EXPECT_THAT([&] { Pattern::of_regex(one.first); }, ThrowsMessage<InputError>(HasSubstr(one.second)));
}

TEST_F(TokenizerSteps, AModelFileOfAnotherKindIsRefusedByNameAndIsNoTokenizerOfItsDirectory) {
  const std::string model = read_file(folder + "sentencepiece.model");
  // A later field overrides an earlier.
  const std::vector<std::pair<std::string, std::string>> files = {
      {model + "\x12\x02\x18\x01", "Unigram"},
      {model + "\x1a\x09\x0a\x04nfkc\x12\x01x", "rule \"nfkc\""},
      {"IQ== 0\nIg== 1\n", "tiktoken"},
      {model.substr(0, model.size() / 2), "not a whole"}};
  for (const auto& [content, message] : files) {
    const testing::Scratch scratch;
    scratch.write("tokenizer.model", content);
    EXPECT_THAT([&] { open_tokenizer(scratch.path()); }, ThrowsMessage<InputError>(HasSubstr(message)));
    EXPECT_FALSE(holds_tokenizer(scratch.path()));
  }
}

}  // namespace
}  // namespace lockstep::text
