#include "text/jinja/lexer.hpp"

#include <charconv>
#include <optional>

#include "text/jinja/string.hpp"

namespace lockstep::text::jinja {
namespace {

bool is_decimal(char letter) { return letter >= '0' && letter <= '9'; }

bool is_in_name(char letter) {
  return is_decimal(letter) || letter == '_' || ((letter | 0x20) >= 'a' && (letter | 0x20) <= 'z');
}

// Every line ends with \n but the last.
std::string with_plain_newlines(std::string_view source) {
  std::string result;
  for (std::size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) result += source[at] == '\r' ? '\n' : source[at];
  }
  if (result.ends_with('\n')) result.pop_back();
  return result;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> read() {
    while (!rest_.empty()) {
      std::size_t tag = rest_.find('{');
      while (tag != kNowhere && rest_.substr(tag + 1, 1).find_first_of("{%#") != 0)
        tag = rest_.find('{', tag + 1);
      read_text(tag);
      if (!rest_.empty()) read_tag();
    }
    add(Token::Kind::end, "");
    return std::move(tokens_);
  }

 private:
  [[noreturn]] void refuse(std::string_view problem) const { fail("line {}: {}", line_, problem); }

  void add(Token::Kind kind, std::string_view value) { tokens_.push_back({kind, std::string(value), line_}); }

  std::string_view take(std::size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  char peek(std::size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }

  void skip_spaces() { take(rest_.size() - strip(rest_, Ends::left).size()); }

  // Up to a tag, without the spaces that the tag takes away.
  void read_text(std::size_t size) {
    const bool begins_line =
        rest_.size() == source_.size() || source_[source_.size() - rest_.size() - 1] == '\n';
    std::string_view text = take(size);
    if (peek(2) == '-') {
      text = strip(text, Ends::right);
    } else if (!rest_.empty() && peek(1) != '{' && peek(2) != '+') {
      const std::size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || begins_line) && strip(text.substr(last_line)).empty())
        text = text.substr(0, last_line);
    }
    if (!text.empty()) add(Token::Kind::text, text);
  }

  void read_tag() {
    const char kind = peek(1);
    const bool begins_raw = size_of_tag(rest_, "raw").has_value();
    take(peek(2) == '-' || peek(2) == '+' ? 3 : 2);
    if (kind == '#') return skip_comment();
    if (begins_raw) return read_raw();
    add(kind == '{' ? Token::Kind::begin_output : Token::Kind::begin_statement, "");
    // The end of a dict is not the end of the tag.
    for (int open = 0; skip_spaces(), open > 0 || !take_closing(kind == '{' ? "}}" : "%}");) {
      if (rest_.empty()) refuse("a tag has no end");
      if (peek() == '(' || peek() == '[' || peek() == '{') ++open;
      if (peek() == ')' || peek() == ']' || peek() == '}') --open;
      read_word();
    }
    add(Token::Kind::end_tag, "");
  }

  // With the spaces that it takes away.
  bool take_closing(std::string_view closing, bool trims = true) {
    const char sign = peek() == '-' || (peek() == '+' && closing != "}}") ? peek() : '\0';
    const std::size_t signs = sign == '\0' ? 0 : 1;
    if (!rest_.substr(signs).starts_with(closing)) return false;
    take(signs + closing.size());
    if (sign == '-') skip_spaces();
    if (trims && sign == '\0' && closing != "}}" && peek() == '\n') take(1);
    return true;
  }

  void skip_comment() {
    const std::size_t end = rest_.find("#}");
    if (end == kNowhere) refuse("a comment has no end");
    take(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
    take_closing("#}");
  }

  // Without its closing, if `text` begins with a statement of that one word.
  static std::optional<std::size_t> size_of_tag(std::string_view text, std::string_view word) {
    if (!text.starts_with("{%")) return std::nullopt;
    std::string_view rest =
        strip(text.substr(text.substr(2, 1).find_first_of("+-") == 0 ? 3 : 2), Ends::left);
    if (!rest.starts_with(word)) return std::nullopt;
    rest = strip(rest.substr(word.size()), Ends::left);
    if (!rest.starts_with("%}") && !rest.starts_with("-%}") && !rest.starts_with("+%}")) return std::nullopt;
    return text.size() - rest.size();
  }

  void read_raw() {
    take(rest_.find_first_of("+-%"));
    take_closing("%}", /*trims=*/false);
    std::size_t end = rest_.find("{%");
    while (end != kNowhere && !size_of_tag(rest_.substr(end), "endraw")) end = rest_.find("{%", end + 1);
    if (end == kNowhere) refuse("`raw` has no end");
    read_text(end);
    take(*size_of_tag(rest_, "endraw"));
    take_closing("%}");
  }

  void read_word() {
    if (peek() == '"' || peek() == '\'') return read_string();
    if (is_decimal(peek())) return read_number();
    if (is_in_name(peek()))
      return add(Token::Kind::name, take(std::ranges::find_if_not(rest_, is_in_name) - rest_.begin()));
    for (const std::string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (rest_.starts_with(symbol)) return add(Token::Kind::symbol, take(2));
    }
    if (rest_.substr(0, 1).find_first_of("+-*/%~[](){}<>=.:|,") != 0)
      refuse(fmt::format("unexpected byte {:#04x}", static_cast<unsigned char>(peek())));
    add(Token::Kind::symbol, take(1));
  }

  void read_number() {
    const auto end_of_digits = [&](std::size_t at) {
      while (is_decimal(peek(at)) || (peek(at) == '_' && is_decimal(peek(at + 1)))) ++at;
      return at;
    };
    const std::size_t whole = end_of_digits(0);
    std::size_t size = whole;
    // In pairs.0.1 they are indices.
    if (tokens_.back().kind != Token::Kind::symbol || tokens_.back().value != ".") {
      if (peek(size) == '.' && is_decimal(peek(size + 1))) size = end_of_digits(size + 1);
      const std::size_t exponent = size + (peek(size + 1) == '-' || peek(size + 1) == '+' ? 2 : 1);
      if ((peek(size) | 0x20) == 'e' && is_decimal(peek(exponent))) size = end_of_digits(exponent);
    }
    std::string digits(take(size));
    std::erase(digits, '_');
    add(size == whole ? Token::Kind::whole : Token::Kind::real, digits);
  }

  void read_string() {
    const char quote = take(1).front();
    std::string value;
    while (peek() != quote) {
      if (rest_.empty()) refuse("a string has no end");
      if (const std::string_view letter = take(1); letter == "\\") {
        read_escape(value);
      } else {
        value += letter;
      }
    }
    take(1);
    add(Token::Kind::string, value);
  }

  void read_escape(std::string& value) {
    constexpr std::string_view kLetters = "abfnrtv\\'\"";
    constexpr std::string_view kMeanings = "\a\b\f\n\r\t\v\\'\"";
    const char letter = peek();
    if (letter == 'N') refuse("the escape `\\N` is not supported");
    if (letter == '\n' || kLetters.find(letter) != kNowhere) {
      take(1);
      if (letter != '\n') value += kMeanings[kLetters.find(letter)];
      return;
    }
    const bool is_octal = letter >= '0' && letter <= '7';
    const std::size_t size = is_octal ? 3 : letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (size == 0) return value.push_back('\\');
    if (!is_octal) take(1);
    const std::string_view digits = rest_.substr(0, size);
    std::uint32_t code = 0;
    const std::size_t read =
        std::from_chars(digits.begin(), digits.end(), code, is_octal ? 8 : 16).ptr - digits.begin();
    if ((!is_octal && read < size) || code > 0x10ffff || (code >= 0xd800 && code < 0xe000))
      refuse("an escape is not a character");
    take(read);
    append_code(static_cast<std::int32_t>(code), value);
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokens_of(std::string_view source) { return Lexer(with_plain_newlines(source)).read(); }

}  // namespace lockstep::text::jinja
