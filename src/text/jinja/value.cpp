#include "text/jinja/value.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "text/unicode.hpp"

namespace lockstep::text::jinja {
namespace {

// Python's str.strip, whose white space includes four separators.
std::string stripped(std::string_view text) {
  std::size_t begin = text.size();
  std::size_t end = text.size();
  for (std::size_t at = 0; at < text.size();) {
    const auto [code, bytes, kind] = character_at(text, at);
    if (kind != Kind::space && (code < 0x1c || code > 0x1f)) {
      begin = std::min(begin, at);
      end = at + bytes;
    }
    at += bytes;
  }
  return std::string(text.substr(begin, end - begin));
}

std::string joined(const std::string& left, const std::string& right) {
  if (left.size() + right.size() > kLongestText) unsupported("too long a string");
  return left + right;
}

}  // namespace

void unsupported(std::string_view what, std::string_view name) {
  throw InputError(name.empty() ? fmt::format("the template uses {}", what)
                                : fmt::format("the template uses {} `{:.40}`", what, name));
}

bool Value::is_true() const {
  if (is<bool>()) return std::get<bool>(held_);
  if (is<Index>()) return number() != 0;
  if (is<std::string>()) return !std::get<std::string>(held_).empty();
  return !is<std::nullptr_t>() && length() > 0;
}

std::string Value::text() const {
  if (is<std::string>()) return std::get<std::string>(held_);
  if (is<Index>()) return std::to_string(number());
  if (is<bool>()) return is_true() ? "True" : "False";
  if (is<std::nullptr_t>()) return "None";
  if (!is<std::monostate>()) unsupported("a list or a map as text");
  return "";
}

// Sums of such numbers cannot overflow.
Index Value::number() const {
  if (is<bool>()) return std::get<bool>(held_) ? 1 : 0;
  if (!is<Index>() || std::abs(std::get<Index>(held_)) > Index{1} << 60)
    unsupported("as a number what is none");
  return std::get<Index>(held_);
}

const List& Value::list() const {
  static const List kEmpty;
  if (is<std::monostate>()) return kEmpty;
  if (!is<SharedList>()) unsupported("as a list what is none");
  return *std::get<SharedList>(held_);
}

Index Value::length() const {
  if (is<std::string>()) return std::ranges::count_if(text(), std::not_fn(is_continuation));
  return is<SharedMap>() ? std::ssize(*std::get<SharedMap>(held_)) : std::ssize(list());
}

bool Value::passes(std::string_view test) const {
  if (test == "defined") return !is<std::monostate>();
  if (test == "undefined") return is<std::monostate>();
  if (test == "none") return is<std::nullptr_t>();
  if (test == "string") return is<std::string>();
  if (test == "mapping") return is<SharedMap>();
  if (test == "true" || test == "false") return is<bool>() && is_true() == (test == "true");
  unsupported("the test", test);
}

Value Value::filtered(std::string_view filter) const {
  if (filter == "trim") return stripped(text());
  if (filter == "length") return length();
  unsupported("the filter", filter);
}

Value Value::at(const Value& key) const {
  if (is<SharedMap>()) {
    const Map& map = *std::get<SharedMap>(held_);
    const auto found = map.find(key.text());
    return found == map.end() ? Value() : found->second;
  }
  if (!is<SharedList>()) unsupported("of what is neither a list nor a map the part", key.text());
  const Index index = key.number() < 0 ? key.number() + length() : key.number();
  return index >= 0 && index < length() ? list()[index] : Value();
}

Value Value::slice(const Value& from, const Value& to) const {
  const auto place = [&](const Value& bound, Index usual) {
    const Index index = bound.is<std::monostate>() ? usual : bound.number();
    return list().begin() + std::clamp<Index>(index < 0 ? index + length() : index, 0, length());
  };
  const auto begin = place(from, 0);
  return List(begin, std::max(begin, place(to, length())));
}

bool Value::equals(const Value& other) const {
  const auto is_number = [](const Value& value) { return value.is<bool>() || value.is<Index>(); };
  if (is_number(*this) && is_number(other)) return number() == other.number();
  if (held_.index() != other.held_.index()) return false;
  if (is<SharedList>() || is<SharedMap>()) unsupported("a comparison of lists or maps");
  return text() == other.text();
}

bool Value::contains(const Value& item) const {
  if (is<std::string>()) return text().find(item.text()) != std::string::npos;
  if (is<SharedMap>()) return at(item).passes("defined");
  return std::ranges::any_of(list(), [&](const Value& element) { return element.equals(item); });
}

Value Value::combined(std::string_view operation, const Value& right) const {
  if (operation == "==" || operation == "!=") return equals(right) == (operation == "==");
  if (operation == "in") return right.contains(*this);
  if (operation == "~" || (operation == "+" && is<std::string>() && right.is<std::string>())) {
    return joined(text(), right.text());
  }
  const Index a = number();
  const Index b = right.number();
  if (operation == "+") return a + b;
  if (operation == "-") return a - b;
  if (operation == "%" && b != 0) return (a % b + b) % b;
  if (operation == "<" || operation == ">=") return (a < b) == (operation == "<");
  if (operation == ">" || operation == "<=") return (a > b) == (operation == ">");
  unsupported("the operation", operation);
}

}  // namespace lockstep::text::jinja
