#include "text/jinja/expression.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <utility>

#include "core/error.hpp"

namespace lockstep::text::jinja {
namespace {

// This bounds the depth of an expression too.
constexpr std::size_t kMostWords = 256;

bool is_in_name(unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; }

std::string take_string(std::string_view& source) {
  constexpr std::string_view kEscapes = "ntr\\'\"";
  constexpr std::string_view kMeanings = "\n\t\r\\'\"";
  std::string word = "\"";
  for (std::size_t at = 1; at + 1 < source.size(); ++at) {
    if (source[at] == source.front()) {
      source.remove_prefix(at + 1);
      return word;
    }
    if (source[at] != '\\') {
      word += source[at];
    } else if (const std::size_t escape = kEscapes.find(source[++at]); escape != std::string_view::npos) {
      word += kMeanings[escape];
    } else {
      unsupported("the escape", source.substr(at - 1, 2));
    }
  }
  unsupported("a string without an end");
}

std::string take_word(std::string_view& source) {
  if (source.front() == '\'' || source.front() == '"') return take_string(source);
  std::size_t length = std::ranges::find_if_not(source, is_in_name) - source.begin();
  if (length == 0) length = source.find_first_of("=!<>") == 0 && source.substr(1, 1) == "=" ? 2 : 1;
  const std::string_view word = source.substr(0, length);
  source.remove_prefix(length);
  return std::string(word);
}

Expression constant(const Value& value) {
  return [=](const Map&) { return value; };
}

Expression negated(const Expression& operand) {
  return [=](const Map& variables) { return !operand(variables).is_true(); };
}

Expression combined(Expression left, const std::string& operation, const Expression& right) {
  return [=, left = std::move(left)](const Map& variables) {
    return left(variables).combined(operation, right(variables));
  };
}

// An error only if it is reached: templates have branches for tools, which never are.
Expression failing(const char* what, const std::string& name) {
  return [=](const Map&) -> Value { unsupported(what, name); };
}

}  // namespace

Tag::Tag(std::string_view& source, std::string_view closing) {
  for (;; words_.push_back(take_word(source))) {
    source.remove_prefix(std::min(source.find_first_not_of(" \t\r\n"), source.size()));
    if (source.empty() || words_.size() > kMostWords) unsupported("a tag that is too long or has no end");
    const std::size_t sign = source.front() == '-' || source.front() == '+' ? 1 : 0;
    if (!source.substr(sign).starts_with(closing)) continue;
    if (sign == 1) spacing_ = source.front();
    source.remove_prefix(sign + closing.size());
    return;
  }
}

const std::string& Tag::peek(std::size_t ahead) const {
  static const std::string kEnd;
  return next_ + ahead < words_.size() ? words_[next_ + ahead] : kEnd;
}

bool Tag::has(std::string_view word) const { return std::ranges::find(words_, word) != words_.end(); }

bool Tag::take(std::string_view word) {
  if (peek() != word) return false;
  ++next_;
  return true;
}

void Tag::expect(std::string_view word) {
  if (!take(word)) unsupported("unknown syntax before", peek().empty() ? "the tag's end" : peek());
}

void Tag::finish() const {
  if (!peek().empty()) unsupported("unknown syntax before", peek());
}

std::string Tag::name() {
  if (peek().empty() || !is_in_name(peek().front())) expect("a name");
  return words_[next_++];
}

// The names of keyword arguments are dropped, for no function that is evaluated has any.
std::vector<Expression> Tag::items(std::string_view closing) {
  std::vector<Expression> all;
  while (!take(closing)) {
    if (peek(1) == "=") next_ += 2;
    all.push_back(expression());
    if (peek() != closing) expect(",");
  }
  return all;
}

Expression Tag::expression() {
  Expression value = logic(/*is_or=*/true);
  if (!take("if")) return value;
  const Expression condition = logic(/*is_or=*/true);
  const Expression otherwise = take("else") ? expression() : constant({});
  return
      [=](const Map& variables) { return (condition(variables).is_true() ? value : otherwise)(variables); };
}

Expression Tag::logic(bool is_or) {
  Expression left = is_or ? logic(false) : negation();
  if (!take(is_or ? "or" : "and")) return left;
  return [=, right = logic(is_or)](const Map& variables) {
    const Value first = left(variables);
    return first.is_true() == is_or ? first : right(variables);
  };
}

Expression Tag::negation() { return take("not") ? negated(negation()) : comparison(); }

Expression Tag::comparison() {
  Expression left = arithmetic(0);
  const bool is_not = peek(1) == "in" && take("not");
  for (const char* operation : {"==", "!=", "<", "<=", ">", ">=", "in"}) {
    if (!take(operation)) continue;
    const Expression result = combined(left, operation, arithmetic(0));
    return is_not ? negated(result) : result;
  }
  return left;
}

Expression Tag::arithmetic(std::size_t level) {
  constexpr std::array<std::string_view, 3> kLevels = {"+-", "~", "%*/"};
  if (level == kLevels.size()) return filtered();
  Expression left = arithmetic(level + 1);
  while (peek().size() == 1 && kLevels[level].find(peek()) != std::string_view::npos) {
    const std::string operation = words_[next_++];
    left = combined(std::move(left), operation, arithmetic(level + 1));
  }
  return left;
}

Expression Tag::filtered() {
  Expression value = take("-") ? combined(constant(Index{0}), "-", postfix()) : postfix();
  while (peek() == "|" || peek() == "is") {
    if (take("|")) {
      const std::string filter = name();
      value = [=](const Map& variables) { return value(variables).filtered(filter); };
      if (take("(") && !items(")").empty()) value = failing("arguments of the filter", filter);
    } else {
      expect("is");
      const bool is_not = take("not");
      value = [=, test = name()](const Map& variables) { return value(variables).passes(test) != is_not; };
    }
  }
  return value;
}

Expression Tag::postfix() {
  std::string callee = peek();
  for (Expression value = primary();;) {
    if (take(".")) {
      callee = name();
      value = [=](const Map& variables) { return value(variables).at(callee); };
    } else if (take("[")) {
      value = subscript(value);
    } else if (!take("(")) {
      return value;
    } else if (const auto arguments = items(")"); callee == "raise_exception" && arguments.size() == 1) {
      value = [=](const Map& variables) -> Value {
        throw InputError("the chat template objects: " + arguments[0](variables).text().substr(0, 200));
      };
    } else {
      value = failing("the function", callee);
    }
  }
}

Expression Tag::subscript(const Expression& object) {
  const Expression from = peek() == ":" ? constant({}) : expression();
  if (take("]")) return [=](const Map& variables) { return object(variables).at(from(variables)); };
  expect(":");
  const Expression to = peek() == "]" ? constant({}) : expression();
  expect("]");
  return [=](const Map& variables) { return object(variables).slice(from(variables), to(variables)); };
}

Expression Tag::primary() {
  if (take("(")) {
    Expression inner = expression();
    expect(")");
    return inner;
  }
  if (take("[")) {
    return [elements = items("]")](const Map& variables) {
      List list;
      for (const Expression& element : elements) list.push_back(element(variables));
      return list;
    };
  }
  if (peek().starts_with('"')) return constant(words_[next_++].substr(1));
  const std::string word = name();
  if (word == "true" || word == "True") return constant(true);
  if (word == "false" || word == "False") return constant(false);
  if (word == "none" || word == "None") return constant(nullptr);
  if (std::isdigit(static_cast<unsigned char>(word.front())) != 0) {
    if (word.size() > 9 || word.find_first_not_of("0123456789") != std::string::npos)
      unsupported("the number", word);
    return constant(Index{std::stol(word)});
  }
  return [=](const Map& variables) {
    const auto found = variables.find(word);
    return found == variables.end() ? Value() : found->second;
  };
}

}  // namespace lockstep::text::jinja
