#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "core/index.hpp"

// The values of a template, which behave as Python's do. Errors are InputError.
namespace lockstep::text::jinja {

class Value;
using List = std::vector<Value>;
using Map = std::map<std::string, Value, std::less<>>;

// Of a string, and of all that a template writes.
inline constexpr std::size_t kLongestText = std::size_t{512} << 20;

// Cheap to copy, but for a string.
class Value {
 public:
  Value() = default;  // undefined
  Value(std::nullptr_t none) : held_(none) {}
  Value(bool flag) : held_(flag) {}
  Value(Index number) : held_(number) {}
  Value(std::string text) : held_(std::move(text)) {}
  Value(List list) : held_(std::make_shared<const List>(std::move(list))) {}
  Value(Map map) : held_(std::make_shared<const Map>(std::move(map))) {}
  Value(const char*) = delete;  // would be a bool

  bool is_true() const;
  std::string text() const;
  Index number() const;
  const List& list() const;

  // Jinja's test or filter of that name.
  bool passes(std::string_view test) const;
  Value filtered(std::string_view filter) const;

  Value at(const Value& key) const;
  // An undefined bound is the list's end.
  Value slice(const Value& from, const Value& to) const;
  // + - ~ % == != < <= > >= in
  Value combined(std::string_view operation, const Value& right) const;

 private:
  template <class T>
  bool is() const {
    return std::holds_alternative<T>(held_);
  }
  using SharedList = std::shared_ptr<const List>;
  using SharedMap = std::shared_ptr<const Map>;

  Index length() const;
  bool equals(const Value& other) const;
  bool contains(const Value& item) const;

  std::variant<std::monostate, std::nullptr_t, bool, Index, std::string, SharedList, SharedMap> held_;
};

[[noreturn]] void unsupported(std::string_view what, std::string_view name = {});

}  // namespace lockstep::text::jinja
