#include <charconv>
#include <cmath>
#include <map>

#include "text/jinja/builtins.hpp"
#include "text/jinja/operators.hpp"
#include "text/jinja/printing.hpp"

namespace lockstep::text::jinja {
namespace {

// The text's method of the same name.
Value method_filter(const Value& self, const Arguments& arguments) {
  return call_method(to_text(self), arguments);
}

Value trim_filter(const Value& self, const Arguments& arguments) {
  return call_method(to_text(self), {"strip", {arguments.bind(0, "chars")[0].value_or(nullptr)}});
}

Value string_filter(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return to_text(self);
}

Value safe_filter(const Value& self, const Arguments& arguments) {
  String text = string_filter(self, arguments).string();
  text.is_markup = true;
  return text;
}

Value escape_filter(const Value& self, const Arguments& arguments) {
  return escape_html(string_filter(self, arguments).string());
}

Value title_filter(const Value& self, const Arguments& arguments) {
  const Value text = string_filter(self, arguments);
  String result;
  bool begins_word = true;
  for (const Value& item : Iteration(text)) {
    const String& character = item.string();
    result.append(begins_word ? to_upper(character) : to_lower(character));
    begins_word = strip(character.view()).empty() || character.view().find_first_of("-({[<") == 0;
  }
  return result;
}

Value replace_filter(const Value& self, const Arguments& arguments) {
  const auto [old, with, most] = arguments.bind(2, "old", "new", "count");
  return replace(to_text(self).string(), to_text(*old).string().view(), to_text(*with).string(),
                 is_given(most) ? most->whole() : -1);
}

Value indentation_of(const Value& width) {
  return width.if_string() ? width : operate(string_value(" "), Operator::multiply, width.whole());
}

Value indent_filter(const Value& self, const Arguments& arguments) {
  const auto [width, first, blank] = arguments.bind(0, "width", "first", "blank");
  const Value indentation = indentation_of(width.value_or(Index{4}));
  String text = self.string();
  text.append("\n");
  String result = text.slice(0, 0);
  const Vector<String> lines = split_lines(text, /*keep_ends=*/false);
  for (const String& line : lines) {
    const bool is_first = &line == lines.data();
    if (!is_first) result.append("\n");
    if (is_first ? is_set(first) : is_set(blank) || !line.empty()) result.append(indentation.string());
    result.append(line);
  }
  return result;
}

Value format_filter(const Value& self, const Arguments& arguments) {
  if (!arguments.named.empty()) fail("`format` with names is not supported");
  return format_with_percent(to_text(self).string(), {arguments.positional, SequenceKind::tuple});
}

Value json_filter(const Value& self, const Arguments& arguments) {
  const auto [ascii, indent, separators, sorted] =
      arguments.bind(0, "ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ensure_ascii = is_set(ascii), .sort_keys = is_set(sorted)};
  const auto copy_of = [](const Value& text) {
    Budget::scan(text.string().size());
    return std::string(text.string().view());
  };
  if (is_given(indent)) {
    style.indent = copy_of(indentation_of(*indent));
    style.item_separator = ",";
  }
  if (is_given(separators)) {
    const Iteration pair(*separators);
    if (pair.items().size() != 2) fail("`tojson` needs two separators");
    style.item_separator = copy_of(pair.items()[0]);
    style.key_separator = copy_of(pair.items()[1]);
  }
  return to_json(self, style);
}

Value default_filter(const Value& self, const Arguments& arguments) {
  const auto [otherwise, if_false] = arguments.bind(0, "default_value", "boolean");
  return self.is_undefined() || (is_set(if_false) && !self.is_true()) ? otherwise.value_or(String()) : self;
}

// As Python's int() or float() reads a string.
template <class Number>
std::optional<Number> parse_number(const String& given) {
  Budget::spend(std::ssize(given));
  std::string_view text = strip(given.view());
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  Number number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error == std::errc::result_out_of_range) fail("a number is too large");
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

std::optional<double> real_in(const Value& value) {
  if (value.is_undefined()) fail("it needs a number and has an undefined value");
  if (value.if_string()) return parse_number<double>(value.string());
  return value.is_number() ? std::optional(value.real()) : std::nullopt;
}

Value float_filter(const Value& self, const Arguments& arguments) {
  const auto [otherwise] = arguments.bind(0, "default");
  const std::optional<double> number = real_in(self);
  return number ? *number : otherwise.value_or(0.0);
}

Value int_filter(const Value& self, const Arguments& arguments) {
  const auto [otherwise] = arguments.bind(0, "default");
  if (self.is_whole()) return self.whole();
  if (const auto whole = self.if_string() ? parse_number<Index>(self.string()) : std::nullopt) return *whole;
  const std::optional<double> number = real_in(self);
  if (!number || std::isnan(*number)) return otherwise.value_or(Index{0});
  if (std::abs(*number) >= 0x1p63) fail("a whole number needs more than 64 bits");
  return static_cast<Index>(*number);
}

Value abs_filter(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  if (self.is_float()) return std::abs(self.real());
  return operate(self.whole(), Operator::multiply, Index{self.whole() < 0 ? -1 : 1});
}

Value length_filter(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return length_of(self);
}

Value list_filter(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return Iteration(self).items();
}

Value end_filter(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  const Iteration all(self);
  if (all.items().empty()) return {};
  return arguments.callee == "first" ? all.items().front() : all.items().back();
}

Value reverse_filter(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  if (self.if_string()) return slice_of(self, nullptr, nullptr, Index{-1});
  const Iteration all(self);
  const bool is_generator = self.if_sequence() && self.if_sequence()->kind == SequenceKind::generator;
  return {Items(all.items().rbegin(), all.items().rend()),
          is_generator ? SequenceKind::list : SequenceKind::generator};
}

Value items_filter(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  if (self.is_undefined()) return {Items(), SequenceKind::generator};
  if (!self.if_dict()) fail("`items` needs a dict and has {}", self.description());
  return {call_method(self, arguments).if_sequence()->items, SequenceKind::generator};
}

// `path` is an index, or names and indices with dots between them.
Value follow(Value item, const std::optional<Value>& path) {
  Budget::spend(1);
  if (!is_given(path)) return item;
  if (!path->if_string()) return item_of(item, *path);
  for (const Value& part : Iteration(call_method(*path, {"split", {string_value(".")}}))) {
    const std::optional<Index> index = parse_number<Index>(part.string());
    item = item_of(item, index ? Value(*index) : part);
  }
  return item;
}

// Pairs of the key by which an item is compared, and the item.
Entries keyed(const Value& list, const std::optional<Value>& path,
              const std::optional<Value>& case_sensitive) {
  if (path && path->if_string() && find_in(path->string().view(), ",") != kNowhere)
    fail("sorting by several attributes is not supported");
  Entries entries;
  for (const Value& item : Iteration(list)) {
    const Value key = follow(item, path);
    entries.emplace_back(key.if_string() && !is_set(case_sensitive) ? to_lower(key.string()) : key, item);
  }
  return entries;
}

Items sorted_by_key(Entries entries, bool is_reversed) {
  std::stable_sort(entries.begin(), entries.end(), [&](const auto& a, const auto& b) {
    return !equals(a.first, b.first) && (is_reversed ? is_less(b.first, a.first) : is_less(a.first, b.first));
  });
  Items items;
  for (const auto& entry : entries) items.push_back(entry.second);
  return items;
}

Value sort_filter(const Value& self, const Arguments& arguments) {
  const auto [reversed, case_sensitive, path] = arguments.bind(0, "reverse", "case_sensitive", "attribute");
  return sorted_by_key(keyed(self, path, case_sensitive), is_set(reversed));
}

Value dictsort_filter(const Value& self, const Arguments& arguments) {
  const auto [case_sensitive, by, reversed] = arguments.bind(0, "case_sensitive", "by", "reverse");
  if (!self.if_dict()) fail("`dictsort` needs a dict and has {}", self.description());
  const std::string_view part = by ? by->string().view() : "key";
  if (part != "key" && part != "value") fail("`dictsort` sorts by key or value");
  return sorted_by_key(keyed(call_method(self, {"items"}), Index{part == "key" ? 0 : 1}, case_sensitive),
                       is_set(reversed));
}

Value extreme_filter(const Value& self, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.bind(0, "case_sensitive", "attribute");
  const Entries entries = keyed(self, path, case_sensitive);
  if (entries.empty()) return {};
  return std::ranges::min_element(entries,
                                  [&](const auto& a, const auto& b) {
                                    return arguments.callee == "min" ? is_less(a.first, b.first)
                                                                     : is_less(b.first, a.first);
                                  })
      ->second;
}

Value unique_filter(const Value& self, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.bind(0, "case_sensitive", "attribute");
  Entries seen;
  Items items;
  for (const auto& [key, item] : keyed(self, path, case_sensitive)) {
    set_entry(seen, key, true);
    if (seen.size() > items.size()) items.push_back(item);
  }
  return {std::move(items), SequenceKind::generator};
}

Value sum_filter(const Value& self, const Arguments& arguments) {
  const auto [path, start] = arguments.bind(0, "attribute", "start");
  Value sum = start.value_or(Index{0});
  for (const Value& item : Iteration(self)) sum = operate(std::move(sum), Operator::add, follow(item, path));
  return sum;
}

Value join_filter(const Value& self, const Arguments& arguments) {
  const auto [given, path] = arguments.bind(0, "d", "attribute");
  const Value separator = to_text(given.value_or(Value()));
  const Iteration parts(self);
  String result;
  for (const Value& part : parts) {
    if (&part != parts.items().data()) result.append(separator.string());
    result.append(to_text(follow(part, path)).string());
  }
  return result;
}

// The argument at `at` names a filter or a test, and those after it are its own.
auto inner_call(const Arguments& arguments, std::size_t at, Builtin (*find)(std::string_view),
                const char* kind) {
  if (at >= arguments.positional.size()) fail("`{}` has too few arguments", arguments.callee);
  const std::string_view name = arguments.positional[at].string().view();
  const Builtin builtin = name == "map" ? nullptr : find(name);  // its depth would have no limit
  if (!builtin) fail("the {} `{:.40}` is not supported in `{}`", kind, name, arguments.callee);
  const auto rest = arguments.positional.begin() + static_cast<Index>(at) + 1;
  return std::pair(builtin, Arguments{name, Items(rest, arguments.positional.end()), arguments.named});
}

Value map_filter(const Value& self, const Arguments& arguments) {
  Items items;
  if (self.is_true() && arguments.positional.empty()) {
    const auto [path, otherwise] = arguments.bind(1, "attribute", "default");
    for (const Value& item : Iteration(self)) {
      const Value part = follow(item, path);
      items.push_back(part.is_undefined() && is_given(otherwise) ? *otherwise : part);
    }
  } else if (self.is_true()) {
    const auto [filter, own] = inner_call(arguments, 0, find_filter, "filter");
    for (const Value& item : Iteration(self)) items.push_back(filter(item, own));
  }
  return {std::move(items), SequenceKind::generator};
}

// select, reject, selectattr and rejectattr.
Value select_filter(const Value& self, const Arguments& arguments) {
  Items items;
  if (!self.is_true()) return {std::move(items), SequenceKind::generator};
  const std::size_t paths = arguments.callee.ends_with("attr") ? 1 : 0;
  const auto [test, own] = arguments.positional.size() == paths
                               ? std::pair<Builtin, Arguments>()
                               : inner_call(arguments, paths, find_test, "test");
  for (const Value& item : Iteration(self)) {
    const Value part = follow(item, paths == 1 ? std::optional(arguments.positional[0]) : std::nullopt);
    if ((test ? test(part, own) : part).is_true() == arguments.callee.starts_with("select"))
      items.push_back(item);
  }
  return {std::move(items), SequenceKind::generator};
}

}  // namespace

Builtin find_filter(std::string_view name) {
  static const std::map<std::string_view, Builtin> kFilters = {
      {"abs", abs_filter},         {"capitalize", method_filter}, {"count", length_filter},
      {"d", default_filter},       {"default", default_filter},   {"dictsort", dictsort_filter},
      {"e", escape_filter},        {"escape", escape_filter},     {"first", end_filter},
      {"float", float_filter},     {"format", format_filter},     {"indent", indent_filter},
      {"int", int_filter},         {"items", items_filter},       {"join", join_filter},
      {"last", end_filter},        {"length", length_filter},     {"list", list_filter},
      {"lower", method_filter},    {"map", map_filter},           {"max", extreme_filter},
      {"min", extreme_filter},     {"reject", select_filter},     {"rejectattr", select_filter},
      {"replace", replace_filter}, {"reverse", reverse_filter},   {"safe", safe_filter},
      {"select", select_filter},   {"selectattr", select_filter}, {"sort", sort_filter},
      {"string", string_filter},   {"sum", sum_filter},           {"title", title_filter},
      {"tojson", json_filter},     {"trim", trim_filter},         {"unique", unique_filter},
      {"upper", method_filter}};
  const auto found = kFilters.find(name);
  return found == kFilters.end() ? nullptr : found->second;
}

}  // namespace lockstep::text::jinja
