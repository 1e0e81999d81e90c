#include "text/jinja/builtins.hpp"
#include "text/jinja/operators.hpp"
#include "text/jinja/printing.hpp"

namespace lockstep::text::jinja {
namespace {

Value make_range(const Arguments& arguments) {
  const auto [first, second, third] = arguments.bind(1, "", "", "");
  const Index end = (second ? second : first)->whole();
  const Index step = third ? third->whole() : 1;
  if (step == 0) fail("a range has the step 0");
  Items items;
  for (Index at = second ? first->whole() : 0; step > 0 ? at < end : at > end;) {
    items.emplace_back(at);
    at = operate(at, Operator::add, step).whole();
  }
  return {std::move(items), SequenceKind::range};
}

Value make_dict(const Arguments& arguments) {
  if (arguments.positional.size() > 1) fail("`{}` has too many arguments", arguments.callee);
  Entries entries;
  for (const Value& given : arguments.positional) {
    if (const Dict* dict = given.if_dict()) {
      entries = dict->entries;
      break;
    }
    for (const Value& item : Iteration(given)) {
      const Iteration pair(item);
      if (pair.items().size() != 2) fail("`{}` needs pairs", arguments.callee);
      set_entry(entries, pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [name, value] : arguments.named) set_entry(entries, name, value);
  return entries;
}

// One directive at a time, because strftime lets a width ask for any amount of text.
String format_time(const String& format, const std::tm& now) {
  constexpr std::string_view kDirectives = "aAbBdeFHIjmMpSTuwyY%";
  String result;
  std::size_t done = 0;
  for (std::size_t at = 0; (at = find_in(format.view(), "%", done)) != kNowhere;) {
    result.append(format, done, at);
    const std::string directive(format.view().substr(at, format.view().substr(at).starts_with("%-") ? 3 : 2));
    if (directive.size() < 2 || kDirectives.find(directive.back()) == kNowhere)
      fail("the time format `{}` is not supported", directive);
    std::array<char, 64> text{};
    result.append({text.data(), std::strftime(text.data(), text.size(), directive.c_str(), &now)});
    done = at + directive.size();
  }
  result.append(format, done);
  return result;
}

}  // namespace

void Arguments::bind_to(std::span<const std::string_view> names, std::size_t required,
                        std::span<std::optional<Value>> values) const {
  if (positional.size() > names.size()) fail("`{}` has too many arguments", callee);
  std::ranges::copy(positional, values.begin());
  for (const auto& [key, value] : named) {
    const std::size_t at = std::ranges::find(names, key.string().view()) - names.begin();
    if (at == names.size() || values[at]) fail("`{}` cannot take `{:.40}` here", callee, key.string().view());
    values[at] = value;
  }
  for (const std::optional<Value>& value : values.first(required)) {
    if (!value) fail("`{}` has too few arguments", callee);
  }
}

std::optional<Value> find_function(std::string_view name) {
  for (const std::string_view known : {"dict", "namespace", "raise_exception", "range", "strftime_now"}) {
    if (name == known) return Callable{.name = known};
  }
  return std::nullopt;
}

Value call_function(const Arguments& arguments, const std::tm& now) {
  if (arguments.callee == "range") return make_range(arguments);
  if (arguments.callee == "strftime_now") return format_time(arguments.bind(1, "format")[0]->string(), now);
  if (arguments.callee != "raise_exception") return make_dict(arguments);
  const Value message = to_text(*arguments.bind(1, "message")[0]);
  const std::string_view text = message.string().view();
  std::string shown(text.substr(0, skip_characters(text, 0, 300)));
  std::ranges::replace_if(
      shown, [](unsigned char byte) { return byte < ' '; }, ' ');
  throw Objection(shown);
}

}  // namespace lockstep::text::jinja
