#include "text/jinja/value.hpp"

#include <algorithm>
#include <array>

#include "text/jinja/builtins.hpp"

namespace lockstep::text::jinja {
namespace {

// Above what JSON may have. Printing, comparing and freeing a value recurse this deep.
constexpr int kDeepestValue = 300;

int depth_above(int inner) {
  if (inner >= kDeepestValue) fail("a value is nested over {} deep", kDeepestValue);
  return inner + 1;
}

bool is_indexed(const Sequence* sequence) {
  return sequence != nullptr && sequence->kind != SequenceKind::view &&
         sequence->kind != SequenceKind::generator;
}

void check_key(const Value& key) {
  const Sequence* sequence = key.if_sequence();
  if (key.if_dict() || (sequence && sequence->kind == SequenceKind::list))
    fail("{} cannot be a key", key.description());
}

const Value* entry_of(const Value& object, std::string_view name) {
  if (const Dict* dict = object.if_dict()) return find_entry(dict->entries, name);
  if (const Namespace* space = object.if_namespace()) return find_entry(space->entries, name);
  if (object.is_undefined()) fail("it asks for `{:.40}` of an undefined value", name);
  return nullptr;
}

}  // namespace

Value::Value(Items items, SequenceKind kind) {
  int inner = 0;
  for (const Value& item : items) inner = std::max(inner, item.depth());
  held_ = share(Sequence{std::move(items), kind, depth_above(inner)});
}

Value::Value(Entries entries) {
  int inner = 0;
  for (const auto& [key, value] : entries) inner = std::max({inner, key.depth(), value.depth()});
  held_ = share(Dict{std::move(entries), depth_above(inner)});
}

Value::Value(Callable callable) : held_(share(std::move(callable))) {}

Value Value::borrow(const String& text) {
  Value value;
  value.held_ = std::shared_ptr<String>(std::shared_ptr<String>(), const_cast<String*>(&text));
  return value;
}

Namespace* Value::if_namespace() const {
  const auto* space = std::get_if<Namespace*>(&held_);
  return space == nullptr ? nullptr : *space;
}

String* Value::if_sole_string() {
  const auto* text = std::get_if<std::shared_ptr<String>>(&held_);
  return text != nullptr && text->use_count() == 1 ? text->get() : nullptr;
}

Index Value::whole() const {
  if (!is_whole()) fail("it needs a whole number and has {}", description());
  return is_bool() ? Index{std::get<bool>(held_)} : std::get<Index>(held_);
}

double Value::real() const {
  if (!is_number()) fail("it needs a number and has {}", description());
  return is_float() ? std::get<double>(held_) : static_cast<double>(whole());
}

const String& Value::string() const {
  if (!if_string()) fail("it needs a string and has {}", description());
  return *if_string();
}

bool Value::is_true() const {
  if (is_bool()) return std::get<bool>(held_);
  if (is_number()) return real() != 0;
  if (const String* text = if_string()) return !text->empty();
  if (const Sequence* list = if_sequence())
    return list->kind == SequenceKind::generator || !list->items.empty();
  if (const Dict* dict = if_dict()) return !dict->entries.empty();
  return !is_undefined() && !is_none();
}

std::string_view Value::description() const {
  constexpr std::array kSequences = {"a list", "a tuple", "a range", "a view of a dict", "a generator"};
  constexpr std::array kOthers = {"an undefined value", "none", "a boolean", "a whole number", "a float",
                                  "a string",           "",     "a dict",    "a function",     "a namespace"};
  return if_sequence() ? kSequences[static_cast<int>(if_sequence()->kind)] : kOthers[held_.index()];
}

int Value::depth() const {
  if (const Sequence* sequence = if_sequence()) return sequence->depth;
  if (const Dict* dict = if_dict()) return dict->depth;
  return if_callable() ? if_callable()->self.depth() + 1 : 0;
}

const Value* find_entry(const Entries& entries, const Value& key) {
  if (const String* name = key.if_string()) return find_entry(entries, name->view());
  const auto found =
      std::ranges::find_if(entries, [&](const auto& entry) { return equals(entry.first, key); });
  return found == entries.end() ? nullptr : &found->second;
}

const Value* find_entry(const Entries& entries, std::string_view key) {
  Budget::scan(entries.size() * (key.size() / 4 + 2));
  for (const auto& [name, value] : entries) {
    if (name.if_string() && name.if_string()->view() == key) return &value;
  }
  return nullptr;
}

void set_entry(Entries& entries, Value key, Value value) {
  check_key(key);
  if (const Value* old = find_entry(entries, key)) {
    *const_cast<Value*>(old) = std::move(value);
  } else {
    entries.emplace_back(std::move(key), std::move(value));
  }
}

bool equals(const Value& left, const Value& right) {
  Budget::spend(1);
  if (const String* a = left.if_string(), *b = right.if_string(); a && b) {
    if (a->size() != b->size()) return false;
    Budget::scan(a->size());
    return a->view() == b->view();
  }
  if (left.is_whole() && right.is_whole()) return left.whole() == right.whole();
  if (left.is_number() && right.is_number()) return left.real() == right.real();
  if (const Sequence* a = left.if_sequence(), *b = right.if_sequence(); a && b) {
    if (a->kind != b->kind) return false;
    if (a->kind == SequenceKind::view) fail("comparing views of dicts is not supported");
    return a == b || (is_indexed(a) && std::ranges::equal(a->items, b->items, equals));
  }
  if (const Dict* a = left.if_dict(), *b = right.if_dict(); a && b) {
    const auto is_in_both = [&](const auto& entry) {
      const Value* other = find_entry(b->entries, entry.first);
      return other != nullptr && equals(entry.second, *other);
    };
    return a == b || (a->entries.size() == b->entries.size() && std::ranges::all_of(a->entries, is_in_both));
  }
  if (left.if_callable() && right.if_callable()) fail("comparing functions is not supported");
  if (left.if_namespace()) return left.if_namespace() == right.if_namespace();
  return (left.is_undefined() && right.is_undefined()) || (left.is_none() && right.is_none());
}

bool is_less(const Value& left, const Value& right) {
  Budget::spend(1);
  if (left.is_whole() && right.is_whole()) return left.whole() < right.whole();
  if (left.is_number() && right.is_number()) return left.real() < right.real();
  if (const String* a = left.if_string(), *b = right.if_string(); a && b) {
    Budget::scan(std::min(a->size(), b->size()));
    return a->view() < b->view();
  }
  const Sequence *a = left.if_sequence(), *b = right.if_sequence();
  if (!a || !b || a->kind != b->kind || a->kind > SequenceKind::tuple)
    fail("{} and {} have no order", left.description(), right.description());
  const auto [one, other] = std::ranges::mismatch(a->items, b->items, equals);
  return other != b->items.end() && (one == a->items.end() || is_less(*one, *other));
}

bool contains(const Value& container, const Value& item) {
  if (const String* text = container.if_string())
    return find_in(text->view(), item.string().view()) != kNowhere;
  if (const Dict* dict = container.if_dict()) {
    check_key(item);
    return find_entry(dict->entries, item) != nullptr;
  }
  return std::ranges::any_of(Iteration(container), [&](const Value& each) { return equals(each, item); });
}

Index length_of(const Value& value) {
  if (const String* text = value.if_string()) return count_characters(text->view());
  if (const Dict* dict = value.if_dict()) return std::ssize(dict->entries);
  if (const Sequence* list = value.if_sequence(); list && list->kind != SequenceKind::generator)
    return std::ssize(list->items);
  if (!value.is_undefined()) fail("{} has no length", value.description());
  return 0;
}

Iteration::Iteration(const Value& value) {
  if (const Sequence* sequence = value.if_sequence()) {
    if (sequence->kind == SequenceKind::generator && std::exchange(sequence->is_used, true))
      fail("using a generator twice is not supported; add `| list`");
    sequence_ = value;
    return;
  }
  Items items;
  if (const Dict* dict = value.if_dict()) {
    for (const auto& entry : dict->entries) items.push_back(entry.first);
  } else if (const String* text = value.if_string()) {
    for (std::size_t at = 0, end = 0; at < text->size(); at = end) {
      end = skip_characters(text->view(), at, 1);
      items.emplace_back(String(text->view().substr(at, end - at), text->origin_at(at)));
    }
  } else if (!value.is_undefined()) {
    fail("it cannot loop over {}", value.description());
  }
  sequence_ = std::move(items);
}

Value attribute_of(const Value& object, std::string_view name) {
  if (std::optional<Value> method = method_of(object, name)) return *std::move(method);
  const Value* entry = entry_of(object, name);
  return entry ? *entry : Value();
}

Value item_of(const Value& object, const Value& key) {
  if (const String* name = key.if_string()) {
    const Value* entry = entry_of(object, name->view());
    return entry ? *entry : method_of(object, name->view()).value_or(Value());
  }
  if (object.is_undefined()) fail("it asks for an item of an undefined value");
  if (const Dict* dict = object.if_dict()) {
    const Value* entry = find_entry(dict->entries, key);
    return entry ? *entry : Value();
  }
  const String* text = object.if_string();
  if (!key.is_whole() || (!text && !is_indexed(object.if_sequence()))) return {};
  const Index length = length_of(object);
  const Index index = key.whole() < 0 ? key.whole() + length : key.whole();
  if (index < 0 || index >= length) return {};
  if (!text) return object.if_sequence()->items[index];
  const std::size_t at = skip_characters(text->view(), 0, index);
  return text->slice(at, skip_characters(text->view(), at, 1));
}

Value slice_of(const Value& object, const Value& from, const Value& to, const Value& step) {
  const String* text = object.if_string();
  if (!text && !is_indexed(object.if_sequence())) fail("it cannot slice {}", object.description());
  const Index length = length_of(object);
  const Index stride = step.is_none() ? 1 : std::clamp(step.whole(), -length - 1, length + 1);
  if (stride == 0) fail("a slice has the step 0");
  const Index lowest = stride > 0 ? 0 : -1;
  const Index highest = length + lowest;
  const auto place = [&](const Value& bound, Index usual) {
    if (bound.is_none()) return usual;
    return std::clamp(bound.whole() < 0 ? bound.whole() + length : bound.whole(), lowest, highest);
  };
  const Index begin = place(from, stride > 0 ? lowest : highest);
  const Index end = place(to, stride > 0 ? highest : lowest);
  if (text && stride == 1) {
    const std::size_t at = skip_characters(text->view(), 0, begin);
    return text->slice(at, skip_characters(text->view(), at, end - begin));
  }

  const Iteration all(object);
  Items chosen;
  const Index count = std::min(length, std::ssize(all.items()));  // they differ for bytes that are not UTF-8
  for (Index at = begin; at < count && (stride > 0 ? at < end : at > end); at += stride)
    chosen.push_back(all.items()[at]);
  if (!text) return {std::move(chosen), object.if_sequence()->kind};
  String joined = text->slice(0, 0);
  for (const Value& character : chosen) joined.append(character.string());
  return joined;
}

}  // namespace lockstep::text::jinja
