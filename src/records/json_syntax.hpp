#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

// As much of JSON's syntax as it takes to find where values begin and end. Places are offsets into the text.
namespace lockstep::records {

// The first place from `at` on that is no white space or byte-order mark, or else the text's end.
std::size_t skip_blanks(std::string_view text, std::size_t at);

struct ValueEnd {
  enum class Kind {
    found,        // `at` is just behind the value
    beyond_text,  // more text is needed
    open_string,  // the line ends at `at`, within a string
    no_value      // what is at `at` begins none
  };
  Kind kind;
  std::size_t at = 0;

  bool is_found() const { return kind == Kind::found; }
};

ValueEnd end_of_value(std::string_view text, std::size_t begin);

// The beginning of an object's member: `"key": `.
struct Member {
  std::string_view key;  // as it is written, without the quotes
  std::size_t value;
};

std::optional<Member> member_at(std::string_view text, std::size_t at);

}  // namespace lockstep::records
