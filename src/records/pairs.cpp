// Records for preference tuning, in the forms that TRL's DPOTrainer takes.
#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/index.hpp"
#include "records/record.hpp"
#include "text/unicode.hpp"

namespace lockstep::records {
namespace {

constexpr std::string_view kSameReplies = "the two replies are the same, which teaches nothing";

// As TRL's extract_prompt: what both begin with, but each keeps something.
template <class Sequence>
Index shared_length(const Sequence& chosen, const Sequence& rejected) {
  const auto end = std::mismatch(chosen.begin(), chosen.end(), rejected.begin(), rejected.end()).first;
  return std::max<Index>(std::min({end - chosen.begin(), std::ssize(chosen) - 1, std::ssize(rejected) - 1}),
                         0);
}

// A space goes with the word that follows it.
std::string shared_text(const std::string& chosen, const std::string& rejected) {
  Index length = shared_length(chosen, rejected);
  const bool differ = chosen[length] != rejected[length];
  while (length > 0 && text::is_continuation(chosen[length])) --length;
  return chosen.substr(0, differ && length > 0 && chosen[length - 1] == ' ' ? length - 1 : length);
}

// Removes from `start` the messages that a whole chat repeats, which leaves a system message at most.
void drop_repeated(nlohmann::ordered_json& start, const nlohmann::ordered_json& chat,
                   const std::string& column) {
  for (auto message = start.begin(); message != start.end();) {
    if (mentions(chat, (*message)["content"])) {
      message = start.erase(message);
    } else if ((*message++)["role"] != "system" || chat.front()["role"] == "system") {
      throw InputError(
          fmt::format("{} begins with another prompt than the record's; remove one, or leave the record's "
                      "out, as with --columns prompt=",
                      in_quotes(column)));
    }
  }
}

}  // namespace

std::array<Fields::Cell, 2> Record::take_replies() {
  const std::optional<Fields::Cell> chosen = fields_.take(Field::chosen);
  const std::optional<Fields::Cell> rejected = fields_.take(Field::rejected);
  if (!chosen || !rejected) refuse_shape(chosen ? R"("rejected")" : R"("chosen")");
  check_prompt_columns();
  check_media();
  if (const auto messages = fields_.take_filled(Field::messages); messages && !has_messages_as_prompt()) {
    throw InputError(fmt::format(
        "{0} stands beside a pair; read it as the prompt with --columns prompt={1}, or leave it out "
        "with --columns {1}=",
        in_quotes(messages->column), messages->column));
  }
  if (chosen->value == rejected->value) notes_.push_back(kSameReplies);
  return {*chosen, *rejected};
}

Pair<std::string> Record::text_pair(ColumnUse& use) {
  const auto [chosen, rejected] = take_replies();
  if (kind() == Kind::chat_pairs || holds_messages(rejected.value))
    throw ShapeError(
        "a pair of chats cannot join pairs of plain text; --format chat reads them all as chats");
  for (const Field field : {Field::system, Field::history, Field::input, Field::context, Field::tools,
                            Field::documents, Field::chat_template_kwargs}) {
    if (const auto cell = fields_.take_filled(field)) {
      throw InputError(fmt::format(
          "{} has no place in a pair of plain text; give --format chat, or leave it out with --columns {}=",
          in_quotes(cell->column), cell->column));
    }
  }
  const std::optional<Fields::Cell> prompt = fields_.take(Field::prompt);
  const std::string start = prompt ? prompt->text() : "";
  Pair<std::string> pair{start, start + chosen.text(), start + rejected.text()};
  if (!prompt) pair.prompt = shared_text(pair.chosen, pair.rejected);
  shape_ = prompt ? "pair of texts with a prompt" : "pair of whole texts";
  fields_.report("", use);
  return pair;
}

Pair<text::Conversation> Record::chat_pair(ColumnUse& use) {
  const std::array<Fields::Cell, 2> replies = take_replies();
  ConversationBuilder builder(columns_, use);
  if (const auto system = fields_.take_filled(Field::system)) builder.add("system", system->text());
  if (const auto prompt =
          fields_.take(fields_.take_filled(Field::messages) ? Field::messages : Field::prompt);
      prompt || fields_.peek(Field::input) || fields_.peek(Field::context) || fields_.peek(Field::history))
    add_prompt(builder, prompt);
  builder.take_variables(fields_);
  const text::Conversation& start = builder.conversation();

  bool are_whole = false;
  const auto chat_with = [&](const Fields::Cell& reply) {
    ConversationBuilder own(columns_, use);
    if (holds_messages(reply.value)) {
      own.add_messages(reply, /*are_learned=*/true);
    } else {
      own.add("assistant", reply.text(), /*is_learned=*/true);
    }
    const text::Conversation& added = own.conversation();
    if (added.is_learned.empty() || !added.is_learned.back())
      throw InputError(in_quotes(reply.column) + " does not end with a reply that counts; add one");
    text::Conversation chat{start.messages, start.variables};
    if (added.messages.front()["role"] != "assistant") {
      are_whole = true;
      drop_repeated(chat.messages, added.messages, reply.column);
    }
    chat.messages.insert(chat.messages.end(), added.messages.begin(), added.messages.end());
    return chat;
  };
  Pair<text::Conversation> pair;
  pair.prompt.variables = start.variables;
  pair.chosen = chat_with(replies[0]);
  pair.rejected = chat_with(replies[1]);
  const nlohmann::ordered_json& chosen = pair.chosen.messages;
  const Index length = are_whole ? shared_length(chosen, pair.rejected.messages) : std::ssize(start.messages);
  if (length == 0) {
    throw InputError(
        "the two replies have no prompt in common; add one, or name its column with --columns prompt=NAME");
  }
  pair.prompt.messages = nlohmann::ordered_json(chosen.begin(), chosen.begin() + length);
  shape_ = are_whole ? "pair of whole chats" : "pair of replies with a prompt";
  fields_.report("", use);
  return pair;
}

}  // namespace lockstep::records
