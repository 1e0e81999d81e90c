#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "core/file.hpp"
#include "support/scratch.hpp"
#include "text/conversation.hpp"
#include "text/definition.hpp"
#include "text/tokenizer.hpp"
#include "text/transcript.hpp"

namespace lockstep::text {
namespace {

class Chats : public ::testing::Test {
 protected:
  using Json = nlohmann::ordered_json;
  using Refusals = std::vector<std::pair<std::string, std::string>>;

  static std::string recorded(const std::string& name) {
    return read_file(LOCKSTEP_SOURCE_DIR "/tests/data/chat-templates/" + name);
  }

  static auto refuses(const std::string& part) {
    return ::testing::ThrowsMessage<InputError>(::testing::HasSubstr(part));
  }

  // A token for each byte, and some markers. `chat_template` is a source, or a list of named ones.
  static std::unique_ptr<Tokenizer> tokenizer_with(const nlohmann::json& chat_template) {
    nlohmann::json file =
        nlohmann::json::parse(open_tokenizer("bytes")->hugging_face_files().front().content);
    std::size_t id = file["model"]["vocab"].size();
    for (const char* marker : {"<eos>", "<turn>", "<end>", "<done>", "<wait>", "<call>", "</call>", "<user>",
                               "<assistant>", "<strips>", "<|im_end|>"}) {
      file["added_tokens"].push_back({{"id", id++},
                                      {"content", marker},
                                      {"special", true},
                                      {"normalized", false},
                                      {"rstrip", marker == std::string("<strips>")}});
    }
    const nlohmann::json description = {
        {"type", "hugging_face"},
        {"tokenizer", file},
        {"config", {{"eos_token", "<eos>"}, {"chat_template", chat_template}}}};
    return tokenizer_from_json(description.dump());
  }

  // With brackets around what is learned.
  static std::string shown(const Tokenizer& tokenizer, const Conversation& conversation,
                           bool open_reply = false) {
    const Chat chat = tokenizer.encode_chat(conversation, open_reply);
    std::string text;
    for (std::size_t at = 0; at < chat.ids.size(); ++at) {
      if (chat.is_response[at] && (at == 0 || !chat.is_response[at - 1])) text += "⟦";
      text += tokenizer.decode(chat.ids[at]);
      if (chat.is_response[at] && (at + 1 == chat.ids.size() || !chat.is_response[at + 1])) text += "⟧";
    }
    return text;
  }

  static Conversation chat(const std::string& messages, const std::string& variables = "{}") {
    return {Json::parse("[" + messages + "]"), Json::parse(variables)};
  }

  static std::string rendered(const std::string& source, const Json& variables = Json::object()) {
    return transcribe(jinja::Template(source), {}, {}, {.variables = variables}, {}).text;
  }

  // Writes what `content` makes of each message m.
  static std::string simple(const std::string& content = "m.content") {
    return "{% for m in messages %}<turn>{{ m.role }} {{ " + content +
           " }}<end>{% endfor %}{{ '<turn>assistant ' if add_generation_prompt }}";
  }

  const std::string question = R"({"role": "user", "content": "Q"},)";
  const std::string answer = R"({"role": "assistant", "content": "A"})";
  const std::string thought = R"({"role": "assistant", "content": "A", "reasoning_content": "R"})";
  const std::string call = R"({"role": "assistant", "content": "",
      "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]},)";
  const std::string result = R"({"role": "tool", "content": "T"},)";
};

TEST_F(Chats, TheEngineRendersAsJinja2Does) {
  const Json cases = Json::parse(recorded("cases.json"));
  for (const Json& each : cases) {
    if (!each.contains("source")) continue;
    EXPECT_EQ(rendered(each["source"], cases[0]["variables"]), each["text"].get<std::string>())
        << each["source"];
  }
}

TEST_F(Chats, TheEngineNamesWhatItRefusesAndTheLine) {
  const Refusals refusals = {
      {"a\n{% include 'b' %}", "line 2: the statement `include`"},
      {"\n\n{{ 1 | wordwrap }}", "line 3: the filter `wordwrap`"},
      {"{{ 1 is filter }}", "the test `filter`"},
      {"{{ lipsum() }}", "the function `lipsum`"},
      {"{{ [].append(1) }}", "the function `append`"},
      {"{{ 'a'.zfill(3) }}", "the method `zfill`"},
      {"{{ 'a' | indent(wide=1) }}", "`wide`"},
      {"{{ strftime_now('%9999Y') }}", "the time format `%9`"},
      {"{% if true %}", "`endif` is missing"},
      {"{% break %}", "unexpected `break`"},
      {"{{ 'a", "a string has no end"},
      {"{{ missing.key }}", "`key` of an undefined value"},
      {"{{ 'a' + 1 }}", "`+` does not apply to a string and a whole number"},
      {"{{ 2 ** 64 }}", "64 bits"},
      {"{{ raise_exception('no') }}", "objects: no"},
      {"{{ " + std::string(100, '(') + "1" + std::string(100, ')') + " }}", "nested too deep"},
      {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "too deeply"},
      {"{% set s = namespace(v=1) %}{% for i in range(999) %}{% set s.v = [s.v] %}{% endfor %}",
       "nested over"},
      {"{% set s = namespace(v='a') %}{% for i in range(99) %}{% set s.v = s.v ~ s.v %}{% endfor %}",
       "for a chat of this size"},
      {"{% for a in range(9999) %}{{ ('a' * 9999) | length }}{% endfor %}", "too many steps"},
      {"{{ range(10 ** 12) }}", "too much memory"},
      {std::string(2 << 20, 'a'), "longer than 1 MiB"}};
  for (const auto& refusal : refusals) EXPECT_THAT([&] { rendered(refusal.first); }, refuses(refusal.second));
}

TEST_F(Chats, TextsAndSpansAreThoseOfTransformers) {
  for (const Json& each : Json::parse(recorded("cases.json"))) {
    if (!each.contains("texts")) continue;
    for (const auto& item : each["texts"].items()) {
      SCOPED_TRACE(item.key() + ", " + each["name"].get<std::string>());
      const auto tokenizer = tokenizer_with(recorded(item.key() + ".jinja"));
      Conversation conversation{each["messages"], each["variables"]};
      std::string expected = item.value()[0];
      if (const std::size_t joint = expected.find("⟧⟦"); joint != std::string::npos) expected.erase(joint, 6);
      if (expected.ends_with("⟦⟧")) expected.resize(expected.size() - 6);
      EXPECT_EQ(shown(*tokenizer, conversation), expected);
      conversation.messages.erase(conversation.messages.size() - 1);
      EXPECT_EQ(shown(*tokenizer, conversation, /*open_reply=*/true), item.value()[1].get<std::string>());
    }
  }
}

TEST_F(Chats, GenerationStopsAtWhatEndsAReplyOrACall) {
  for (const auto& [name, expected] : Refusals{{"reasoning", "<eos><end>"},
                                               {"brackets", "<eos>"},
                                               {"channels", "<eos><done><wait>"},
                                               {"gathered", "<eos><end>"},
                                               {"unclosed", "<eos><user>"}}) {
    const auto tokenizer = tokenizer_with(recorded(name + ".jinja"));
    EXPECT_EQ(tokenizer->decode_text(tokenizer->stop_tokens()), expected);
  }
}

TEST_F(Chats, OnlyChosenRepliesAreLearned) {
  Conversation conversation = chat(question + answer + "," + answer + "," + answer);
  conversation.is_learned = {true, false, true, false};
  EXPECT_EQ(shown(*tokenizer_with(simple()), conversation),
            "<turn>user Q<end><turn>assistant A<end><turn>assistant ⟦A<end>⟧<turn>assistant A<end>");
}

TEST_F(Chats, AHeaderThatTakesSpacesAlongIsNotLearned) {
  const auto tokenizer = tokenizer_with(
      "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<strips>\n' }}{{ m.content }}<end>{% "
      "endfor %}"
      "{{ '<strips>\n' if add_generation_prompt }}");
  EXPECT_EQ(shown(*tokenizer, chat(question + R"({"role": "assistant", "content": " A"})")),
            "<user>Q<end><strips>⟦A<end>⟧");
}

TEST_F(Chats, GenerationTagsDoNotMoveTheSpans) {
  EXPECT_EQ(
      shown(*tokenizer_with("{% generation %}" + simple() + "{% endgeneration %}"), chat(question + answer)),
      "<turn>user Q<end><turn>assistant ⟦A<end>⟧");
}

TEST_F(Chats, ATemplateThatCannotServeIsRefusedOnlyForChats) {
  const Refusals refusals = {
      {"{% if %}", "cannot be read: line 1"},
      {"{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}", "add_generation_prompt"},
      {"{% for m in messages %}<turn>{{ m.content }}<stop>{% endfor %}",
       "not one of the tokenizer's added tokens"},
      {simple("m.text"), "leaves out the content"}};
  for (const auto& [source, message] : refusals) {
    const auto tokenizer = tokenizer_with(source);
    EXPECT_EQ(tokenizer->encode_prompt("text").size(), 4U);
    EXPECT_THAT([&] { tokenizer->encode_chat(chat(question + answer), false); }, refuses(message));
  }
}

TEST_F(Chats, WhatATemplateLeavesOutIsAnError) {
  const auto tokenizer = tokenizer_with(simple("m.content[:9] if m.role in ['user', 'assistant']"));
  const std::vector<std::pair<Conversation, std::string>> cases = {
      {chat(question + answer, R"({"tools": [{"function": {"name": "f"}}]})"), "the tools"},
      {chat(question + answer, R"({"documents": [{"text": "D"}]})"), "the documents"},
      {chat(question + call + answer), "a tool call in message 2"},
      {chat(question + result + answer), "the tool's result in message 2"},
      {chat(R"({"role": "system", "content": "S"},)" + question + answer), "the system message, message 1"},
      {chat(R"({"role": "user", "content": "A long question"},)" + answer), "the content of message 1"}};
  for (const auto& each : cases) {
    for (const bool open_reply : {false, true}) {
      EXPECT_THAT(
          [&] { tokenizer->encode_chat(each.first, open_reply); },
          refuses("leaves out " + each.second + "; give another with `prepare --chat-template FILE`"));
    }
  }
  Conversation late = chat(question + thought + "," + question + answer);
  late.is_learned = {false, true, false, false};
  EXPECT_THAT([&] { tokenizer_with(recorded("reasoning.jinja"))->encode_chat(late, false); },
              refuses("the reasoning of the last reply that is learned, message 2"));
}

TEST_F(Chats, LesserChangesAreNoted) {
  using ::testing::ElementsAre;
  using ::testing::HasSubstr;
  const auto notes = [](const std::string& source, const Conversation& conversation) {
    return tokenizer_with(source)->encode_chat(conversation, false).notes;
  };
  EXPECT_THAT(notes(recorded("reasoning.jinja"), chat(question + thought)), ElementsAre());
  EXPECT_THAT(notes(recorded("reasoning.jinja"), chat(question + thought + "," + question + thought)),
              ElementsAre(HasSubstr("reasoning of earlier replies")));
  EXPECT_THAT(notes(simple(), chat(question + thought)), ElementsAre(HasSubstr("no place for reasoning")));
  EXPECT_THAT(notes(simple(), chat(question + answer, R"({"effort": "low"})")),
              ElementsAre(HasSubstr("\"effort\"")));
  EXPECT_THAT(notes(simple(), chat(R"({"role": "user", "content": "Q", "name": "N"},)" + answer)),
              ElementsAre(HasSubstr("name")));
  EXPECT_THAT(notes(recorded("unclosed.jinja"), chat(question + answer)),
              ElementsAre(HasSubstr("no end-of-turn")));
  // A switch that the template acts on is not lost.
  EXPECT_THAT(notes(simple("m.content.replace('/quick', '') | trim"),
                    chat(R"({"role": "system", "content": "Be kind. /quick\n"},)" + question + answer)),
              ElementsAre());
}

TEST_F(Chats, TheLastReplyKeepsReasoningThatATemplateWouldCutOff) {
  const auto tokenizer = tokenizer_with(simple("m.content.split('</think>')[-1] | trim") +
                                        "{{ '<think>\n' if add_generation_prompt }}");
  const std::string within = R"({"role": "assistant", "content": "<think>\nR\n</think>\n\nA"})";
  for (const std::string& reply : {thought, within}) {
    const Conversation conversation = chat(fmt::format("{0}{1},{0}{1}", question, reply));
    EXPECT_EQ(shown(*tokenizer, conversation),
              "<turn>user Q<end><turn>assistant ⟦A<end>⟧<turn>user Q<end><turn>assistant "
              "<think>\n⟦R\n</think>\n\nA<end>⟧");
    EXPECT_THAT(tokenizer->encode_chat(conversation, false).notes,
                ::testing::Contains(::testing::HasSubstr("keeps")));
  }
}

TEST_F(Chats, ADeveloperIsTheSystemUnlessTheTemplateKnowsBetter) {
  const Conversation conversation = chat(R"({"role": "developer", "content": "D"})");
  EXPECT_EQ(shown(*tokenizer_with(simple()), conversation), "<turn>system D<end>");
  EXPECT_EQ(shown(*tokenizer_with(simple("m.content ~ ('!' if m.role == 'developer')")), conversation),
            "<turn>developer D!<end>");
}

TEST_F(Chats, TheDateIsFixedUnlessItIsGiven) {
  const std::string source = "{{ strftime_now('%a %d %b %Y, day %j, %H:%M') }}";
  EXPECT_EQ(rendered(source), "Fri 26 Jul 2024, day 208, 00:00");
  EXPECT_EQ(rendered(source, {{"template_date", "2028-02-29"}}), "Tue 29 Feb 2028, day 060, 00:00");
  for (const char* date : {"2027-02-29", "today"})
    EXPECT_THAT([&] { rendered(source, {{"template_date", date}}); }, refuses("is not a date"));
}

TEST_F(Chats, ToolsChooseTheNamedTemplateAlsoAfterExport) {
  const auto named = tokenizer_with(
      {{{"name", "tool_use"}, {"template", "{{ tools[0].name }}{{ tools | length }}" + simple()}},
       {{"name", "default"}, {"template", simple()}}});
  const testing::Scratch exported;
  for (const NamedFile& file : named->hugging_face_files()) exported.write(file.name, file.content);
  const testing::Scratch in_files;
  for (const NamedFile& file : tokenizer_with(simple())->hugging_face_files())
    in_files.write(file.name, file.content);
  std::filesystem::create_directory(in_files / "additional_chat_templates");
  in_files.write("additional_chat_templates/tool_use.jinja",
                 "{{ tools[0].name }}{{ tools | length }}" + simple());
  for (const auto& tokenizer : {tokenizer_from_json(named->json()), open_tokenizer(exported.path()),
                                open_tokenizer(in_files.path())}) {
    EXPECT_THAT(shown(*tokenizer, chat(question + answer)), ::testing::StartsWith("<turn>"));
    EXPECT_THAT(shown(*tokenizer, chat(question + answer, R"({"tools": [{"name": "f"}]})")),
                ::testing::StartsWith("f1<turn>"));
  }
}

TEST_F(Chats, TheUsualTemplateHasAPlaceForEverything) {
  const auto tokenizer = tokenizer_with("")->with_usual_chat_template();
  const std::string system = R"({"role": "system", "content": "S"},)";
  EXPECT_EQ(shown(*tokenizer, chat(system + question + answer)),
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n⟦A<|im_"
            "end|>⟧\n");
  EXPECT_EQ(shown(*tokenizer, chat(system + question + call + result + thought,
                                   R"({"tools": [{"name": "f"}], "documents": [{"text": "D"}]})")),
            R"(<|im_start|>system
S

<documents>
{"text": "D"}
</documents>

<tools>
{"name": "f"}
</tools><|im_end|>
<|im_start|>user
Q<|im_end|>
<|im_start|>assistant
⟦<tool_call>
{"name": "f", "arguments": {"x": 1}}
</tool_call><|im_end|>⟧
<|im_start|>tool
T<|im_end|>
<|im_start|>assistant
⟦<think>
R
</think>

A<|im_end|>⟧
)");
}

// Rendering each prefix, or any other quadratic way, would take hours.
TEST_F(Chats, AChatMayBeVeryLong) {
  const auto tokenizer = tokenizer_with(recorded("reasoning.jinja"));
  Conversation conversation;
  for (int turn = 0; turn < 100'000; ++turn)
    conversation.messages.push_back(message_of(turn % 2 ? "user" : "assistant", "ab"));
  const Chat encoded = tokenizer->encode_chat(conversation, false);
  EXPECT_EQ(std::ranges::count(encoded.is_response, 1), 3 * 50'000);
  conversation.messages.push_back(message_of("user", "ab"));
  EXPECT_THAT([&] { tokenizer->encode_chat(conversation, false); }, refuses("100001 messages"));
}

}  // namespace
}  // namespace lockstep::text
