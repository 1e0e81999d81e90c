#include <gmock/gmock.h>

#include <random>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "records/record.hpp"
#include "text/json.hpp"

namespace lockstep::records {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pair;
using ::testing::ThrowsMessage;

// As in "user:a *assistant:b", with a star for what is learned and JSON for the rest; or the error.
std::string chat_in(const std::string& row, const std::string& mapping = "") try {
  Columns columns;
  if (!mapping.empty()) columns.map(mapping);
  ColumnUse use;
  text::Conversation chat = Record(row, columns).conversation(use);
  std::string shown;
  for (std::size_t at = 0; at < chat.messages.size(); ++at) {
    nlohmann::ordered_json& message = chat.messages[at];
    shown += std::string(at > 0 ? " " : "") + (chat.is_learned.at(at) ? "*" : "") +
             message["role"].get<std::string>() + ":" + message["content"].get<std::string>();
    message.erase("role");
    message.erase("content");
    if (!message.empty()) shown += message.dump();
  }
  return chat.variables.empty() ? shown : shown + " " + chat.variables.dump();
} catch (const InputError& error) {
  return std::string("error: ") + error.what();
}

struct ShapeCase {
  std::string row, expected, mapping;
};

const std::string kAsk = R"({"role": "user", "content": "a"})";
const std::string kAnswer = R"({"role": "assistant", "content": "b"})";

std::string with_messages(const std::string& messages, const std::string& more = "") {
  return R"({"messages": [)" + messages + "]" + (more.empty() ? "" : ", ") + more + "}";
}

// The first reply gets `mark`.
std::string marked(const std::string& mark) {
  return with_messages(kAsk + R"(, {"role": "assistant", "content": "x", )" + mark + "}, " + kAsk + ", " +
                       kAnswer);
}

TEST(RecordShapes, GiveTheirConversation) {
  const std::string plain = "user:a *assistant:b";
  const std::string masked = "user:a assistant:x " + plain;
  const std::string call =
      R"(user:a *assistant:{"tool_calls":[{"type":"function","function":{"name":"f","arguments":{"z":1,"y":null}}}]} tool:{"r": [1, 2]} *assistant:b {"tools":[{"type":"function","function":{"name":"f"}}]})";
  const std::vector<ShapeCase> cases = {
      {R"({"prompt": "a", "response": "b"})", plain},
      {R"({"prompt": "a", "completion": "b", "system": "", "label": true, "messages": null})", plain},
      {R"({"input": "a", "output": "b", "label": "physics", "train": "split-1", "image": null})", plain},
      {R"({"instruction": "a", "input": " ", "output": "b", "text": "### a b"})", plain},
      {R"({"Instruction": "a", "INPUT": "i", "Output": "b"})", "user:a\n\ni *assistant:b"},
      {R"({"prompt": "a", "response": 42})", "user:a *assistant:42"},
      {R"({"prompt": "[{a}]", "response": "[{\"role\": 1}]"})", R"(user:[{a}] *assistant:[{"role": 1}])"},
      {R"({"prompt": "a\ud83d", "response": "\ude00\ud83d\ude00\\ud83d"})", "user:a� *assistant:�😀\\ud83d"},
      {R"({"question": "a", "answer": "b"})", plain, "prompt=question, response=answer"},
      {R"({"Question": "a", "Answer": "b", "prompt": "not this"})", plain, "prompt=question,response=answer"},
      {R"({"instruction": "a", "output": "b"})", plain, "prompt=question,response=answer"},
      {R"({"problem": "a", "response": "b"})", plain, "prompt=question,prompt=problem"},
      {R"({"prompt": "a", "chosen": [)" + kAsk + "," + kAnswer + "]}", plain, "response=chosen"},
      {R"({"prompt": [)" + kAsk + R"(], "chosen": [)" + kAnswer + "]}", plain, "response=chosen"},
      {R"({"input": "b", "output": "a"})", plain, "prompt=output,response=input"},
      {R"({"prompt": "a", "response": "b", "label": false})", plain, "label="},
      {R"({"instruction": "a", "input": "i", "output": "b"})", "user:a\n\ni *assistant:b"},
      {R"({"instruction": "a", "context": "c", "response": "b"})", "user:a\n\nc *assistant:b"},
      {R"({"prompt": "a", "context": "c", "input": "i", "response": "b"})", "user:a\n\ni\n\nc *assistant:b"},
      {R"({"system": "s", "history": [["h", "r"]], "prompt": "a", "response": "b"})",
       "system:s user:h *assistant:r " + plain},
      {R"({"prompt": "a", "reasoning_content": "r", "response": "b"})",
       plain + R"({"reasoning_content":"r"})"},
      {R"({"prompt": [)" + kAsk + "," + kAnswer + "," + kAsk + R"(], "completion": [)" + kAnswer + "]}",
       "user:a assistant:b " + plain},
      {R"({"prompt": "[{\"role\": \"user\", \"content\": \"a\"}]", "completion": "b"})", plain},
      {with_messages(kAsk + "," + kAnswer, R"("text": "a b", "prompt": "a ", "response": "b")"), plain},
      {with_messages(kAsk, R"("response": "b")"), plain},
      {with_messages(R"({"role": "system", "content": "s"},)" + kAsk + "," + kAnswer, R"("system": "s")"),
       "system:s " + plain},
      {with_messages(R"({"role": "developer", "content": "d"}, {"role": "USER", "content": "a"},)" + kAnswer),
       "developer:d " + plain},
      {with_messages(R"({"role": "user", "content": [{"type": "text", "text": "a"}, "2"]},
          {"role": "assistant", "content": [{"type": "thinking", "thinking": "r"}, {"type": "text", "text": "b"}]})"),
       R"(user:a2 *assistant:b{"reasoning_content":"r"})"},
      {R"({"conversations": [{"from": "human", "value": "a", "weight": 0.0}, {"from": "gpt", "value": "b", "weight": 1.0}]})",
       plain},
      {R"({"chat": [{"who": "user", "says": "a"}, {"who": "bot", "says": "b"}]})", plain,
       "messages=chat,role=who,content=says"},
      {marked(R"("weight": 0)"), masked},
      {marked(R"("train": false)"), masked},
      {marked(R"("training": "False")"), masked},
      {marked(R"("loss_mask": 0)"), masked},
      {marked(R"("masked": true)"), masked},
      {marked(R"("weight": null)"), "user:a *assistant:x " + plain},
      {marked(R"("weight": 0.5)"), "user:a *assistant:x " + plain, "weight="},
      {with_messages(
           kAsk + R"(, {"role": "assistant", "content": null, "tool_calls": [{"id": null, "type": "function",
          "function": {"name": "f", "arguments": "{\"z\": 1, \"y\": null}"}}]}, {"role": "tool", "content": {"r": [1, 2]}},)" +
               kAnswer,
           R"("tools": "[{\"type\": \"function\", \"function\": {\"name\": \"f\"}}]")"),
       call},
      {with_messages(
           kAsk +
               R"(, {"role": "assistant", "function_call": {"name": "f", "arguments": {"z": 1, "y": null}}},
          {"role": "function", "content": "{\"r\": [1, 2]}"},)" +
               kAnswer,
           R"("functions": [{"name": "f"}])"),
       call},
      {R"({"conversations": [{"from": "human", "value": "a"},
          {"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"z\": 1, \"y\": null}}"},
          {"from": "observation", "value": "{\"r\": [1, 2]}"}, {"from": "gpt", "value": "b"}], "tools": "[{\"name\": \"f\"}]"})",
       call},
      {with_messages(kAsk + "," + kAnswer,
                     R"("tools": "[]", "chat_template_kwargs": {"enable_thinking": false, "x": null})"),
       plain + R"( {"enable_thinking":false})"}};
  for (const ShapeCase& one : cases) EXPECT_EQ(chat_in(one.row, one.mapping), one.expected) << one.row;
}

TEST(RecordShapes, WhatIsAmbiguousOrWouldBeLostIsRefusedWithItsOption) {
  const std::string both = kAsk + "," + kAnswer;
  const std::vector<ShapeCase> cases = {
      {R"({"prompt": "a", "completion": "b", "label": false})", "give --columns label="},
      {R"({"prompt": "a", "completion": "b", "label": "FALSE"})", "not to be learned"},
      {R"({"prompt": "a", "completion": "b", "weight": 0.3})", "all examples weigh the same"},
      {R"({"question": "a", "answer": "b"})", R"((it has "question", "answer"); name the columns)"},
      {R"({"prompt": "a", "chosen": "b", "rejected": "c"})", R"(no "response" (it has "prompt", "chosen")"},
      {R"({"instruction": "a", "text": "b"})", R"(no "response")"},
      {R"({"prompt": "a", "response": null})", R"("response" (null))"},
      {R"({"prompt": "a", "response": "b", "output": "c"})",
       "--columns response=response or response=output"},
      {R"({"prompt": "a", "prompt": "b", "response": "c"})", "occurs twice"},
      {R"({"prompt": "a", "choices": ["x"], "response": "c"})", "--columns context=choices"},
      {R"({"prompt": "a", "response": "b", "images": ["a.png"]})", "--columns images="},
      {R"({"prompt": "a", "response": 1.5})", "make it a string"},
      {R"({"text": "a"})", "a document cannot join"},
      {R"({"messages": "[{'role': 'user', 'content': 'a'}]"})", "Python's notation"},
      {R"({"messages": ["a", "b"]})", "a JSON string among its messages"},
      {with_messages(both, R"("context": "c")"), "--columns context="},
      {with_messages(both, R"("history": [["h", "r"]])"), "--columns history="},
      {with_messages(both, R"("response": "c")"), "--columns response="},
      {with_messages(kAsk), "nothing to learn"},
      {with_messages(kAsk + R"(, {"role": "assistant", "content": "b", "weight": 0})"), "nothing to learn"},
      {with_messages(R"({"role": "user", "content": "a", "train": true},)" + kAnswer), "--columns train="},
      {with_messages(R"({"role": "critic", "content": "a"})"), R"(the role "critic")"},
      {with_messages(R"({"role": "user", "says": "a"})"), "--columns content=KEY"},
      {with_messages(R"({"role": "user", "content": [{"type": "image_url", "image_url": "a"}]})"),
       "only text"},
      {marked(R"("weight": 0.5)"), "--columns weight="},
      {marked(R"("train_detail": [{"begin_offset": 1}])"), "train_detail"},
      {marked(R"("tool_calls": [{"name": "f", "args": {"a": 1}}])"), "write calls as"},
      {marked(R"("tool_calls": [{"name": "f", "arguments": "{cut"}])"), "invalid JSON"},
      {"{}", "\"promt\" is not a field", "promt=a"},
      {"{}", "write FIELD=COLUMN", "prompt"},
      {R"({"a": "1", "b": "2", "output": "c"})", "--columns prompt=a or prompt=b", "prompt=a,prompt=b"},
      {R"({"text": "a", "response": "b"})", "--columns prompt=NAME"},
      {R"({"conversations": []})", "is empty"},
      {R"({"prompt": "c", "chosen": [)" + both + "]}", "--columns messages=chosen", "response=chosen"},
      {"{}", "two fields", "prompt=a,response=a"}};
  for (const ShapeCase& one : cases)
    EXPECT_THAT(chat_in(one.row, one.mapping), HasSubstr(one.expected)) << one.row;
}

TEST(RecordShapes, TextIsADocumentUnlessAWholeChatStandsBesideIt) {
  Columns columns;
  const auto kind = [&](const char* row) { return Record(row, columns).kind(); };
  EXPECT_EQ(kind(R"({"text": "a", "prompt": "what made it", "label": 0})"), Kind::documents);
  EXPECT_EQ(kind(R"({"text": "a", "conversation": "id-7"})"), Kind::documents);
  EXPECT_EQ(kind(R"({"text": "a", "messages": []})"), Kind::chats);
  EXPECT_EQ(kind(R"({"text": "a", "instruction": "b", "output": "c"})"), Kind::chats);
  EXPECT_EQ(kind(R"({"body": "a"})"), std::nullopt);
  columns.read_text_from("text");
  EXPECT_EQ(kind(R"({"text": "a", "instruction": "b", "output": "c"})"), Kind::documents);
}

TEST(RecordShapes, TellWhichColumnsWereNotUsed) {
  const Columns columns;
  const std::vector<std::string> unread = {"embedding"};
  ColumnUse use;
  Record record(
      with_messages(kAsk + R"(, {"role": "assistant", "content": "", "time": 1})", R"("text": "a")"), columns,
      unread);
  record.conversation(use);
  EXPECT_THAT(use,
              ElementsAre(Pair("embedding", false), Pair("messages", true), Pair("messages.content", true),
                          Pair("messages.role", true), Pair("messages.time", false), Pair("text", false)));
  EXPECT_THAT(record.notes(), ElementsAre("an empty reply is learned"));
}

TEST(RecordShapes, AnUnusedColumnTakesNoMemoryAndAUsedOneHasALimit) {
  std::string numbers = "[0";
  for (int count = 0; count < 1 << 22; ++count) numbers += ",0";
  const std::string row = R"({"empty": [{}], "big": )" + numbers + R"(], "text": ["a", {"big": 1}]})";
  EXPECT_EQ(text::parse_record(row, [](std::string_view key) { return key == "text"; }).value.dump(),
            R"({"empty":null,"big":true,"text":["a",{"big":1}]})");
  EXPECT_THAT([&] { text::parse_record(row); }, ThrowsMessage<InputError>(HasSubstr("over 4194304 values")));
}

// Rows take a quicker way than other JSON does.
TEST(RecordShapes, ARowsStringsAreThoseOfTheLibrary) {
  const std::vector<std::string> pieces = {"a",       "é",       "\\",  "\\\\", "\\\"", "\\n",
                                           "\\/",     "\\b",     "\\x", "\\u",  "00",   "e9",
                                           "\\ud83d", "\\uDE00", "\t",  "\"",   "-"};
  const auto outcome = [](const std::string& row,
                          const std::function<bool(std::string_view)>& keeps) -> std::string {
    try {
      return text::parse_record(row, keeps).value.dump();
    } catch (const InputError& error) {
      return error.what();
    }
  };
  std::mt19937 random(1);
  for (int trial = 0; trial < 5000; ++trial) {
    std::string row = R"({"n": [1.5, "x"], "text": ")";
    for (auto count = random() % 5; count > 0; --count) row += pieces[random() % pieces.size()];
    if (trial % 10 > 0) row += "\"}";
    ASSERT_EQ(outcome(row, [](std::string_view /*key*/) { return true; }), outcome(row, {})) << row;
  }
}

// Any other exception fails the test.
TEST(RecordShapes, AnyValueInAnyPlaceIsReadOrRefused) {
  const std::vector<std::string> keys = {"messages",
                                         "prompt",
                                         "response",
                                         "history",
                                         "tools",
                                         "system",
                                         "role",
                                         "content",
                                         "tool_calls",
                                         "function",
                                         "name",
                                         "arguments",
                                         "weight",
                                         "type",
                                         "text",
                                         "reasoning",
                                         "id",
                                         "documents",
                                         "chat_template_kwargs",
                                         "context",
                                         "masked"};
  const std::vector<std::string> leaves = {"null",           "0",         "1.5",
                                           "true",           R"("")",     R"("user")",
                                           R"("assistant")", R"("tool")", R"("function_call")",
                                           R"("text")",      R"("[]")",   R"("{}")",
                                           R"("[1]")",       kAsk,        kAnswer};
  std::mt19937 random(1);
  const std::function<std::string(int, bool)> value = [&](int depth, bool is_object) {
    std::string text;
    for (auto count = random() % 4; count > 0; --count) {
      text += text.empty() ? "" : ",";
      if (is_object) text += '"' + keys[random() % keys.size()] + "\":";
      text += depth == 0 || random() % 2 == 0 ? leaves[random() % leaves.size()]
                                              : value(depth - 1, random() % 2 == 0);
    }
    return is_object ? "{" + text + "}" : "[" + text + "]";
  };
  const std::string chat = R"({"messages": [)" + kAsk + "," + kAnswer + "]";
  int accepted = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const std::string more = value(3, true).substr(1);
    const std::string tail = more == "}" ? more : "," + more;
    const std::vector<std::string> rows = {R"({"prompt": "a", "completion": "b")" + tail, chat + tail,
                                           with_messages(R"({"from": "gpt", "value": "b")" + tail),
                                           marked(R"("tool_calls": [{"name": "f")" + tail + "]"), "{" + more};
    accepted += chat_in(rows[trial % rows.size()]).starts_with("error") ? 0 : 1;
  }
  EXPECT_GT(accepted, 2000);
}

}  // namespace
}  // namespace lockstep::records
