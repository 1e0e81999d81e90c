#include <charconv>
#include <map>

#include "text/jinja/builtins.hpp"
#include "text/jinja/printing.hpp"

namespace lockstep::text::jinja {
namespace {

using Methods = std::map<std::string_view, Builtin>;

template <Ends ends>
Value strip_method(const Value& self, const Arguments& arguments) {
  const auto [characters] = arguments.bind(0, "");
  return strip(self.string(), ends,
               is_given(characters) ? std::optional(characters->string().view()) : std::nullopt);
}

template <Ends end>
bool has_at_end(std::string_view text, const Value& part) {
  const std::string_view bytes = part.string().view();
  Budget::scan(bytes.size());
  return end == Ends::left ? text.starts_with(bytes) : text.ends_with(bytes);
}

template <Ends end>
Value has_end(const Value& self, const Arguments& arguments) {
  const auto has = [&](const Value& part) { return has_at_end<end>(self.string().view(), part); };
  const Value parts = *arguments.bind(1, "")[0];
  const Sequence* tuple = parts.if_sequence();
  return tuple && tuple->kind == SequenceKind::tuple ? std::ranges::any_of(tuple->items, has) : has(parts);
}

template <Ends end>
Value remove_end(const Value& self, const Arguments& arguments) {
  const String& text = self.string();
  const Value part = *arguments.bind(1, "")[0];
  if (!has_at_end<end>(text.view(), part)) return self;
  return end == Ends::left ? text.slice(part.string().size())
                           : text.slice(0, text.size() - part.string().size());
}

// Searches the reversed bytes, to stay linear.
class BackwardSearch {
 public:
  BackwardSearch(std::string_view text, std::string_view part)
      : text_(text.rbegin(), text.rend()), part_(part.rbegin(), part.rend()) {}

  std::size_t last_before(std::size_t end) const {
    const std::size_t at =
        find_in({text_.data(), text_.size()}, {part_.data(), part_.size()}, text_.size() - end);
    return at == kNowhere ? kNowhere : text_.size() - at - part_.size();
  }

 private:
  Vector<char> text_;
  Vector<char> part_;
};

Items split_at_spaces(const String& text, Index most) {
  Budget::spend(std::ssize(text));
  Items words;
  for (std::string_view rest = text.view(); !(rest = strip(rest, Ends::left)).empty();) {
    std::size_t size = most == std::ssize(words) ? rest.size() : 0;
    for (std::size_t at = size; at < rest.size() && !is_space(take_code(rest, at));) size = at;
    size = std::max<std::size_t>(size, 1);
    const std::size_t begin = text.size() - rest.size();
    words.emplace_back(text.slice(begin, begin + size));
    rest.remove_prefix(size);
  }
  return words;
}

template <Ends from>
Value split_method(const Value& self, const Arguments& arguments) {
  const String& text = self.string();
  const auto [given, limit] = arguments.bind(0, "sep", "maxsplit");
  const Index most = limit ? limit->whole() : -1;
  if (!is_given(given)) {
    if (from == Ends::right && most >= 0) fail("`rsplit` with a limit and no separator is not supported");
    return split_at_spaces(text, most);
  }
  const std::string_view separator = given->string().view();
  if (separator.empty()) fail("it splits at an empty separator");
  Items parts;
  std::size_t at = 0;
  if (from == Ends::left) {
    std::size_t begin = 0;
    for (; most != std::ssize(parts) && (at = find_in(text.view(), separator, begin)) != kNowhere;
         begin = at + separator.size()) {
      parts.emplace_back(text.slice(begin, at));
    }
    parts.emplace_back(text.slice(begin));
    return parts;
  }
  const BackwardSearch search(text.view(), separator);
  std::size_t end = text.size();
  for (; most != std::ssize(parts) && (at = search.last_before(end)) != kNowhere; end = at)
    parts.emplace_back(text.slice(at + separator.size(), end));
  parts.emplace_back(text.slice(0, end));
  std::ranges::reverse(parts);
  return parts;
}

template <Ends from>
std::size_t search_from(std::string_view text, std::string_view part) {
  return from == Ends::left ? find_in(text, part) : BackwardSearch(text, part).last_before(text.size());
}

template <Ends from>
Value find_method(const Value& self, const Arguments& arguments) {
  const std::string_view text = self.string().view();
  const std::size_t at = search_from<from>(text, arguments.bind(1, "")[0]->string().view());
  return at == kNowhere ? Index{-1} : count_characters(text.substr(0, at));
}

template <Ends from>
Value partition_method(const Value& self, const Arguments& arguments) {
  const String& text = self.string();
  const Value separator = *arguments.bind(1, "")[0];
  if (separator.string().empty()) fail("it splits at an empty separator");
  std::size_t at = search_from<from>(text.view(), separator.string().view());
  std::size_t end = at + separator.string().size();
  if (at == kNowhere) at = end = from == Ends::left ? text.size() : 0;
  return {Items{text.slice(0, at), text.slice(at, end), text.slice(end)}, SequenceKind::tuple};
}

const String& plain_string(const Value& self, const Arguments& arguments) {
  if (self.string().is_markup) fail("`{}` of a `safe` string is not supported", arguments.callee);
  return self.string();
}

Value replace_method(const Value& self, const Arguments& arguments) {
  const auto [old, with, most] = arguments.bind(2, "", "", "");
  return replace(plain_string(self, arguments), old->string().view(), with->string(),
                 most ? most->whole() : -1);
}

Value count_method(const Value& self, const Arguments& arguments) {
  const Value item = *arguments.bind(1, "")[0];
  if (const Sequence* sequence = self.if_sequence())
    return Index{
        std::ranges::count_if(sequence->items, [&](const Value& each) { return equals(each, item); })};
  const std::string_view part = item.string().view();
  if (part.empty()) return length_of(self) + 1;
  Index count = 0;
  for (std::size_t at = 0; (at = find_in(self.string().view(), part, at)) != kNowhere; at += part.size())
    ++count;
  return count;
}

Value index_method(const Value& self, const Arguments& arguments) {
  const Value item = *arguments.bind(1, "")[0];
  const Items& items = self.if_sequence()->items;
  const auto found = std::ranges::find_if(items, [&](const Value& each) { return equals(each, item); });
  if (found == items.end()) fail("`index` does not find the item");
  return Index{found - items.begin()};
}

Value join_method(const Value& self, const Arguments& arguments) {
  const Iteration parts(*arguments.bind(1, "")[0]);
  String result;
  for (const Value& part : parts) {
    Budget::spend(1);
    if (&part != parts.items().data()) result.append(plain_string(self, arguments));
    result.append(part.string());
  }
  return result;
}

// With {}, {0} and {name}.
Value format_method(const Value& self, const Arguments& arguments) {
  const String& format = plain_string(self, arguments);
  const std::string_view text = format.view();
  Budget::spend(std::ssize(text));
  String result;
  std::size_t done = 0;
  for (std::size_t at = 0, next = 0; (at = text.find_first_of("{}", done)) != kNowhere;) {
    const bool is_doubled = text.substr(at + 1).starts_with(text[at]);
    result.append(format, done, is_doubled ? at + 1 : at);
    const std::size_t end = is_doubled ? at + 1 : text.find('}', at);
    if (end == kNowhere || end == at) fail("a format has a single brace");
    done = end + 1;
    if (is_doubled) continue;
    const std::string_view field = text.substr(at + 1, end - at - 1);
    std::size_t index = field.empty() ? next++ : kNowhere;
    const bool is_numbered = std::from_chars(field.begin(), field.end(), index).ptr == field.end();
    const Value* value = is_numbered && index < arguments.positional.size()
                             ? &arguments.positional[index]
                             : find_entry(arguments.named, field);
    if (!value) fail("the format `{{{:.40}}}` has no value or is not supported", field);
    result.append(to_text(*value).string());
  }
  result.append(format, done);
  return result;
}

Value splitlines_method(const Value& self, const Arguments& arguments) {
  Items lines;
  for (String& line : split_lines(self.string(), is_set(arguments.bind(0, "keepends")[0])))
    lines.emplace_back(std::move(line));
  return lines;
}

template <String (*change)(const String&)>
Value case_method(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return change(self.string());
}

Value get_method(const Value& self, const Arguments& arguments) {
  const auto [key, otherwise] = arguments.bind(1, "", "");
  const Value* found = find_entry(self.if_dict()->entries, *key);
  return found ? *found : otherwise.value_or(nullptr);
}

Value view_method(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  Items items;
  for (const auto& [key, value] : self.if_dict()->entries) {
    if (arguments.callee == "items") {
      items.emplace_back(Items{key, value}, SequenceKind::tuple);
    } else {
      items.push_back(arguments.callee == "keys" ? key : value);
    }
  }
  return {std::move(items), SequenceKind::view};
}

Value copy_method(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return self;
}

Value unsupported_method(const Value& self, const Arguments& arguments) {
  fail("the method `{}` of {} is not supported", arguments.callee, self.description());
}

Methods string_methods() {
  Methods methods = {{"capitalize", case_method<capitalize>},
                     {"count", count_method},
                     {"endswith", has_end<Ends::right>},
                     {"find", find_method<Ends::left>},
                     {"format", format_method},
                     {"join", join_method},
                     {"lower", case_method<to_lower>},
                     {"lstrip", strip_method<Ends::left>},
                     {"partition", partition_method<Ends::left>},
                     {"removeprefix", remove_end<Ends::left>},
                     {"removesuffix", remove_end<Ends::right>},
                     {"replace", replace_method},
                     {"rfind", find_method<Ends::right>},
                     {"rpartition", partition_method<Ends::right>},
                     {"rsplit", split_method<Ends::right>},
                     {"rstrip", strip_method<Ends::right>},
                     {"split", split_method<Ends::left>},
                     {"splitlines", splitlines_method},
                     {"startswith", has_end<Ends::left>},
                     {"strip", strip_method<Ends::both>},
                     {"upper", case_method<to_upper>}};
  for (const char* name :
       {"casefold", "center", "encode", "index", "isalnum", "isalpha", "isdigit", "islower", "isspace",
        "isupper", "ljust", "rindex", "rjust", "swapcase", "title", "zfill"}) {
    methods[name] = unsupported_method;
  }
  return methods;
}

// Null stands for a method that transformers' sandbox hides, because it changes its object.
const Methods& methods_of(const Value& object) {
  static const Methods kOfStrings = string_methods();
  static const Methods kOfDicts = {{"copy", copy_method}, {"get", get_method},     {"items", view_method},
                                   {"keys", view_method}, {"values", view_method}, {"clear", nullptr},
                                   {"pop", nullptr},      {"popitem", nullptr},    {"setdefault", nullptr},
                                   {"update", nullptr}};
  static const Methods kOfSequences = {{"count", count_method}, {"index", index_method}};
  static const Methods kOfOthers;
  if (object.if_dict()) return kOfDicts;
  if (object.if_string()) return kOfStrings;
  return object.if_sequence() && object.if_sequence()->kind <= SequenceKind::range ? kOfSequences : kOfOthers;
}

}  // namespace

std::optional<Value> method_of(const Value& object, std::string_view name) {
  const Methods& methods = methods_of(object);
  const auto found = methods.find(name);
  if (found == methods.end()) return std::nullopt;
  return found->second ? Value(Callable{.name = found->first, .self = object}) : Value();
}

Value call_method(const Value& self, const Arguments& arguments) {
  return methods_of(self).at(arguments.callee)(self, arguments);
}

}  // namespace lockstep::text::jinja
