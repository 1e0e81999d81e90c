#include "text/chat.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "text/chat_template.hpp"

namespace lockstep::text {
namespace {

constexpr std::size_t kMostMessages = 100'000;

// After the variables `before`, `after` and `end`, which surround a role and end a turn.
constexpr std::string_view kUsualTemplate = R"(
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- if tools or documents %}
  {{- before + 'system' + after + system }}
  {%- if documents %}
    {{- ('\n\n' if system else '') + '<documents>\n' + documents | map('tojson') | join('\n') + '\n</documents>' }}
  {%- endif %}
  {%- if tools %}
    {{- ('\n\n' if system or documents else '') + '<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools>' }}
  {%- endif %}
  {{- end }}
{%- endif %}
{%- for message in (messages[1:] if (tools or documents) and messages[0].role == 'system' else messages) %}
  {{- before + message.role + after }}
  {%- if message.reasoning_content %}
    {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
  {%- endif %}
  {{- message.content or '' }}
  {%- for call in message.tool_calls or [] %}
    {%- set call = call.function or call %}
    {{- '\n' if message.content or not loop.first }}
    {{- '<tool_call>\n' + {'name': call.name, 'arguments': call.arguments or {}} | tojson + '\n</tool_call>' }}
  {%- endfor %}
  {{- end }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- before + 'assistant' + after }}
{%- endif %}
)";

}  // namespace

ChatFormat::Choice ChatFormat::open(const std::string& source, const Definition& definition) {
  if (source.empty())
    return {.problem =
                "the tokenizer has no chat template; use an instruction-tuned model, or give plain text"};
  try {
    return {.usable = std::make_shared<const ChatTemplate>(source, definition)};
  } catch (const InputError& error) {
    return {.problem = error.what()};
  }
}

ChatFormat::ChatFormat(const Definition& definition, const Encoder& encoder)
    : encoder_(encoder),
      usual_(open(definition.chat_template, definition)),
      with_tools_(definition.tool_use_template.empty() ? usual_
                                                       : open(definition.tool_use_template, definition)) {}

std::vector<std::int32_t> ChatFormat::stop_tokens() const {
  std::vector<std::int32_t> ids;
  for (const ChatTemplate* each : {usual_.usable.get(), with_tools_.usable.get()}) {
    if (each) ids.insert(ids.end(), each->stop_tokens().begin(), each->stop_tokens().end());
  }
  return ids;
}

Chat ChatFormat::encode(const Conversation& conversation, bool open_reply) const {
  const auto tools = conversation.variables.find("tools");
  const Choice& choice = tools == conversation.variables.end() || tools->is_null() ? usual_ : with_tools_;
  if (!choice.usable) throw InputError(choice.problem);
  if (const std::size_t count = conversation.messages.size(); count == 0 || count > kMostMessages)
    throw InputError(fmt::format("a chat has {} messages; give 1 to {}", count, kMostMessages));

  ChatText written = choice.usable->write(conversation, open_reply);
  Chat chat{.notes = std::move(written.notes)};
  encoder_.encode_marked(written.text, written.learned, chat.ids, chat.is_response);
  return chat;
}

std::string usual_chat_template(const Definition& definition) {
  const auto has = [&](std::string_view content) {
    return std::ranges::find(definition.added, content, &AddedToken::content) != definition.added.end();
  };
  const bool llama3 = has("<|start_header_id|>") && has("<|end_header_id|>") && has("<|eot_id|>");
  const std::string_view markers = llama3 ? R"('<|start_header_id|>', '<|end_header_id|>\n\n', '<|eot_id|>')"
                                   : has("<|im_end|>") ? R"('<|im_start|>', '\n', '<|im_end|>\n')"
                                                       : R"('<|im_start|>', '\n', eos_token + '\n')";
  return fmt::format("{}{{%- set before, after, end = {} %}}{}",
                     definition.begin_of_text ? "{{ bos_token }}\n" : "", markers, kUsualTemplate);
}

}  // namespace lockstep::text
