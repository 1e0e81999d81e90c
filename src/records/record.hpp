#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.hpp"
#include "records/columns.hpp"
#include "records/messages.hpp"
#include "text/conversation.hpp"

namespace lockstep::records {

enum class Kind { documents, chats, text_pairs, chat_pairs };

constexpr bool are_pairs(Kind kind) { return kind == Kind::text_pairs || kind == Kind::chat_pairs; }

// For preference tuning. Both replies begin with the prompt.
template <class Text>
struct Pair {
  Text prompt, chosen, rejected;
};

// A record is not of the dataset's kind, or of no known shape.
class ShapeError : public InputError {
 public:
  using InputError::InputError;
};

// One row of JSON, read as a document, a chat or a pair in whichever shape it has. Errors are InputError, to
// which the caller adds the place.
class Record {
 public:
  // Keeps references. `unread` names the columns that the file has and the row leaves out.
  Record(std::string_view row, const Columns& columns, std::span<const std::string> unread = {});
  Record(const Record&) = delete;
  Record& operator=(const Record&) = delete;

  // Nothing if it has no known shape.
  std::optional<Kind> kind() const;

  // Each may be called once.
  std::vector<std::string> texts(ColumnUse& use);
  // At least one reply is learned.
  text::Conversation conversation(ColumnUse& use);
  Pair<std::string> text_pair(ColumnUse& use);
  // Strings become messages.
  Pair<text::Conversation> chat_pair(ColumnUse& use);

  // After any: "Alpaca", and what a user should hear of it, as in "an empty reply is learned".
  std::string_view shape() const { return shape_; }
  const std::vector<std::string_view>& notes() const { return notes_; }

 private:
  nlohmann::ordered_json parse(std::string_view row, std::span<const std::string> unread);
  bool has_mapped_text() const;
  bool has_messages_as_prompt() const;
  void check_label();
  void check_prompt_columns() const;
  void check_media() const;
  void add_prompt(ConversationBuilder& builder, const std::optional<Fields::Cell>& prompt);
  void add_exchange(ConversationBuilder& builder);
  std::array<Fields::Cell, 2> take_replies();
  void check_beside_messages(ConversationBuilder& builder);
  [[noreturn]] void refuse_shape(std::string_view lacking) const;

  const Columns& columns_;
  std::string_view shape_;
  std::vector<std::string_view> notes_;
  nlohmann::ordered_json object_;
  Fields fields_;
};

}  // namespace lockstep::records
