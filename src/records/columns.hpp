#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::records {

// What a column can mean. Those from `role` on are a message's.
enum class Field {
  text,
  messages,
  system,
  history,
  prompt,
  input,
  context,
  reasoning,
  response,
  chosen,
  rejected,
  tools,
  documents,
  chat_template_kwargs,
  label,
  role,
  content,
  weight,
  masked,
  tool_calls,
  name,
  tool_call_id,
};
inline constexpr std::size_t kFields = static_cast<std::size_t>(Field::tool_call_id) + 1;

// Which columns hold which field: the usual names, unless the user has given others.
class Columns {
 public:
  // A mapped column wins in the records that have it, so that one mapping serves files of several sources.
  enum class Match { none, usual, mapped };

  // Takes --columns: FIELD=COLUMN reads that column as the field, and COLUMN= leaves it out. Throws
  // InputError.
  void map(std::string_view pairs);
  // Takes --json-key, beside which no other column is text.
  void read_text_from(const std::string& column);

  // In any letter case, as a spreadsheet's header may be.
  Match match(Field field, std::string_view column) const;
  // Its usual name, or the column of --json-key.
  std::string name_of(Field field) const;
  bool is_left_out(std::string_view column) const { return left_out_.contains(column); }
  // Whether a record's column of this name may be a field.
  bool is_known(std::string_view column) const;
  // Those that --columns maps to a field, which some record should have.
  const std::vector<std::string>& expected() const { return expected_; }

 private:
  void map(Field field, const std::string& column);

  std::vector<std::pair<Field, std::string>> mapped_;
  std::optional<std::string> text_key_;
  std::set<std::string, std::less<>> left_out_;
  std::vector<std::string> expected_;
};

bool is_same_name(std::string_view one, std::string_view other);

// For each column that was met, whether a value of it was read. A message's are named as in messages.role.
using ColumnUse = std::map<std::string, bool, std::less<>>;

// Null, "", [] and {}: how tables save a value that is missing.
bool is_blank(const nlohmann::ordered_json& value);

// A record or a message, by field. Errors are InputError, to which the caller adds the place.
class Fields {
 public:
  struct Cell {
    const std::string& column;
    nlohmann::ordered_json& value;

    // Moves the string out. A whole number counts as its digits, which is how a CSV file has it.
    std::string text() const;
    // Nothing if it is not true or false, 1 or 0, or a string that spells one.
    std::optional<bool> flag() const;
    // Its list or object, which a table may hold as a string of JSON. `example` shows the right form.
    nlohmann::ordered_json& structure(std::string_view example) const;
  };

  // Keeps references.
  Fields(nlohmann::ordered_json& object, const Columns& columns);

  // Nothing if all its columns are null or absent. Throws if two have different values.
  std::optional<Cell> take(Field field);
  // The same, but a blank one counts as absent.
  std::optional<Cell> take_filled(Field field);
  // The first that is not null, without taking it.
  std::optional<Cell> peek(Field field) const;
  // Counts a field that was taken as unused after all.
  void put_back(const Cell& cell);

  // The first of `names` that holds a value, was not taken, and is not left out.
  std::optional<std::string> find_untaken(std::initializer_list<std::string_view> names) const;
  // For a message: "id", "question"
  std::string list() const;
  // `owner` is the column that holds this message; empty for a record.
  void report(std::string_view owner, ColumnUse& use) const;

 private:
  // How the columns that count for the field match it.
  Columns::Match best_match(Field field) const;

  nlohmann::ordered_json& object_;
  const Columns& columns_;
  std::vector<bool> taken_;
};

// A column's name for a message: quoted, short, and without control characters.
std::string in_quotes(std::string_view column);

}  // namespace lockstep::records
