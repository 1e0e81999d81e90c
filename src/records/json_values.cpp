#include "records/json_values.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "records/json_syntax.hpp"
#include "records/row_source.hpp"

namespace lockstep::records {
namespace {

// No string holds a line end, so they and the indentation can go.
void append_on_one_line(std::string& rows, std::string_view value) {
  for (std::size_t end = value.find('\n'); end != kNone; end = value.find('\n')) {
    rows.append(value.substr(0, end)) += ' ';
    value.remove_prefix(value.find_first_not_of(" \t\n", end));
  }
  rows += value;
}

class JsonValues : public RowSource {
 public:
  JsonValues(Window text, JsonLayout layout, const Options& options)
      : RowSource(std::move(text), layout.container), layout_(std::move(layout)), is_used_(options.is_used) {
    advance(layout_.array);
  }

  std::vector<std::string> unread_columns() const override { return layout_.other_keys; }

 private:
  bool append_row(std::string& rows) override {
    if (!reach_value()) return false;
    const std::string_view value = whole_value();
    if (value.find(text::kInvalidByte) == kNone) {
      append_on_one_line(rows, value);
    } else {
      refuse_row(window().invalid_text());
    }
    advance(value.size());
    return true;
  }

  // Moves to the next record, past commas and the brackets of arrays, of which several may have been joined.
  bool reach_value() {
    for (std::optional<char> letter; (letter = peek());) {
      if (letter == ',') {
        advance(1);
      } else if (container() == Container::json_array && !is_in_array_) {
        if (letter != '[') fail(0, "more follows the end of the array; remove it, or put it into the array");
        advance(1);
        is_in_array_ = true;
      } else if (is_in_array_ && letter == ']') {
        advance(1);
        is_in_array_ = false;
        if (!layout_.wrapping_key.empty()) finish_wrapping_object();
      } else {
        return true;
      }
    }
    if (is_in_array_) fail(0, "the file ends before its array does; copy it again, or add the `]`");
    return false;
  }

  void finish_wrapping_object() {
    const std::string remedy = fmt::format("take the records out with `jq -c '.{}[]'`", layout_.wrapping_key);
    while (peek() == ',') {
      advance(1);
      if (peek() != '"') break;
      const std::string_view quoted = whole_value();
      const std::string key(quoted.substr(1, quoted.size() - 2));
      if (key == layout_.wrapping_key || (is_used_ && is_used_(key)))
        fail(0, fmt::format("{} stands beside the records, and not in them; move it, or {}", quoted, remedy));
      advance(quoted.size());
      if (peek() != ':') break;
      advance(1);
      peek();
      advance(whole_value().size());
      layout_.other_keys.push_back(key);
    }
    if (peek() != '}')
      fail(0, "the object around the records is not closed; copy the file again, or add the `}`");
    advance(1);
    if (peek()) fail(0, "more follows the object around the records; " + remedy);
  }

  // Moves past blanks.
  std::optional<char> peek() {
    for (std::string_view text; !(text = window().fill(1)).empty();) {
      const std::size_t blanks = skip_blanks(text, 0);
      advance(blanks);
      if (blanks < text.size()) return text[blanks];
    }
    return std::nullopt;
  }

  // After a fault in the brackets or quotes nobody can tell where the next record begins, so it ends the
  // file.
  std::string_view whole_value() {
    ValueEnd end = end_of_value(window().text(), 0);
    while (end.kind == ValueEnd::Kind::beyond_text && window().grow()) end = end_of_value(window().text(), 0);
    if (end.kind == ValueEnd::Kind::open_string)
      fail(end.at, "a string is not closed in its line; write a line break as \\n, and a quote as \\\"");
    if (end.kind == ValueEnd::Kind::no_value)
      fail(0, fmt::format("`{}` stands where a record should begin; mend the one before",
                          window().text().front()));
    if ((end.is_found() ? end.at : window().text().size()) > kLongestRow) {
      fail(0, fmt::format("the record that begins here is longer than {}; divide it, or close its brackets",
                          format_bytes(kLongestRow)));
    }
    if (!end.is_found())
      fail(0,
           "the file ends within the record that begins here; copy it again, or close the record's brackets");
    return window().text().substr(0, end.at);
  }

  void advance(std::size_t bytes) {
    line_ += text::count_line_ends(window().text().substr(0, bytes));
    window().skip(bytes);
  }

  [[noreturn]] void fail(std::size_t at, std::string_view problem) const {
    throw InputError(fmt::format("{}:{}, record {}: {}", window().path(),
                                 line_ + text::count_line_ends(window().text().substr(0, at)), row(),
                                 problem));
  }

  JsonLayout layout_;
  std::function<bool(std::string_view)> is_used_;
  Index line_ = 1;
  bool is_in_array_ = false;
};

}  // namespace

std::unique_ptr<Source> read_json_values(Window window, JsonLayout layout, const Options& options) {
  return std::make_unique<JsonValues>(std::move(window), std::move(layout), options);
}

}  // namespace lockstep::records
