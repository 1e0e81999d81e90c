#include "megatron/given.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>

#include "input/text.hpp"
#include "input/values.hpp"
#include "megatron/hjson.hpp"

namespace lockstep::megatron {
namespace {

bool matches(std::string_view pattern, const std::string& name) {
  if (pattern.find('*') == input::kNone) return pattern == name;
  return ::fnmatch(std::string(pattern).c_str(), name.c_str(), FNM_NOESCAPE) == 0;
}

const Option* find_option(const std::string& name, const std::vector<Option>& options) {
  const auto found =
      std::ranges::find_if(options, [&](const Option& each) { return matches(each.name, name); });
  return found == options.end() ? nullptr : &*found;
}

// "; did you mean --lr?", among the names that begin with `block`.
std::string suggestion(std::string_view name, std::string_view block, const std::vector<Option>& options) {
  std::vector<std::string_view> names;
  for (const Option& option : options) {
    const std::string_view known = option.name;
    if (known.starts_with(block) && known.find('*') == input::kNone)
      names.push_back(known.substr(block.size()));
  }
  const std::optional<std::string_view> meant = input::nearest(name.substr(block.size()), names);
  if (!meant) return "; remove it, or see `lockstep pretrain_gpt --help`";
  return fmt::format("; did you mean {}{}?", block, *meant);
}

bool looks_like_a_placeholder(std::string_view value) {
  return value.find_first_of("$ABCDEFGHIJKLMNOPQRSTUVWXYZ") == 0 &&
         value.find_first_of("abcdefghijklmnopqrstuvwxyz") == input::kNone && value.size() > 4;
}

void check_form(const Item& item, std::string_view form, const std::string& value) {
  try {
    if (form == "N") input::parse_count(value);
    if (form == "X") input::parse_real(value);
    if (form == "BOOL") input::parse_flag(value);
  } catch (const input::BadValue& problem) {
    if (looks_like_a_placeholder(value))
      item.refuse("looks like a template's placeholder; have the job script substitute it");
    item.refuse(problem.what());
  }
  const std::vector<std::string_view> choices = input::split_words(form, "|");
  if (choices.size() > 1 && std::ranges::count(choices, input::folded(value), input::folded) == 0)
    item.refuse(fmt::format("is not one of the choices; use one of {}", fmt::join(choices, ", ")));
}

// DeepSpeed passes over most unknown keys. But one may be a slip, or mean something to another version.
[[noreturn]] void refuse_key(const Item& item, const std::vector<Option>& options) {
  const auto has_keys_in = [&](const std::string& block) {
    return std::ranges::any_of(options, [&](const Option& each) { return each.name.starts_with(block); });
  };
  if (has_keys_in(item.name + '.')) item.refuse("should be an object; write its keys between { and }");
  const std::string first = item.name.substr(0, item.name.find('.'));
  if (find_option(first, options) != nullptr) item.refuse("makes an object of a value; remove the { and }");
  item.refuse("is not a key" + suggestion(item.name, has_keys_in(first + '.') ? first + '.' : "", options));
}

}  // namespace

std::string Item::text() const { return fmt::to_string(fmt::join(values, " ")); }
Index Item::count() const { return input::parse_count(values.at(0)); }
double Item::real() const { return input::parse_real(values.at(0)); }
bool Item::is_on() const { return values.empty() || input::parse_flag(values.front()); }

std::string Item::path() const {
  try {
    if (input::trim(text()).empty()) refuse(kNoValue);
    return input::parse_path(text());
  } catch (const input::BadValue& problem) {
    refuse(problem.what());
  }
}

Index Item::count_within(Index least, Index most) const {
  if (count() < least || count() > most) refuse(fmt::format("is out of range; use {} to {}", least, most));
  return count();
}

void Item::refuse(std::string_view problem) const {
  throw InputError(fmt::format("{} {}", citation, problem));
}

Given::Given(const std::vector<std::string>& words, Problems& problems) {
  static const std::vector<Option> options = options_of(flag_table());
  std::string previous = "one";
  for (auto word = words.begin(); word != words.end();) {
    const auto flag = word++;
    const std::size_t sign = flag->find('=');
    Item item{.name = flag->substr(0, sign)};
    const auto next_flag = [&] {
      return std::find_if(word, words.end(), [](const std::string& each) { return each.starts_with("--"); });
    };
    const auto value_follows = [&] {
      return sign == input::kNone && word != words.end() && !word->starts_with("--");
    };
    if (!item.name.starts_with("--")) {
      problems.add(fmt::format("`{}` is not a flag, nor the value of {}; remove it, or name its flag",
                               input::excerpt(*flag), previous));
      word = next_flag();
      continue;
    }
    previous = input::excerpt(item.name);
    if (item.name.find('.') != input::kNone) {
      overrides_.push_back(value_follows() ? *flag + '=' + *word++ : *flag);
      continue;
    }
    const Option* option = find_option(item.name, options);
    if (option == nullptr) {
      problems.add(
          fmt::format("{} is not a flag{}", input::excerpt(item.name), suggestion(item.name, "--", options)));
      word = next_flag();
      continue;
    }
    if (sign != input::kNone) item.values.push_back(flag->substr(sign + 1));
    while (!option->form.empty() && (item.values.empty() || option->is_list) && value_follows())
      item.values.push_back(*word++);
    item.citation = input::trim(input::excerpt(item.name + ' ' + item.text()));
    problems.collect([&] { add(*option, std::move(item)); });
  }
}

std::vector<std::string> Given::add_json(std::string_view bytes, const std::string& file_name,
                                         Problems& problems) {
  static const std::vector<Option> options = options_of(json_table());
  const Document document = read_hjson(bytes, file_name);
  std::vector<std::string> notes;
  notes.reserve(document.repeats.size());
  for (const auto& [path, first_line, line] : document.repeats) {
    notes.push_back(fmt::format("{}:{}: {} replaces the one in line {}", file_name, line,
                                input::excerpt(path), first_line));
  }
  for (const auto& [path, values, line] : document.leaves) {
    Item item{.name = path, .values = values};
    item.citation =
        fmt::format("{}:{}: {} = {}", file_name, line, input::excerpt(path), input::excerpt(item.text()));
    const Option* option = find_option(path, options);
    problems.collect([&] {
      if (option == nullptr) refuse_key(item, options);
      if (item.text() != "auto") add(*option, std::move(item));
    });
  }
  return notes;
}

void Given::add(const Option& option, Item item) {
  written_.push_back(item.name);
  item.row = option.row;
  if (option.form.empty() && !item.values.empty())
    item.refuse("takes no value; give the flag alone, or remove it");
  if (item.values.size() > 1 && !option.is_list) item.refuse("is a list; give one value");
  if (!option.form.empty() && item.values.empty()) item.refuse(kNoValue);
  for (const std::string& value : item.values) check_form(item, option.form, value);
  std::erase_if(items_, [&](const Item& earlier) { return earlier.name == item.name; });  // the last wins
  items_.push_back(std::move(item));
}

const Item* Given::find(std::string_view names) const {
  for (const std::string_view name : input::split_words(names)) {
    const auto found =
        std::ranges::find_if(items_, [&](const Item& item) { return matches(name, item.name); });
    if (found != items_.end()) return &*found;
  }
  return nullptr;
}

bool Given::has_written(std::string_view names) const {
  return std::ranges::any_of(input::split_words(names),
                             [&](std::string_view name) { return std::ranges::count(written_, name) > 0; });
}

bool Given::is_on(std::string_view name) const {
  const Item* item = find(name);
  return item != nullptr && item->is_on();
}

std::string Given::text(std::string_view name, std::string_view absent) const {
  const Item* item = find(name);
  return item != nullptr ? item->text() : std::string(absent);
}

}  // namespace lockstep::megatron
