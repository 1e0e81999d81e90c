// Preference data, from records to samples.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "core/file.hpp"
#include "data/tokens/order.hpp"
#include "prepare/prepare.hpp"
#include "support/scratch.hpp"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Pairs : public ::testing::Test {
 protected:
  using Tokens = std::vector<std::int32_t>;

  // Each entry's ids, of which those to be predicted are inverted.
  std::vector<Tokens> entries_of(const std::string& records, const std::string& columns = "") {
    settings.inputs = {scratch.write("pairs.jsonl", records)};
    settings.columns = {};
    if (!columns.empty()) settings.columns.map(columns);
    prepared = prepare::prepare(settings, comm::Communicator::self());
    const data::Dataset dataset(settings.prefix);
    std::vector<Tokens> entries;
    for (Index entry = 0; entry < dataset.index().entries(); ++entry) {
      const Range tokens = dataset.index().tokens_of(entry);
      Tokens& ids = entries.emplace_back(tokens.size());
      dataset.read(tokens.begin, ids, 10'000);
      for (Index t = 0; t < tokens.size(); ++t)
        ids[t] = dataset.is_predicted(tokens.begin + t) ? ~ids[t] : ids[t];
    }
    return entries;
  }

  std::string refusal(const std::string& records) try {
    return fmt::format("accepted as {} entries", entries_of(records).size());
  } catch (const InputError& error) {
    return error.what();
  }

  static std::string message(std::string_view role, std::string_view content) {
    return fmt::format(R"({{"role": "{}", "content": "{}"}})", role, content);
  }

  const std::string kTestData = LOCKSTEP_SOURCE_DIR "/tests/data/";
  const std::string ask = message("user", "a"), good = message("assistant", "b"),
                    bad = message("assistant", "c");
  const std::string whole =
      R"("chosen": [)" + ask + "," + good + R"(], "rejected": [)" + ask + "," + bad + "]}";
  Scratch scratch;
  prepare::Settings settings{.prefix = scratch / "pairs"};
  prepare::Prepared prepared;
};

TEST_F(Pairs, HaveTheIdsThatTrlGivesThem) {
  const auto cases = nlohmann::json::parse(read_file(kTestData + "trl/ids.json"));
  ASSERT_GT(cases.size(), 20);
  for (const nlohmann::json& one : cases) {
    settings.tokenizer = kTestData + "tokenizers/" + one["tokenizer"].get<std::string>();
    std::vector<Tokens> expected;
    for (const char* reply : {"chosen", "rejected"}) {
      Tokens& ids = expected.emplace_back(one["prompt"].get<Tokens>());
      for (const std::int32_t id : one[reply].get<Tokens>()) ids.push_back(~id);
    }
    EXPECT_EQ(entries_of(one["record"].dump()), expected) << one["tokenizer"] << one["record"];
  }
}

TEST_F(Pairs, AreTheSameInEveryShape) {
  const std::vector<Tokens> expected = entries_of("{" + whole);
  EXPECT_EQ(prepared.kind, records::Kind::chat_pairs);
  EXPECT_THAT(prepared.findings.first_example.text, HasSubstr("is preferred to"));
  const std::string replies = R"("chosen": "b", "rejected": "c"})";
  for (
      const auto& [record, columns] : std::vector<std::pair<std::string, std::string>>{
          {R"({"prompt": "a", )" + whole, ""},
          {R"({"prompt": [)" + ask + "], " + whole, ""},
          {R"({"prompt": [)" + ask + "], " + replies, ""},
          {R"({"messages": [)" + ask + "," + good + "], " + whole, "messages="},
          {R"({"messages": [)" + ask + "], " + replies, ""},
          {R"({"conversations": [{"from": "human", "value": "a"}], "chosen": {"from": "gpt", "value": "b"}, )"
           R"("rejected": {"from": "gpt", "value": "c"}})",
           ""},
          {R"({"conversations": [{"from": "human", "value": "a"}], "good": )" + good + R"(, "bad": )" + bad +
               "}",
           "prompt=conversations,chosen=good,rejected=bad"}}) {
    EXPECT_EQ(entries_of(record, columns), expected) << record;
  }
  const std::vector<Tokens> with_system = entries_of(R"({"system": "s", )" + whole);
  EXPECT_GT(with_system[0].size(), expected[0].size());
  settings.are_chats = true;
  EXPECT_EQ(entries_of(R"({"system": "s", "question": "a", )" + replies, "prompt=question"), with_system);
}

TEST_F(Pairs, FollowMessagesThatAwaitAReplyUnderAnyNameOfTheRole) {
  for (const char* role : {"user", "Human", "prompter", "tool", "ipython", "function", "function_response"}) {
    const std::string messages = "[" + ask + "," + good + "," + message(role, "d") + "]";
    for (const std::string& cell : {messages, nlohmann::json(messages).dump()}) {
      const std::string replies = fmt::format(R"(, "chosen": {}, "rejected": {}}})", good, bad);
      const std::vector<Tokens> expected = entries_of(fmt::format(R"({{"prompt": {}{})", messages, replies));
      EXPECT_EQ(entries_of(fmt::format(R"({{"messages": {}{})", cell, replies)), expected) << cell;
    }
  }
}

TEST_F(Pairs, GiveWayToAChatBesideThem) {
  EXPECT_EQ(entries_of(R"({"messages": [)" + ask + "," + good + "], " + whole).size(), 1);
  EXPECT_THAT(prepared.findings.notes.begin()->first, HasSubstr("not the pair beside it"));
  EXPECT_EQ(entries_of(R"({"prompt": "a", )" + whole, "response=chosen").size(), 1);
  EXPECT_FALSE(data::Dataset(settings.prefix).has_pairs());
}

TEST_F(Pairs, AreRefusedWhereSomethingWouldBeLost) {
  const std::string replies = R"("chosen": "b", "rejected": "c"})";
  const std::string plain = R"({"prompt": "a", )" + replies + "\n";
  for (const auto& [records, expected] : std::vector<std::pair<std::string, std::string>>{
           {R"({"system": "s", "prompt": "a", )" + replies,
            "give --format chat, or leave it out with --columns system="},
           {R"({"question": "a", )" + replies, "--columns prompt=question"},
           {R"({"prompt": "a", "images": ["x"], )" + replies, "only text is read"},
           {R"({"prompt": "z", )" + whole, "begins with another prompt"},
           {R"({"chosen": [)" + good + R"(], "rejected": [)" + bad + "]}", "no prompt in common"},
           {R"({"chosen": [)" + ask + R"(], "rejected": [)" + ask + "]}", "does not end with a reply"},
           {R"({"prompt": "", "chosen": "", "rejected": "c"})", "no token to predict"},
           {"{" + whole + "\n" + R"({"messages": [)" + ask + "," + good + "], " + whole,
            "stands beside a pair"},
           {plain + "{" + whole, "pairs.jsonl:2: a pair of chats cannot join"},
           {plain + R"({"prompt": "a", "chosen": "b"})", R"(has no "rejected")"}}) {
    EXPECT_THAT(refusal(records), HasSubstr(expected)) << records;
  }
}

TEST_F(Pairs, AreSplitPackedAndCutWhole) {
  entries_of(R"({"prompt": "p", "chosen": "a", "rejected": "bb"}
{"prompt": "q", "chosen": "cccccccccccc", "rejected": "d"}
{"prompt": "r", "chosen": "e", "rejected": "f"}
{"prompt": "a long prompt", "chosen": "g", "rejected": "h"}
{"prompt": "s", "chosen": "iiiiiiiii", "rejected": "jjjjjjjjj"})");
  // The inputs, with | before each that sees none before it, and then the pairs' numbers.
  const auto samples_with = [&](data::LongExamples long_examples) {
    const data::Corpus corpus({.path = settings.prefix, .split = {4, 1, 0}, .long_examples = long_examples});
    std::vector<std::string> shown;
    for (const data::PairSet& set : data::open_pairs(corpus, {.sequence = 10, .vocabulary = 257})) {
      for (Index number = 0; number < set.samples->count(); ++number) {
        Tokens inputs(10), targets(10), positions(10), starts(10), pairs(5);
        set.samples->read(number, {inputs, targets, positions, starts, {}, {}, pairs});
        std::string& text = shown.emplace_back();
        for (int t = 0; t < 10 && inputs[t] != 0; ++t) (text += starts[t] == t ? "|" : "") += char(inputs[t]);
        for (const std::int32_t pair : pairs) text += pair < 0 ? "" : fmt::format(" {}", pair);
      }
    }
    return shown;
  };
  EXPECT_THAT(samples_with(data::LongExamples::drop), ElementsAre("|re|rf|pa|pbb 2 0"));
  EXPECT_THAT(samples_with(data::LongExamples::cut),
              ElementsAre("|qccccccc|qd 1", "|re|rf|pa|pbb 2 0", "|siiii|sjjjj 4"));
}

}  // namespace
}  // namespace lockstep::testing
