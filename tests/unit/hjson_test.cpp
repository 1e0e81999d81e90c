#include "megatron/hjson.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <map>
#include <nlohmann/json.hpp>
#include <random>

#include "core/error.hpp"

namespace lockstep::megatron {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Leaves = std::map<std::string, std::vector<std::string>>;

Leaves leaves_of(std::string_view text) {
  Leaves leaves;
  for (const Leaf& leaf : read_hjson(text, "ds.json").leaves) leaves[leaf.path] = leaf.values;
  return leaves;
}

void flatten(const nlohmann::json& value, const std::string& path, const std::string& holder,
             Leaves& leaves) {
  if (value.is_primitive() && !value.is_null())
    leaves[holder].push_back(value.is_string() ? value.get<std::string>() : value.dump());
  if (value.is_primitive()) return;
  for (const auto& member : value.items()) {
    const std::string below = path.empty() ? member.key() : path + '.' + member.key();
    flatten(member.value(), below, value.is_array() ? path : below, leaves);
  }
}

nlohmann::json random_value(std::mt19937& random, int depth) {
  const std::vector<nlohmann::json> scalars = {nullptr,     true,   false,        -3,        5e8,
                                               1.5e-4,      "auto", "a \"b\" \\", "/x//y#z", "é\n😀",
                                               "{[,:]}'''", "12 a", "plain text"};
  const auto kind = depth == 0 ? 0 : random() % 6;
  if (kind >= 2 || depth == 4) return scalars[random() % scalars.size()];
  nlohmann::json value = kind == 0 ? nlohmann::json::object() : nlohmann::json::array();
  for (auto count = random() % 5; count > 0; --count) {
    const nlohmann::json inner = random_value(random, depth + 1);
    (kind == 0 ? value[fmt::format("key_{}", count)] : value.emplace_back()) = inner;
  }
  return value;
}

// With any of Hjson's liberties.
std::string loosely(const nlohmann::json& value, std::mt19937& random) {
  const auto any = [&](std::vector<std::string> choices) { return choices[random() % choices.size()]; };
  const auto gap = [&] {
    return any({"", " ", "\t", "\r\n", " # }\n", " // \"\r", " /* ]\n */ ", "\u00a0"});
  };
  if (value == "plain text" || value == "12 a" || value == "/x//y#z")
    return value.get<std::string>() + "  \n";
  if (value.is_primitive()) return value.dump(-1, ' ', /*ensure_ascii=*/random() % 2 == 0);
  std::string text = value.is_array() ? "[" : "{";
  for (const auto& member : value.items()) {
    const std::string quote = any({"", "\"", "'"});
    if (value.is_object()) text += fmt::format("{0}{1}{2}{1} {3}:", gap(), quote, member.key(), gap());
    text += gap();
    text += loosely(member.value(), random);
    text += any({",", "\n", " ,", " // c\n,"});
  }
  return text + gap() + (value.is_array() ? "]" : "}");
}

TEST(Hjson, ReadsRandomDocumentsAsTheJsonLibraryDoesHoweverTheyAreSpelled) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 300; ++trial) {
    const nlohmann::json document = random_value(random, 0);
    Leaves expected;
    flatten(document, "", "", expected);
    for (const std::string& text : {document.dump(), "\ufeff" + document.dump(2), loosely(document, random)})
      ASSERT_EQ(leaves_of(text), expected) << text;
  }
}

TEST(Hjson, RefusesEveryTruncationOfADocument) {
  std::mt19937 random(6);
  for (int trial = 0; trial < 20; ++trial) {
    const std::string text = random_value(random, 0).dump(1);
    for (std::size_t length = 0; length < text.size(); ++length)
      ASSERT_THROW(read_hjson(text.substr(0, length), "ds.json"), InputError) << text.substr(0, length);
  }
}

TEST(Hjson, NeedsNoBracesAndKnowsItsLines) {
  const Document document = read_hjson("a: 1\n/*\n*/ b: {\n  c: '''\n x\n y'''\n  d: [1\n2]}", "ds.json");
  std::vector<std::string> found;
  found.reserve(document.leaves.size());
  for (const Leaf& leaf : document.leaves)
    found.push_back(fmt::format("{}:{}={}", leaf.line, leaf.path, fmt::join(leaf.values, "|")));
  EXPECT_THAT(found, ::testing::ElementsAre("1:a=1", "4:b.c=x y", "7:b.d=1|2"));
}

TEST(Hjson, ARepeatedKeyReplacesAllOfTheFirst) {
  const std::string text = R"({"a": {"b": 1}, "ab": 2,
                               "a": {"c": 3}})";
  EXPECT_EQ(leaves_of(text), (Leaves{{"ab", {"2"}}, {"a.c", {"3"}}}));
  EXPECT_EQ(read_hjson(text, "ds.json").repeats.at(0).line, 2);
}

TEST(Hjson, ErrorsNameTheLine) {
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {"", "ds.json is empty"},
           {"[1]", "ds.json:1: the file holds a list"},
           {"{\n\"a\": ,\n}", "ds.json:2: a has no value"},
           {"{\n\"a\" 1}", "ds.json:2: no colon follows `a`"},
           {"{\n\"a\": {\"b\": STAGE}\n}", "ds.json:1: no } closes"},
           {"{\"a\": 1}\n}", "ds.json:2: `}` follows"},
           {"{\"a\": \"b\n}", "ds.json:1: a string lacks"},
           {"{\n“a”: 1}", "ds.json:2: `“a”: 1}` has typographic quotes"},
           {R"({"a": "c:\data"})", "backslash"},
           {"{/* \n", "ds.json:1: this comment never ends"},
           {"a: " + std::string(100'000, '['), "nested over 32"},
           {fmt::format("a: [{}]", fmt::join(std::vector<int>(5000), ",")), "more than 4096 values"},
           {std::string(kMostJsonBytes + 1, ' '), "larger than 1"},
           {std::string("{\"a\": \0}", 8), "is not text"}}) {
    const std::string& bytes = text;
    EXPECT_THAT([&] { read_hjson(bytes, "ds.json"); }, ThrowsMessage<InputError>(HasSubstr(message)));
  }
}

}  // namespace
}  // namespace lockstep::megatron
