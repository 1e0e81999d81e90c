#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace lockstep::text {

// Moves through a JSON text of many megabytes, of which the caller wants a few parts or a million short
// strings. The library's parser takes several times as long over those. Errors are InputError.
class JsonCursor {
 public:
  // Keeps a reference to the text, which is valid UTF-8.
  explicit JsonCursor(std::string_view text) : text_(text) {}

  // The first byte of the next value; 0 at the end.
  char peek() {
    const std::string_view text = text_;
    std::size_t at = at_;
    while (at < text.size() && (text[at] == ' ' || text[at] == '\n' || text[at] == '\t' || text[at] == '\r'))
      ++at;
    at_ = at;
    return at < text.size() ? text[at] : '\0';
  }

  // `read` is given each key of an object, and takes its value.
  template <class Read>
  void for_each_member(Read read) {
    std::string storage;
    for_each('{', '}', [&] {
      const std::string_view key = take_string(storage);
      expect(':');
      read(key);
    });
  }

  // `read` takes each value of an array.
  template <class Read>
  void for_each_element(Read read) {
    for_each('[', ']', read);
  }

  // The result lies in the text, or in `storage` if it has escapes.
  std::string_view take_string(std::string& storage);
  nlohmann::json take_value();
  // Returns the value's text, which is checked only as far as it takes to find its end.
  std::string_view skip_value() { return skip_value(0); }
  void expect_end();

  // Says what is wrong with the text, and where.
  [[noreturn]] void refuse() const;

 private:
  bool accept(char symbol) {
    if (peek() != symbol) return false;
    ++at_;
    return true;
  }

  void expect(char symbol) {
    if (!accept(symbol)) refuse();
  }

  template <class Read>
  void for_each(char open, char close, Read read) {
    expect(open);
    if (accept(close)) return;
    for (read(); accept(',');) read();
    expect(close);
  }

  void take_escape(std::string& storage);
  std::string_view skip_value(int depth);
  nlohmann::json parse(std::string_view value) const;

  std::string_view text_;
  std::size_t at_ = 0;
};

}  // namespace lockstep::text
