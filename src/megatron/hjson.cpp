#include "megatron/hjson.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <optional>
#include <utility>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "input/text.hpp"
#include "text/encoding.hpp"

namespace lockstep::megatron {
namespace {

constexpr std::size_t kLongestPath = 1024;

bool is_number_or_literal(std::string_view word) {
  if (word == "true" || word == "false" || word == "null") return true;
  double number = 0;
  const char* const end = word.data() + word.size();
  return !word.empty() && std::from_chars(word.data(), end, number).ptr == end;
}

class Reader {
 public:
  Reader(std::string_view text, const std::string& file_name) : rest_(text), file_name_(file_name) {}

  Document read() && {
    skip_gap();
    if (rest_.empty()) throw InputError(file_name_ + " is empty; write a JSON object, at least {}");
    if (rest_.starts_with('[')) fail("the file holds a list", "write one JSON object");
    members("", /*depth=*/1, /*braced=*/take("{"));
    skip_gap();
    if (!rest_.empty()) fail(found() + " follows the object's closing }", "check the braces above it");
    return std::move(document_);
  }

 private:
  [[noreturn]] void fail(std::string_view problem, std::string_view remedy) const {
    throw InputError(fmt::format("{}:{}: {}; {}", file_name_, line_, problem, remedy));
  }

  std::string_view rest_of_line() const { return rest_.substr(0, rest_.find('\n')); }

  std::string found() const {
    return rest_.empty() ? "the end of the file"
                         : fmt::format("`{}`", input::excerpt(input::trim(rest_of_line())));
  }

  std::string_view advance(std::size_t length) {
    const std::string_view taken = rest_.substr(0, length);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool take(std::string_view word) { return rest_.starts_with(word) && !advance(word.size()).empty(); }

  std::string_view take_through(std::string_view end, std::string_view what) {
    const std::size_t length = rest_.find(end);
    if (length == input::kNone)
      fail(fmt::format("this {} never ends", what), fmt::format("close it with {}", end));
    return advance(length + end.size()).substr(0, length);
  }

  // Blanks, line ends and comments.
  void skip_gap() {
    for (;;) {
      rest_ = input::trim(rest_);
      if (take("#") || take("//")) {
        advance(rest_.find('\n'));
      } else if (take("/*")) {
        take_through("*/", "comment");
      } else if (!take("\n")) {
        return;
      }
    }
  }

  // Moves to the next member or element, or past `closer`.
  bool closes(std::string_view closer, int opened) {
    skip_gap();
    if (!rest_.empty()) return take(closer);
    line_ = opened;
    fail(fmt::format("no {} closes what opens here", closer),
         "add it, and put each string in quotes: one without them runs to the end of its line");
  }

  void skip_comma() {
    skip_gap();
    take(",");
  }

  char32_t utf16_unit() {
    const std::string_view digits = advance(4);
    unsigned unit = 0;
    if (std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr != digits.data() + 4)
      fail("\\u lacks its four hexadecimal digits", "write a backslash as \\\\");
    return unit;
  }

  void append_escape(std::string& text) {
    constexpr std::string_view kLetters = "\"'\\/bfnrt";
    constexpr std::string_view kMeanings = "\"'\\/\b\f\n\r\t";
    if (take("u")) {
      char32_t code = utf16_unit();
      if ((code & 0xfc00) == 0xd800 && take("\\u"))
        code = 0x10000 + ((code & 0x3ff) << 10 | (utf16_unit() & 0x3ff));
      return text::append_character(text, code);
    }
    const std::size_t which = rest_.empty() ? input::kNone : kLetters.find(rest_.front());
    if (which == input::kNone) fail("a backslash begins no escape", "write it as \\\\");
    text += kMeanings[which];
    advance(1);
  }

  std::optional<std::string> quoted() {
    if (take("'''"))
      return fmt::to_string(fmt::join(input::split_words(take_through("'''", "string"), "\n"), " "));
    if (!rest_.starts_with('"') && !rest_.starts_with('\'')) return std::nullopt;
    const std::string_view quote = advance(1);
    std::string text;
    while (!take(quote)) {
      if (rest_.empty() || rest_.starts_with('\n')) fail("a string lacks its closing quote", "add it");
      if (take("\\")) {
        append_escape(text);
      } else {
        text += advance(1);
      }
    }
    return text;
  }

  std::string key() {
    std::optional<std::string> name = quoted();
    if (!name) {
      if (rest_.starts_with("“") || rest_.starts_with("„") || rest_.starts_with("‘"))
        fail(found() + " has typographic quotes", "retype them as \"");
      const std::size_t length = rest_.find_first_of(" \t\n,:[]{}");
      if (length == 0) fail(found() + " stands where a key should", "write \"key\": value");
      name = advance(length);
    }
    skip_gap();
    if (!take(":")) fail(fmt::format("no colon follows `{}`", input::excerpt(*name)), "write \"key\": value");
    return *name;
  }

  // Nothing for a null.
  std::optional<std::string> scalar(const std::string& path) {
    if (std::optional<std::string> text = quoted()) return text;
    if (rest_.empty() || std::string_view(",:]}").find(rest_.front()) != input::kNone) {
      fail(fmt::format("{} has no value", input::excerpt(path)),
           "give one; a shell variable may have been empty");
    }
    const std::string_view word = rest_.substr(0, rest_.find_first_of(",]}#/\n"));
    const bool is_path = rest_.substr(word.size()).starts_with('/') &&
                         !rest_.substr(word.size()).starts_with("//") &&
                         !rest_.substr(word.size()).starts_with("/*");
    if (is_path || !is_number_or_literal(input::trim(word)))
      return std::string(input::trim(advance(rest_.find('\n'))));
    advance(word.size());
    if (input::trim(word) == "null") return std::nullopt;
    return std::string(input::trim(word));
  }

  // Reads one value. A scalar joins `leaf`; an object or a list makes leaves of its own, below `path`.
  void value(const std::string& path, int depth, Leaf& leaf) {
    skip_gap();
    if (++values_ > kMostJsonValues)
      fail(fmt::format("the file has more than {} values", kMostJsonValues),
           "give DeepSpeed's configuration");
    if (depth > kDeepestJson)
      fail(fmt::format("values are nested over {} deep", kDeepestJson), "flatten them");
    if (path.size() > kLongestPath)
      fail(fmt::format("a key is longer than {} bytes", kLongestPath), "shorten it");
    if (take("{")) return members(path + '.', depth + 1, /*braced=*/true);
    if (take("[")) return elements(path, depth + 1);
    if (std::optional<std::string> text = scalar(path)) leaf.values.push_back(std::move(*text));
  }

  void keep(Leaf leaf) {
    if (!leaf.values.empty()) document_.leaves.push_back(std::move(leaf));
  }

  void elements(const std::string& path, int depth) {
    Leaf leaf{.path = path, .line = line_};
    for (int number = 0; !closes("]", leaf.line); ++number) {
      value(fmt::format("{}.{}", path, number), depth, leaf);
      skip_comma();
    }
    keep(std::move(leaf));
  }

  void members(const std::string& prefix, int depth, bool braced) {
    const int opened = line_;
    std::map<std::string, int> lines;
    while (braced ? !closes("}", opened) : !rest_.empty()) {
      const int line = line_;
      const std::string path = prefix + key();
      if (const auto [first, is_new] = lines.emplace(path, line); !is_new) {
        std::erase_if(document_.leaves, [&, block = path + '.'](const Leaf& earlier) {
          return earlier.path == path || earlier.path.starts_with(block);
        });
        document_.repeats.push_back({path, first->second, line});
      }
      Leaf leaf{.path = path, .line = line};
      value(path, depth, leaf);
      keep(std::move(leaf));
      skip_comma();
      skip_gap();
    }
  }

  std::string_view rest_;
  const std::string& file_name_;
  int line_ = 1;
  int values_ = 0;
  Document document_;
};

}  // namespace

Document read_hjson(std::string_view bytes, const std::string& file_name) {
  if (bytes.size() > kMostJsonBytes) {
    throw InputError(fmt::format("{} is larger than {}; give DeepSpeed's configuration", file_name,
                                 format_bytes(kMostJsonBytes)));
  }
  const std::string text = text::to_text(bytes, file_name) + "\n";
  if (text.find('\0') != input::kNone)
    throw InputError(fmt::format("{} is not text; give a JSON file, saved as UTF-8", file_name));
  return Reader(text, file_name).read();
}

}  // namespace lockstep::megatron
