#include "text/chat.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "text/conversation.hpp"

namespace lockstep::text {
namespace {

// Each reply has the messages before it rendered again.
constexpr std::size_t kMostMessages = 1024;

}  // namespace

ChatFormat::ChatFormat(const Definition& definition, const Encoder& encoder)
    : definition_(definition), encoder_(encoder) {
  if (definition.chat_template.empty()) {
    problem_ = "the tokenizer has no chat template; use an instruction-tuned model, or give plain text";
    return;
  }
  try {
    template_ = jinja::Template(definition.chat_template);
    find_end_of_turn();
  } catch (const InputError& error) {
    problem_ = fmt::format(
        "the tokenizer's chat template is not supported: {}; put one for ChatML or Llama 3's format in "
        "chat_template.jinja beside it",
        error.what());
  }
}

std::string ChatFormat::render(std::span<const Message> messages, bool open_reply) const {
  jinja::List list;
  for (const auto& [role, content] : messages)
    list.emplace_back(jinja::Map{{"role", role}, {"content", content}});
  jinja::Map variables = {{"messages", std::move(list)},
                          {"add_generation_prompt", open_reply},
                          {"tools", nullptr},
                          {"documents", nullptr}};
  variables.insert(definition_.token_names.begin(), definition_.token_names.end());
  return template_.render(std::move(variables));
}

std::vector<std::int32_t> ChatFormat::ids_of(std::span<const Message> messages, bool open_reply) const {
  std::vector<std::int32_t> ids;
  encoder_.encode(render(messages, open_reply), /*find_added=*/true, ids);
  return ids;
}

void ChatFormat::find_end_of_turn() {
  const std::array<Message, 2> trial = {{{"user", "Question"}, {"assistant", "Reply"}}};
  const std::string text = render(trial, /*open_reply=*/false);
  for (const std::string_view reply :
       {"<|im_start|>assistant\nReply", "assistant<|end_header_id|>\n\nReply"}) {
    const std::size_t at = text.find(reply);
    if (at == std::string::npos) continue;
    const std::string prompt = render(std::span(trial).first(1), /*open_reply=*/true);
    if (!prompt.starts_with(text.substr(0, text.find("Reply", at)))) {
      throw InputError("it does not begin a reply for add_generation_prompt");
    }
    for (const AddedToken& token : definition_.added) {
      if (text.compare(at + reply.size(), token.content.size(), token.content) == 0) end_of_turn_ = token.id;
    }
    if (end_of_turn_ == kNoToken)
      throw InputError("what ends a reply is not one of the tokenizer's added tokens");
    return;
  }
  throw InputError("it gives neither ChatML nor Llama 3's format");
}

// The reply begins where its prompt ends. Looking for the format's markers instead would be misled by
// messages that quote them.
void ChatFormat::mark_last_reply(std::span<const Message> messages, Chat& chat) const {
  if (messages.size() == 1) throw InputError("the assistant speaks first; begin with the user or the system");
  const std::vector<std::int32_t> prompt = ids_of(messages.first(messages.size() - 1), /*open_reply=*/true);
  const std::vector<std::int32_t> so_far = ids_of(messages, /*open_reply=*/false);
  const auto begin = std::ranges::mismatch(prompt, so_far).in2;
  const auto end = std::find(so_far.rbegin(), so_far.rend(), end_of_turn_).base();
  const auto agreed = std::ranges::mismatch(so_far, chat.ids).in1;
  const auto prompt_end_of_turn =
      std::find(prompt.begin() + (begin - so_far.begin()), prompt.end(), end_of_turn_);
  if (begin >= end || agreed < end || prompt_end_of_turn != prompt.end()) {
    throw InputError(
        "the chat template rewrites earlier turns, so the replies cannot be told apart; use a plainer one");
  }
  std::fill_n(chat.is_response.begin() + (begin - so_far.begin()), end - begin, 1);
}

Chat ChatFormat::encode(const Conversation& conversation, bool open_reply) const {
  if (!problem_.empty()) throw InputError(problem_);
  if (!conversation.variables.empty()) throw InputError("tools and other variables are not supported");
  std::vector<Message> messages;
  for (const auto& message : conversation.messages) {
    if (message.size() > 2) throw InputError("a message may have only a role and its content");
    messages.push_back({message.at("role"), message.at("content")});
  }
  if (messages.empty() || messages.size() > kMostMessages) {
    throw InputError(fmt::format("a chat has {} messages; give 1 to {}", messages.size(), kMostMessages));
  }
  Chat chat{.ids = ids_of(messages, open_reply)};
  chat.is_response.resize(chat.ids.size());
  for (std::size_t count = 1; count <= messages.size() && !open_reply; ++count) {
    if (!conversation.is_learned.empty() && !conversation.is_learned[count - 1]) continue;
    if (messages[count - 1].role == "assistant") mark_last_reply(std::span(messages).first(count), chat);
  }
  return chat;
}

std::string usual_chat_template(const Definition& definition) {
  const auto has = [&](std::string_view content) {
    return std::ranges::find(definition.added, content, &AddedToken::content) != definition.added.end();
  };
  const bool llama3 = has("<|start_header_id|>") && has("<|end_header_id|>") && has("<|eot_id|>");
  const auto header = [&](const std::string& role) {
    return llama3 ? "<|start_header_id|>" + role + "<|end_header_id|>\n\n" : "<|im_start|>" + role + "\n";
  };
  const std::string chatml_end = has("<|im_end|>") ? "<|im_end|>\n" : "{{ eos_token }}\n";
  return (definition.begin_of_text ? "{{ bos_token }}" : "") + std::string("{% for turn in messages %}") +
         header("{{ turn.role }}") + "{{ turn.content }}" + (llama3 ? "<|eot_id|>" : chatml_end) +
         "{% endfor %}{% if add_generation_prompt %}" + header("assistant") + "{% endif %}";
}

}  // namespace lockstep::text
