#pragma once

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

enum class Kind { documents, chats };

// A record is not of the dataset's kind, or of no known shape.
class ShapeError : public InputError {
 public:
  using InputError::InputError;
};

// One row of JSON, read as a document or a chat in whichever shape it has. Errors are InputError, to which
// the caller adds the place.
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

  // After either: "Alpaca", and what a user should hear of it, as in "an empty reply is learned".
  std::string_view shape() const { return shape_; }
  const std::vector<std::string_view>& notes() const { return notes_; }

 private:
  nlohmann::ordered_json parse(std::string_view row, std::span<const std::string> unread);
  bool has_mapped_text() const;
  void check_label();
  void add_exchange(ConversationBuilder& builder);
  void check_beside_messages(ConversationBuilder& builder);
  [[noreturn]] void refuse_shape(std::string_view lacking) const;

  const Columns& columns_;
  std::string_view shape_;
  std::vector<std::string_view> notes_;
  nlohmann::ordered_json object_;
  Fields fields_;
};

}  // namespace lockstep::records
