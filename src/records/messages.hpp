#pragma once

#include <string>
#include <string_view>

#include "records/columns.hpp"
#include "text/conversation.hpp"

namespace lockstep::records {

// Whether a column holds messages. A table has them as a string, where an ordinary prompt may begin with a
// bracket too.
bool holds_messages(const nlohmann::ordered_json& value);
// Whether one of the messages has this text. Many datasets repeat a message in a column of its own.
bool mentions(const nlohmann::ordered_json& messages, const std::string& text);
// Whether it is a list of messages, or a string with one, whose last is the user's or a tool's.
bool awaits_reply(nlohmann::ordered_json& messages, const Columns& columns);

// Puts together a conversation in transformers' form, from messages as OpenAI, ShareGPT and their kin write
// them. Errors are InputError, to which the caller adds the place.
class ConversationBuilder {
 public:
  // Keeps references.
  ConversationBuilder(const Columns& columns, ColumnUse& use) : columns_(columns), use_(use) {}

  void add(std::string_view role, std::string content, bool is_learned = false);
  // A list of messages, or of pairs of a prompt and its reply. A message's own weight overrides
  // `are_learned`.
  void add_messages(const Fields::Cell& list, bool are_learned);
  // A record's tools, documents and chat_template_kwargs. Call it after the messages.
  void take_variables(Fields& record);

  bool is_share_gpt() const { return is_share_gpt_; }
  text::Conversation& conversation() { return conversation_; }

 private:
  void add_message(nlohmann::ordered_json& object, const std::string& owner, bool is_learned);

  const Columns& columns_;
  ColumnUse& use_;
  text::Conversation conversation_;
  bool is_share_gpt_ = false;
};

}  // namespace lockstep::records
