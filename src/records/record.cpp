#include "records/record.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <boost/algorithm/string/trim.hpp>
#include <utility>

#include "core/error.hpp"
#include "core/index.hpp"
#include "text/json.hpp"

namespace lockstep::records {
namespace {

using nlohmann::ordered_json;

// A preference set's `chosen` may be the whole chat, prompt included.
void add_reply(ConversationBuilder& builder, const Fields::Cell& response) {
  text::Conversation& chat = builder.conversation();
  const Index before = std::ssize(chat.is_learned);
  builder.add_messages(response, /*are_learned=*/true);
  const auto added = chat.messages.begin() + before;
  if (added == chat.messages.end() || (*added)["role"] == "assistant") return;
  const auto asked = std::find(chat.messages.begin(), added, *added);
  if (asked == added || std::mismatch(asked, added, added, chat.messages.end()).first != added) {
    throw InputError(fmt::format(
        "{} begins with another prompt than the record's; read it alone, with --columns messages={}",
        in_quotes(response.column), response.column));
  }
  const Index repeated = added - asked;
  chat.messages.erase(added, added + repeated);
  chat.is_learned.erase(chat.is_learned.begin() + before, chat.is_learned.begin() + before + repeated);
}

}  // namespace

Record::Record(std::string_view row, const Columns& columns, std::span<const std::string> unread)
    : columns_(columns), object_(parse(row, unread)), fields_(object_, columns) {}

ordered_json Record::parse(std::string_view row, std::span<const std::string> unread) {
  text::ParsedRecord parsed;
  try {
    parsed = text::parse_record(row, [&](std::string_view column) { return columns_.is_known(column); });
  } catch (const InputError& error) {
    const bool is_an_object = row.substr(row.find_first_not_of(" \t")).starts_with('{');
    throw InputError(fmt::format("{}; mend it{}", error.what(),
                                 is_an_object ? "" : ", or give --format text if the file is plain text"));
  }
  if (!parsed.value.is_object()) {
    throw InputError(
        fmt::format(R"(a JSON {} is not a record; write it as {{"text": "..."}} or {{"messages": [...]}})",
                    parsed.value.type_name()));
  }
  if (parsed.had_half_a_character) notes_.emplace_back("half of an escaped character became U+FFFD");
  auto& members = parsed.value.get_ref<ordered_json::object_t&>();
  members.reserve(members.size() + unread.size());
  for (const std::string& column : unread) members.emplace_back(column, true);
  return std::move(parsed.value);
}

bool Record::has_mapped_text() const {
  const std::optional<Fields::Cell> text = fields_.peek(Field::text);
  return text && columns_.match(Field::text, text->column) == Columns::Match::mapped;
}

bool Record::has_messages_as_prompt() const {
  const auto messages = fields_.peek(Field::messages);
  return messages && !fields_.peek(Field::prompt) && !fields_.peek(Field::input) &&
         awaits_reply(messages->value, columns_);
}

std::optional<Kind> Record::kind() const {
  if (has_mapped_text()) return Kind::documents;
  const bool has_text = fields_.peek(Field::text).has_value();
  // Half of a chat, whose other half may be the text.
  const auto prompt = fields_.peek(Field::prompt);
  if (has_text && (fields_.peek(Field::response) || (prompt && prompt->column == "instruction")))
    return Kind::chats;
  const auto messages = fields_.peek(Field::messages);
  const bool has_list =
      messages &&
      (messages->value.is_array() ||
       (messages->value.is_string() && messages->value.get_ref<const std::string&>().starts_with('[')));
  const bool has_prompt = prompt || fields_.peek(Field::input);
  const auto chosen = fields_.peek(Field::chosen);
  const bool has_pair = chosen && fields_.peek(Field::rejected);
  if (has_pair && has_messages_as_prompt()) return Kind::chat_pairs;
  if (has_list || (has_prompt && fields_.peek(Field::response))) return Kind::chats;
  if (has_text) return Kind::documents;
  if (has_pair) {
    const bool has_messages = holds_messages(chosen->value) || (prompt && holds_messages(prompt->value));
    return has_messages ? Kind::chat_pairs : Kind::text_pairs;
  }
  if (messages || prompt || fields_.peek(Field::response)) return Kind::chats;
  return std::nullopt;
}

void Record::refuse_shape(std::string_view lacking) const {
  throw ShapeError(fmt::format(
      "the record has no {} (it has {}); name the columns of an example with --columns "
      "prompt=NAME,response=NAME or messages=NAME, those of a pair with chosen=NAME,rejected=NAME, "
      "or that of a document with --json-key NAME",
      lacking, fields_.list()));
}

std::vector<std::string> Record::texts(ColumnUse& use) {
  if (kind() == Kind::chats && columns_.match(Field::text, "text") == Columns::Match::usual) {
    throw ShapeError(
        fmt::format("a chat cannot join documents in one dataset; prepare chats on their own{}",
                    fields_.peek(Field::text) ? ", or read only the text with --json-key text" : ""));
  }
  const std::optional<Fields::Cell> cell = fields_.take(Field::text);
  if (!cell) refuse_shape(in_quotes(columns_.name_of(Field::text)));
  shape_ = "text";
  fields_.report("", use);
  if (!cell->value.is_array()) return {cell->text()};
  std::vector<std::string> texts;
  for (ordered_json& item : cell->value) {
    if (!item.is_string()) {
      throw InputError(fmt::format("{} holds a JSON {}; make it a string or a list of strings",
                                   in_quotes(cell->column), item.type_name()));
    }
    texts.push_back(Fields::Cell{cell->column, item}.text());
  }
  return texts;
}

// Sets for preference tuning list bad answers beside good ones.
void Record::check_label() {
  for (const Field field : {Field::label, Field::weight}) {
    const std::optional<Fields::Cell> cell = fields_.take_filled(field);
    if (!cell) continue;
    const std::optional<bool> flag = cell->flag();
    // Such as a topic, or the name of a split.
    if (!flag && (field == Field::label || cell->column.starts_with("train"))) {
      fields_.put_back(*cell);
    } else if (!flag) {
      throw InputError(
          fmt::format("{} is {}, but all examples weigh the same; leave it out with --columns {}=",
                      in_quotes(cell->column), text::excerpt(cell->value, 40), cell->column));
    } else if (!*flag) {
      throw InputError(fmt::format(
          "{} is {}, which marks an answer that is not to be learned; if it means something else, give "
          "--columns {}=",
          in_quotes(cell->column), text::excerpt(cell->value), cell->column));
    }
  }
}

void Record::check_prompt_columns() const {
  const auto column = fields_.find_untaken({"question", "query", "passage", "choices", "options"});
  if (!column || columns_.is_known(*column)) return;
  throw InputError(fmt::format(
      "{0} may be part of the prompt; add it with --columns {2}={1}, or leave it out with --columns {1}=",
      in_quotes(*column), *column,
      fields_.peek(Field::prompt) || fields_.peek(Field::input) ? "context" : "prompt"));
}

void Record::check_media() const {
  if (const auto media = fields_.find_untaken({"image", "images", "audio", "audios", "video", "videos"})) {
    throw InputError(fmt::format(
        "the example has {}, but only text is read; do without it with --columns {}=", in_quotes(*media),
        *media));
  }
}

// In one or more columns, after the turns before it.
void Record::add_prompt(ConversationBuilder& builder, const std::optional<Fields::Cell>& prompt) {
  if (const auto history = fields_.take_filled(Field::history))
    builder.add_messages(*history, /*are_learned=*/true);
  if (prompt && holds_messages(prompt->value)) return builder.add_messages(*prompt, /*are_learned=*/false);
  std::string text = prompt ? prompt->text() : "";
  for (const Field field : {Field::input, Field::context}) {
    const std::optional<Fields::Cell> cell = fields_.take_filled(field);
    const std::string more = cell ? cell->text() : "";
    if (!boost::trim_copy(more).empty()) text += (text.empty() ? "" : "\n\n") + more;
  }
  builder.add("user", std::move(text));
}

// A prompt that has a response.
void Record::add_exchange(ConversationBuilder& builder) {
  const std::optional<Fields::Cell> prompt = fields_.take(Field::prompt);
  const std::optional<Fields::Cell> response = fields_.peek(Field::response);
  if (const auto messages = fields_.peek(Field::messages); messages && !prompt)
    throw InputError(in_quotes(messages->column) + " is empty, so there is nothing to learn; add messages");
  if (!prompt && !fields_.peek(Field::input)) refuse_shape(R"("messages" or "prompt")");
  if (!response) refuse_shape(R"("response")");
  check_prompt_columns();
  shape_ = "prompt and response";
  if (prompt && prompt->column == "instruction") shape_ = response->column == "response" ? "Dolly" : "Alpaca";
  add_prompt(builder, prompt);
}

// Nothing says where among the messages these would belong.
void Record::check_beside_messages(ConversationBuilder& builder) {
  for (const Field field : {Field::history, Field::prompt, Field::input, Field::context}) {
    const std::optional<Fields::Cell> cell = fields_.take_filled(field);
    if (!cell) continue;
    const ordered_json& messages = builder.conversation().messages;
    if (cell->value.is_string() && mentions(messages, cell->text())) continue;
    if (cell->value.is_array()) {
      ColumnUse ignored;
      ConversationBuilder repeated(columns_, ignored);
      repeated.add_messages(*cell, /*are_learned=*/false);
      const ordered_json& start = repeated.conversation().messages;
      if (std::mismatch(start.begin(), start.end(), messages.begin(), messages.end()).first == start.end())
        continue;
    }
    throw InputError(fmt::format(
        "{} holds text that the messages lack; put it into them, or leave it out with --columns {}=",
        in_quotes(cell->column), cell->column));
  }
}

text::Conversation Record::conversation(ColumnUse& use) {
  if (kind() == Kind::documents && !fields_.peek(Field::messages) && !fields_.peek(Field::prompt))
    throw ShapeError("a document cannot join chats in one dataset; prepare documents on their own");
  check_label();
  ConversationBuilder builder(columns_, use);
  text::Conversation& chat = builder.conversation();
  const std::optional<Fields::Cell> system = fields_.take_filled(Field::system);
  if (system) builder.add("system", system->text());

  const std::optional<Fields::Cell> messages = fields_.take_filled(Field::messages);
  if (messages) {
    builder.add_messages(*messages, /*are_learned=*/true);
    shape_ = builder.is_share_gpt() ? "ShareGPT" : "messages";
    check_beside_messages(builder);
  } else {
    add_exchange(builder);
  }
  if (system && chat.messages.size() > 1 && chat.messages[0] == chat.messages[1]) {
    chat.messages.erase(0);
    chat.is_learned.erase(chat.is_learned.begin());
  }

  const auto ends_with_a_reply = [&] {
    return !chat.messages.empty() && chat.messages.back()["role"] == "assistant";
  };
  if (const auto response = messages ? fields_.take_filled(Field::response) : fields_.take(Field::response)) {
    if (holds_messages(response->value) && !(messages && ends_with_a_reply())) {
      add_reply(builder, *response);
    } else if (!ends_with_a_reply()) {
      builder.add("assistant", response->text(), /*is_learned=*/true);
    } else if (!response->value.is_string() ||
               !boost::trim_copy(chat.messages.back()["content"].get<std::string>())
                    .ends_with(boost::trim_copy(response->text()))) {
      throw InputError(
          fmt::format("the messages end with a reply, and {} holds another; remove one, or leave it out with "
                      "--columns {}=",
                      in_quotes(response->column), response->column));
    }
  }
  if (const auto cell = fields_.take_filled(Field::reasoning)) {
    // Some sets have a switch under that name.
    const std::string reasoning = cell->value.is_string() ? cell->text() : "";
    if (reasoning.empty() || reasoning == "on" || reasoning == "off") {
      fields_.put_back(*cell);
    } else if (!mentions(chat.messages, reasoning)) {
      if (!ends_with_a_reply() || chat.messages.back().value("reasoning_content", reasoning) != reasoning) {
        throw InputError(
            fmt::format("{} belongs to no reply without reasoning; move it into its message, or leave it out "
                        "with --columns {}=",
                        in_quotes(cell->column), cell->column));
      }
      chat.messages.back()["reasoning_content"] = reasoning;
    }
  }
  builder.take_variables(fields_);

  check_media();
  if (fields_.peek(Field::chosen) && fields_.peek(Field::rejected))
    notes_.emplace_back("a chat is read and not the pair beside it; --columns COLUMN= leaves the chat out");
  if (std::ranges::count(chat.is_learned, true) == 0)
    throw InputError("it has no reply that counts, so there is nothing to learn; add one");
  bool has_empty_prompt = false;
  bool has_empty_reply = false;
  for (std::size_t at = 0; at < chat.messages.size(); ++at) {
    const ordered_json& message = chat.messages[at];
    if (!is_blank(message["content"]) || message.contains("tool_calls")) continue;
    has_empty_prompt |= message["role"] == "user";
    has_empty_reply = has_empty_reply || chat.is_learned[at];
  }
  if (has_empty_prompt) notes_.emplace_back("a prompt is empty");
  if (has_empty_reply) notes_.emplace_back("an empty reply is learned");
  fields_.report("", use);
  return std::move(chat);
}

}  // namespace lockstep::records
