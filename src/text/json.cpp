#include "text/json.hpp"

#include <fmt/core.h>
#include <unicode/utf16.h>

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "text/json_cursor.hpp"
#include "text/unicode.hpp"

namespace lockstep::text {
namespace {

constexpr int kDeepestNesting = 256;
constexpr std::string_view kNan = "NaN";
constexpr std::size_t kEscape = 6;  // the bytes of \uXXXX

[[noreturn]] void refuse_nesting() {
  throw InputError(fmt::format("JSON nested over {} deep", kDeepestNesting));
}

// Names the place that follows the text `before`: in a row of data, or in a whole file.
using Place = std::string (*)(std::string_view before);

std::string byte_after(std::string_view before) { return fmt::format("byte {}", before.size() + 1); }

std::string line_and_column_after(std::string_view before) {
  const std::string_view line = before.substr(before.rfind('\n') + 1);
  return fmt::format("line {}, column {}", std::ranges::count(before, '\n') + 1,
                     std::ssize(line) - std::ranges::count_if(line, is_continuation) + 1);
}

[[noreturn]] void refuse(const std::string& place, std::string_view problem) {
  throw InputError(fmt::format("invalid JSON at {} ({})", place, problem));
}

// The library would take it for the end, and drop what follows.
void refuse_zero_byte(std::string_view text, Place place) {
  if (const std::size_t zero = text.find('\0'); zero != std::string_view::npos)
    refuse(place(text.substr(0, zero)), "a zero byte");
}

// Of the escape \uXXXX at `at`; 0 if there is none.
unsigned escaped_unit(std::string_view text, std::size_t at) {
  unsigned unit = 0;
  if (at + kEscape <= text.size() && text.substr(at, 2) == "\\u")
    std::from_chars(&text[at + 2], text.data() + at + kEscape, unit, 16);
  return unit;
}

struct Repairs {
  std::vector<std::size_t> nans;  // their places
  bool half_a_character = false;
};

// Limits the nesting, and replaces what Python writes and JSON lacks, except NaN.
Repairs make_parsable(std::string& text) {
  constexpr std::string_view kInfinity = "Infinity";
  Repairs repairs;
  int depth = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (letter != '\\') continue;
      const unsigned unit = escaped_unit(text, at);
      if (U16_IS_LEAD(unit) && U16_IS_TRAIL(escaped_unit(text, at + kEscape))) {
        at += kEscape;
      } else if (U16_IS_SURROGATE(unit)) {
        text.replace(at, kEscape, "\\ufffd");
        repairs.half_a_character = true;
      }
      ++at;
    } else if (letter == '[' || letter == '{') {
      if (++depth > kDeepestNesting) refuse_nesting();
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if (letter == 'N' && text.compare(at, kNan.size(), kNan) == 0) {
      repairs.nans.push_back(at);
    } else if (letter == 'I' && text.compare(at, kInfinity.size(), kInfinity) == 0) {
      text.replace(at, kInfinity.size(), "1e308   ");
    }
  }
  return repairs;
}

// Tables write NaN for a missing value. Each makes the text a byte longer.
std::string with_nulls(std::string_view text, const std::vector<std::size_t>& nans) {
  std::string result;
  std::size_t copied = 0;
  for (const std::size_t nan : nans) {
    result.append(text.substr(copied, nan - copied)).append("null");
    copied = nan + kNan.size();
  }
  return result.append(text.substr(copied));
}

// The library's message without its code, its place and its quotation of the input, which can be huge.
std::string_view reason(std::string_view message) {
  message = message.substr(0, message.find("; last read"));
  const std::size_t dash = message.find(" - ");
  return dash == std::string_view::npos ? message : message.substr(dash + 3);
}

// Calls `parse` with the text as the library can read it, and puts its errors into a user's words.
template <class Parse>
auto parse_repaired(std::string text, Place place, Parse parse) {
  const Repairs repairs = make_parsable(text);
  try {
    return repairs.nans.empty() ? parse(text, repairs) : parse(with_nulls(text, repairs.nans), repairs);
  } catch (const nlohmann::json::parse_error& error) {
    std::size_t byte = error.byte;
    for (const std::size_t nan : repairs.nans) byte -= nan + kNan.size() < byte ? 1 : 0;
    const std::string_view before = std::string_view(text).substr(0, byte - 1);
    const std::size_t last = before.find_last_not_of(" \t\r\n");
    const std::string_view problem = reason(error.what());
    const bool closes = problem.starts_with("unexpected '}'") || problem.starts_with("unexpected ']'");
    if (closes && last != std::string_view::npos && before[last] == ',')
      refuse(place(before.substr(0, last)), "a comma with nothing after it");
    const std::string_view rest = std::string_view(text).substr(before.size());
    const bool is_comment = problem == "invalid literal" && (rest.starts_with('/') || rest.starts_with('#'));
    refuse(place(before), is_comment ? "a comment, which JSON does not have" : problem);
  } catch (const nlohmann::json::out_of_range&) {
    throw InputError("a JSON number beyond 1e308");
  }
}

// Takes the library's parsing events. Its own builder would keep every value, and takes quadratic time over
// ordered keys.
class RecordBuilder {
 public:
  using Json = nlohmann::ordered_json;

  explicit RecordBuilder(const std::function<bool(std::string_view)>& keeps) : keeps_(keeps) {}

  Json parse(std::string_view text) {
    Json::sax_parse(text, this);
    return std::move(root_);
  }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*spelling*/) { return add(value); }
  bool string(std::string& value) {
    if (!skipping_) return add(std::move(value));
    return add(value.empty() && skipped_depth_ == 0 ? Json() : Json(true));
  }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(true); }
  bool start_array(std::size_t /*size*/) { return open(false); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }
  bool key(std::string& name) {
    if (skipping_) return true;
    skipping_ = open_.size() == 1 && keeps_ && !keeps_(name);
    has_skipped_a_value_ = false;
    open_.back().keys.push_back(name);
    return true;
  }
  template <class Error>
  bool parse_error(std::size_t /*byte*/, const std::string& /*token*/, const Error& error) {
    throw error;  // NOLINT(misc-throw-by-value-catch-by-reference): the library's way to keep its type
  }

 private:
  struct Open {
    bool is_object;
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool add(Json value) {
    constexpr std::size_t kMostValues = 1 << 22;
    if (skipped_depth_ > 0) return has_skipped_a_value_ = true;
    if (++values_ > kMostValues) throw InputError(fmt::format("JSON with over {} values", kMostValues));
    if (std::exchange(skipping_, false) && !value.is_null()) value = true;
    (open_.empty() ? root_ : open_.back().values.emplace_back()) = std::move(value);
    return true;
  }

  bool open(bool is_object) {
    if (std::ssize(open_) + skipped_depth_ == kDeepestNesting) refuse_nesting();
    if (skipping_) {
      ++skipped_depth_;
    } else {
      open_.push_back({is_object});
    }
    return true;
  }

  bool close() {
    if (skipping_) return --skipped_depth_ > 0 || add(has_skipped_a_value_ ? Json(true) : Json());
    Open closed = std::move(open_.back());
    open_.pop_back();
    if (!closed.is_object) return add(std::move(closed.values));
    Json::object_t members;
    members.reserve(closed.keys.size());
    for (std::size_t at = 0; at < closed.keys.size(); ++at)
      members.emplace_back(std::move(closed.keys[at]), std::move(closed.values[at]));
    return add(std::move(members));
  }

  const std::function<bool(std::string_view)>& keeps_;
  Json root_;
  std::vector<Open> open_;
  std::size_t values_ = 0;
  bool skipping_ = false;
  bool has_skipped_a_value_ = false;
  int skipped_depth_ = 0;
};

// Most of a row's bytes are its columns' strings, over which the cursor is several times as fast.
nlohmann::ordered_json parse_columns(std::string_view text,
                                     const std::function<bool(std::string_view)>& keeps) {
  std::vector<std::pair<std::string, nlohmann::ordered_json>> columns;
  JsonCursor cursor(text);
  std::string storage;
  cursor.for_each_member([&](std::string_view key) {
    nlohmann::ordered_json value = cursor.peek() == '"' ? nlohmann::ordered_json(cursor.take_string(storage))
                                                        : RecordBuilder({}).parse(cursor.skip_value());
    const bool is_empty = value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
    if (!keeps(key)) value = is_empty ? nlohmann::ordered_json() : nlohmann::ordered_json(true);
    columns.emplace_back(key, std::move(value));
  });
  cursor.expect_end();
  return nlohmann::ordered_json::object_t(std::make_move_iterator(columns.begin()),
                                          std::make_move_iterator(columns.end()));
}

}  // namespace

nlohmann::json parse_json(std::string text) {
  refuse_zero_byte(text, line_and_column_after);
  return parse_repaired(std::move(text), line_and_column_after,
                        [](const std::string& repaired, const Repairs& /*repairs*/) {
                          return nlohmann::json::parse(repaired);
                        });
}

ParsedRecord parse_record(std::string_view text, const std::function<bool(std::string_view)>& keeps) {
  refuse_zero_byte(text, byte_after);
  // It holds every column, and leaves it to the parser below to mend a row or to name its fault.
  constexpr std::size_t kLongestForCursor = 1 << 20;
  try {
    if (keeps && text.size() <= kLongestForCursor) return {parse_columns(text, keeps)};
  } catch (const InputError&) {                 // NOLINT(bugprone-empty-catch)
  } catch (const nlohmann::json::exception&) {  // NOLINT(bugprone-empty-catch)
  }
  // Few rows need a repair, and looking for one would slow all of them.
  try {
    return {RecordBuilder(keeps).parse(text)};
  } catch (const nlohmann::json::exception&) {
    return parse_repaired(
        std::string(text), byte_after, [&](std::string_view repaired, const Repairs& repairs) {
          return ParsedRecord{RecordBuilder(keeps).parse(repaired), repairs.half_a_character};
        });
  }
}

const nlohmann::json& member(const nlohmann::json& object, const char* key) {
  static const nlohmann::json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

std::string excerpt(const nlohmann::json& value, std::size_t longest) {
  const std::string text =
      value.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
  return text.size() > longest ? text.substr(0, longest) + "..." : text;
}

}  // namespace lockstep::text
