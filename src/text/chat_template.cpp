#include "text/chat_template.hpp"

#include <algorithm>

#include "text/json.hpp"

namespace lockstep::text {
namespace {

// Messages for trials, by letter: a question, an answer, one with reasoning, a call, one with reasoning, two
// calls, and a result. Mistral's templates want ids of nine characters.
const nlohmann::ordered_json& trial_message(char letter) {
  static const auto kMessages = [] {
    auto all = nlohmann::ordered_json::parse(R"({
      "q": {"role": "user", "content": "Question"},
      "a": {"role": "assistant", "content": "Answer"},
      "c": {"role": "assistant", "content": "", "tool_calls": [
        {"id": "call00001", "type": "function", "function": {"name": "find", "arguments": {"what": "Thing"}}}]},
      "r": {"role": "tool", "content": "Result", "tool_call_id": "call00001", "name": "find"}})");
    for (const auto& [plain, thoughtful] : {std::pair{"a", "A"}, {"c", "C"}}) {
      nlohmann::ordered_json message = all[plain];
      message["reasoning_content"] = "Thought";
      all[thoughtful] = std::move(message);
    }
    nlohmann::ordered_json two = all["c"];
    two["tool_calls"].push_back(all["c"]["tool_calls"][0]);
    all["d"] = std::move(two);
    return all;
  }();
  return kMessages.at(std::string(1, letter));
}

void add_trial_messages(std::string_view letters, Conversation& conversation) {
  for (const char letter : letters) conversation.messages.push_back(trial_message(letter));
}

const nlohmann::ordered_json& trial_tools() {
  static const auto kTools = nlohmann::ordered_json::parse(R"([{"type": "function", "function": {
    "name": "find", "description": "Finds.", "parameters": {
      "type": "object", "properties": {"what": {"type": "string", "description": "It."}}, "required": ["what"]}}}])");
  return kTools;
}

bool lacks(const Transcript& transcript, Source::Part part) {
  return std::ranges::find(transcript.left_out, part, &Source::part) != transcript.left_out.end();
}

template <class T>
void add_once(std::vector<T>& list, T item) {
  if (std::ranges::find(list, item) == list.end()) list.push_back(std::move(item));
}

bool is_instruction(std::string_view role) { return role == "system" || role == "developer"; }

// A header's token may take the white space after it along, as Phi-3's do. It is still not the reply's.
void skip_spaces_of_header(std::string_view text, const Definition& definition, Range& reply) {
  const std::string_view rest = jinja::strip(text.substr(reply.begin, reply.size()), jinja::Ends::left);
  if (rest.empty() || std::ssize(rest) == reply.size()) return;
  const std::string_view before = jinja::strip(text.substr(0, reply.begin), jinja::Ends::right);
  const auto takes_them = [&](const AddedToken& token) {
    return token.rstrip && before.ends_with(token.content);
  };
  if (std::ranges::any_of(definition.added, takes_them)) reply.begin = reply.end - std::ssize(rest);
}

std::string name_of(const Source& source, const Conversation& conversation) {
  if (source.message == jinja::kNone)
    return source.part == Source::Part::tool ? "the tools" : "the documents";
  const std::string& role = role_of(conversation, source.message);
  const char* what = "the content of";
  if (source.part == Source::Part::call) {
    what = "a tool call in";
  } else if (source.part == Source::Part::reasoning) {
    what = "the reasoning of the last reply that is learned,";
  } else if (role == "tool" || is_instruction(role)) {
    what = role == "tool" ? "the tool's result in" : "the system message,";
  }
  return fmt::format("{} message {}", what, source.message + 1);
}

}  // namespace

ChatTemplate::ChatTemplate(std::string_view source, const Definition& definition)
    : definition_(definition), template_([&] {
        try {
          return jinja::Template(source);
        } catch (const InputError& error) {
          jinja::fail("the chat template cannot be read: {}; {}", error.what(), kAnotherTemplate);
        }
      }()) {
  for (const auto& [name, token] : definition.token_names)
    tokens_.emplace_back(jinja::String(name), jinja::String(token));
  form_.knows_developer = template_.strings().contains("developer");
  needs_tools_ = !try_to_run(trial("qa"));

  const Transcript plain = run(trial("qa"));
  if (lacks(plain, Source::Part::content))
    jinja::fail("the chat template leaves out the content of messages; {}", kAnotherTemplate);
  choose_form_of_calls();
  choose_form_of_reasoning();
  after_user_ = usual_opening("q");
  after_tool_ = try_to_run(trial("qcr"), {.open_reply = true}) ? usual_opening("qcr") : after_user_;
  const jinja::String preamble = jinja::to_lower(jinja::String(preamble_of(plain, 1)));
  if (after_user_.opening.prompt.empty() && preamble.view().find("assistant") != jinja::kNowhere)
    jinja::fail("the chat template does not begin a reply for add_generation_prompt; {}", kAnotherTemplate);
  find_endings();
}

Transcript ChatTemplate::run(const Conversation& conversation, Transcription how) const {
  return transcribe(template_, form_, tokens_, conversation, how);
}

std::optional<Transcript> ChatTemplate::try_to_run(const Conversation& conversation,
                                                   Transcription how) const {
  try {
    return run(conversation, how);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

Conversation ChatTemplate::trial(std::string_view messages) const {
  Conversation conversation;
  add_trial_messages(messages, conversation);
  if (needs_tools_) conversation.variables["tools"] = trial_tools();
  return conversation;
}

// A template that wants the arguments as a string fails on an object, or prints it as Python would.
void ChatTemplate::choose_form_of_calls() {
  for (const bool null : {false, true}) {
    for (const bool text : {false, true}) {
      form_.wants_null_beside_calls = null;
      form_.wants_arguments_as_text = text;
      const std::optional<Transcript> call = try_to_run(trial("qc"));
      if (call && !lacks(*call, Source::Part::call) && call->text.find("{'what'") == jinja::kNowhere) return;
    }
  }
  form_.wants_null_beside_calls = form_.wants_arguments_as_text = false;
}

// transformers gives it under the first two keys. Some templates show it only before a call, or if asked to.
void ChatTemplate::choose_form_of_reasoning() {
  form_.reasoning_keys = {"reasoning_content"};
  for (const char* key : {"thinking", "reasoning", "thought"}) {
    form_.reasoning_keys.emplace_back(key);
    for (const char* messages : {"qA", "qC"}) {
      Conversation conversation = trial(messages);
      conversation.variables["enable_thinking"] = conversation.variables["thinking"] = true;
      const std::optional<Transcript> transcript = try_to_run(conversation);
      if (transcript && !lacks(*transcript, Source::Part::reasoning)) return;
    }
  }
  form_.reasoning_keys.clear();
}

// The last reply, an earlier one and a call may each end with another token.
void ChatTemplate::find_endings() {
  const auto text_between = [&](std::string_view messages, std::string_view first, std::string_view last) {
    const std::string text = try_to_run(trial(messages)).value_or(Transcript()).text;
    const std::size_t begin = text.find(first);
    const std::size_t end = text.rfind(last);
    return begin < end && end != jinja::kNowhere ? text.substr(begin, end - begin) : "";
  };
  const std::string between_calls = text_between("qd", "Thing", "Thing");
  const std::string after_reasoning = text_between("qA", "Thought", "Answer");
  for (const char* messages : {"qa", "qaqa", "qc", "qcra"}) {
    const bool is_call = messages[1] == 'c';
    const std::optional<Transcript> transcript = try_to_run(trial(messages));
    const AddedToken* token =
        transcript ? find_ending(*transcript, 1, is_call ? between_calls : "", definition_) : nullptr;
    if (!token || (is_call && (!token->special || endings_.empty()))) continue;
    // Generation must go on after one that also ends the reasoning, as gpt-oss's <|end|> does.
    if (endings_.empty() || after_reasoning.find(token->content) == jinja::kNowhere)
      add_once(stop_tokens_, token->id);
    add_once(endings_, std::string_view(token->content));
  }
  if (endings_.empty()) {
    jinja::fail("what ends a reply in the chat template is not one of the tokenizer's added tokens; {}",
                kAnotherTemplate);
  }
}

ChatTemplate::UsualOpening ChatTemplate::usual_opening(std::string_view messages) const {
  Conversation start = trial(messages);
  const Transcript prompt = run(start, {.open_reply = true});
  return {opening_after(start, prompt), std::string(tail_of(prompt))};
}

// A further question makes the reply an earlier one, which has no more than a header.
Opening ChatTemplate::opening_after(Conversation& start, const Transcript& prompt) const {
  const auto reply = static_cast<std::int32_t>(start.messages.size());
  add_trial_messages("aq", start);
  const std::optional<Transcript> chat = try_to_run(start);
  return chat ? find_opening(prompt, *chat, reply) : after_user_.opening;
}

// The variables and the system message can change it, as enable_thinking and /no_think do.
Opening ChatTemplate::opening_in(const Conversation& conversation, bool after_tool) const {
  const UsualOpening& usual = after_tool ? after_tool_ : after_user_;
  const bool has_instruction = is_instruction(role_of(conversation, 0));
  if (conversation.variables.empty() && !has_instruction) return usual.opening;
  Conversation start{.variables = conversation.variables};
  if (has_instruction) start.messages.push_back(conversation.messages.front());
  add_trial_messages(after_tool ? "qcr" : "q", start);
  const std::optional<Transcript> prompt = try_to_run(start, {.open_reply = true});
  return !prompt || tail_of(*prompt) == usual.tail ? usual.opening : opening_after(start, *prompt);
}

void ChatTemplate::review(const Conversation& conversation, const Transcript& transcript,
                          std::int32_t last_learned, std::vector<std::string>& notes) const {
  const auto note = [&](std::string text) { add_once(notes, std::move(text)); };
  for (const Source& source : transcript.left_out) {
    if (source.part == Source::Part::reasoning && source.message != last_learned) {
      note("the chat template leaves out the reasoning of earlier replies");
    } else if (source.part == Source::Part::description) {
      note("the chat template leaves out some of what describes the tools or the documents");
    } else if (source.part == Source::Part::extra) {
      note("the chat template leaves out a message's name, or another of its keys");
    } else {
      jinja::fail("the chat template leaves out {}; {}", name_of(source, conversation), kAnotherTemplate);
    }
  }
  const auto has_reasoning = [](const nlohmann::ordered_json& message) {
    const auto reasoning = message.find("reasoning_content");
    return reasoning != message.end() && reasoning->is_string() &&
           !reasoning->get_ref<const std::string&>().empty();
  };
  if (form_.reasoning_keys.empty() &&
      std::any_of(conversation.messages.begin(), conversation.messages.end(), has_reasoning))
    note(
        "the chat template has no place for reasoning, so it goes before the reply, in <think> and </think>");
  for (const auto& item : conversation.variables.items()) {
    if (item.key() == kDateVariable || item.value().empty() || template_.mentions_variable(item.key()))
      continue;
    note("the chat template does not read the variable " + excerpt(item.key(), /*longest=*/40));
  }
}

ChatText ChatTemplate::write(const Conversation& conversation, bool open_reply) const {
  std::int32_t last_learned = jinja::kNone;
  bool has_results = false;
  for (std::size_t message = 0; message < conversation.messages.size() && !open_reply; ++message) {
    if (is_learned(conversation, message)) last_learned = static_cast<std::int32_t>(message);
    has_results |= role_of(conversation, message) == "tool";
  }

  ChatText chat;
  Transcript transcript = run(conversation, {.open_reply = open_reply});
  // A template that was written for prompts cuts off the very reasoning that is to be learned.
  if (std::ranges::any_of(transcript.left_out, [&](const Source& source) {
        return source.part == Source::Part::reasoning && source.message == last_learned;
      })) {
    transcript = run(conversation, {.shielded = last_learned});
    if (preamble_of(transcript, last_learned).find("</think>") != jinja::kNowhere)
      jinja::fail("the chat template closes the reasoning before message {} begins; {}", last_learned + 1,
                  kAnotherTemplate);
    chat.notes.emplace_back("the last reply keeps its reasoning, which the chat template would cut off");
  }
  review(conversation, transcript, last_learned, chat.notes);

  if (last_learned != jinja::kNone) {
    const ReplyMarkers markers{
        .after_user = opening_in(conversation, /*after_tool=*/false),
        .after_tool = has_results ? opening_in(conversation, /*after_tool=*/true) : Opening(),
        .endings = endings_};
    Replies replies = find_replies(transcript, conversation, markers);
    chat.learned = std::move(replies.ranges);
    for (Range& reply : chat.learned) skip_spaces_of_header(transcript.text, definition_, reply);
    if (!replies.all_have_endings)
      chat.notes.emplace_back("the chat template puts no end-of-turn token after a reply");
  }
  chat.text = std::move(transcript.text);
  return chat;
}

}  // namespace lockstep::text
