// Links: src/text/jinja/*.cpp src/text/chat_template.cpp src/text/replies.cpp src/text/transcript.cpp
// Links: src/text/json.cpp src/core/file.cpp src/core/interruption.cpp src/core/quantity.cpp -licuuc
#include <sstream>

#include "core/file.hpp"
#include "fuzz/target.hpp"
#include "text/chat_template.hpp"

namespace lockstep::testing {
namespace {

// Each snippet stands before a template that serves, so that all seeds are accepted.
std::vector<std::string> seeds() {
  const std::string directory = LOCKSTEP_SOURCE_DIR "/tests/data/chat-templates/";
  std::vector<std::string> sources;
  for (const char* name : {"brackets", "channels", "gathered", "reasoning"})
    sources.push_back(read_file(directory + name + ".jinja"));
  std::istringstream snippets(read_file(directory + "snippets.txt"));
  for (std::string line; std::getline(snippets, line);) {
    sources.push_back(
        "{% set text, numbers, words, record, people = 'é b', [3, 1], ['a'], {'items': 1}, [{'name': 'a'}] "
        "%}" +
        line + "{% for m in messages %}{{ m.content ~ m.tool_calls ~ tools }}<end>{% endfor %}");
  }
  return sources;
}

void read(std::string_view source) {
  static const text::Definition kDefinition = [] {
    text::Definition definition;
    for (const char* marker : {"<eos>", "<end>", "<done>", "<wait>"})
      definition.added.push_back({marker, static_cast<std::int32_t>(definition.added.size()), true});
    definition.token_names["eos_token"] = "<eos>";
    return definition;
  }();
  static const text::Conversation kConversation = {
      nlohmann::ordered_json::parse(R"([
      {"role": "system", "content": "Sé"}, {"role": "user", "content": "<end>"},
      {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": [1.5]}}}]},
      {"role": "tool", "content": ""}, {"role": "assistant", "content": " A", "reasoning_content": "R"}])"),
      nlohmann::ordered_json::parse(R"({"tools": [{"function": {"name": "f"}}]})")};

  const text::ChatText chat =
      text::ChatTemplate(source, kDefinition).write(kConversation, /*open_reply=*/false);
  Index end = -1;
  for (const Range& range : chat.learned) {
    require(range.begin > end && range.end > range.begin, "the spans are in order, and apart");
    end = range.end;
  }
  require(end <= std::ssize(chat.text), "the spans are within the text");
}

const FuzzTarget kTarget("template", seeds, read);

}  // namespace
}  // namespace lockstep::testing
