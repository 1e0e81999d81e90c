#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <variant>

#include "text/jinja/string.hpp"

// The values of a template, which behave as Python's do. Errors are InputError.
namespace lockstep::text::jinja {

class Value;
struct Node;
struct Sequence;
struct Dict;
struct Callable;
struct Namespace;

using Items = Vector<Value>;
using Entries = Vector<std::pair<Value, Value>>;

// They print differently, and are not all equal, indexed or measured alike.
enum class SequenceKind { list, tuple, range, view, generator };

// Cheap to copy. Only a namespace can be changed, and the renderer owns those, so there are no cycles.
class Value {
 public:
  Value() = default;  // undefined
  Value(std::nullptr_t none) : held_(none) {}
  Value(bool flag) : held_(flag) {}
  Value(Index number) : held_(number) {}
  Value(double number) : held_(number) {}
  Value(String text) : held_(share(std::move(text))) {}
  Value(Items items, SequenceKind kind = SequenceKind::list);
  Value(Entries entries);  // whose keys differ
  Value(Callable callable);
  Value(Namespace* space) : held_(space) {}
  Value(const char*) = delete;  // would be a bool

  // Refers to a string that outlives it, without a count for threads to contend for.
  static Value borrow(const String& text);

  bool is_undefined() const { return std::holds_alternative<std::monostate>(held_); }
  bool is_none() const { return std::holds_alternative<std::nullptr_t>(held_); }
  bool is_bool() const { return std::holds_alternative<bool>(held_); }
  bool is_float() const { return std::holds_alternative<double>(held_); }
  bool is_whole() const { return std::holds_alternative<Index>(held_) || is_bool(); }
  bool is_number() const { return is_whole() || is_float(); }

  // Null if it is something else.
  const String* if_string() const { return shared<String>(); }
  const Sequence* if_sequence() const { return shared<Sequence>(); }
  const Dict* if_dict() const { return shared<Dict>(); }
  const Callable* if_callable() const { return shared<Callable>(); }
  Namespace* if_namespace() const;
  // A string that nothing else refers to, and that can therefore be extended.
  String* if_sole_string();

  // These throw if it is something else.
  Index whole() const;
  double real() const;
  const String& string() const;

  bool is_true() const;
  // Such as "a list", for messages.
  std::string_view description() const;
  int depth() const;

 private:
  template <class T>
  const T* shared() const {
    const auto* pointer = std::get_if<std::shared_ptr<T>>(&held_);
    return pointer == nullptr ? nullptr : pointer->get();
  }

  std::variant<std::monostate, std::nullptr_t, bool, Index, double, std::shared_ptr<String>,
               std::shared_ptr<Sequence>, std::shared_ptr<Dict>, std::shared_ptr<Callable>, Namespace*>
      held_;
};

struct Sequence {
  Items items;
  SequenceKind kind;
  int depth;
  mutable bool is_used = false;  // of a generator
};

struct Dict {
  Entries entries;
  int depth;
};

struct Namespace {
  Entries entries;
};

// A macro, a method of `self`, or else a global function.
struct Callable {
  std::string_view name;
  Value self;
  const Node* macro = nullptr;
  Index scope = 0;  // in which the macro was defined
};

inline Value string_value(std::string_view text) { return String(text); }

const Value* find_entry(const Entries& entries, const Value& key);
const Value* find_entry(const Entries& entries, std::string_view key);
void set_entry(Entries& entries, Value key, Value value);

bool equals(const Value& left, const Value& right);
bool is_less(const Value& left, const Value& right);
bool contains(const Value& container, const Value& item);
Index length_of(const Value& value);

// What a loop over it would give: a sequence's items, a dict's keys or a string's characters.
class Iteration {
 public:
  explicit Iteration(const Value& value);

  const Items& items() const { return sequence_.if_sequence()->items; }
  auto begin() const { return items().begin(); }
  auto end() const { return items().end(); }

 private:
  Value sequence_;
};

// object.name prefers a method and object[key] an item. Both are undefined if there is neither.
Value attribute_of(const Value& object, std::string_view name);
Value item_of(const Value& object, const Value& key);
// A bound that is left out is none.
Value slice_of(const Value& object, const Value& from, const Value& to, const Value& step);

}  // namespace lockstep::text::jinja
