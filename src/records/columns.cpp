#include "records/columns.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string.hpp>
#include <utility>

#include "core/error.hpp"
#include "text/json.hpp"

namespace lockstep::records {
namespace {

using Members = nlohmann::ordered_json::object_t::Container;

// In the order of Field. The first column of each is also its name.
const std::array<std::vector<std::string>, kFields> kUsualColumns = {{
    {"text"},
    {"messages", "conversations", "conversation"},
    {"system", "system_prompt", "system_message"},
    {"history"},
    {"prompt", "instruction"},
    {"input"},
    {"context"},
    {"reasoning", "reasoning_content", "thinking"},
    {"response", "completion", "output"},
    {"chosen"},
    {"rejected"},
    {"tools", "functions"},
    {"documents"},
    {"chat_template_kwargs"},
    {"label"},
    {"role", "from"},
    {"content", "value", "refusal"},
    {"weight", "train", "training", "loss_mask", "loss"},
    {"masked"},
    {"tool_calls", "function_call"},
    {"name"},
    {"tool_call_id"},
}};

const std::vector<std::string>& usual_columns(Field field) {
  return kUsualColumns[static_cast<std::size_t>(field)];
}

bool are_of_one_object(Field one, Field other) { return (one < Field::role) == (other < Field::role); }

Field field_named(const std::string& name) {
  std::vector<std::string> names;
  for (std::size_t field = 0; field < kFields; ++field) {
    if (std::ranges::count(kUsualColumns[field], name) > 0) return static_cast<Field>(field);
    names.push_back(kUsualColumns[field].front());
  }
  throw InputError(fmt::format("--columns: {} is not a field; write FIELD=COLUMN, with one of {}",
                               in_quotes(name), fmt::join(names, ", ")));
}

Members& members_of(nlohmann::ordered_json& object) {
  return object.get_ref<nlohmann::ordered_json::object_t&>();
}

}  // namespace

bool is_same_name(std::string_view one, std::string_view other) {
  return one.size() == other.size() && ::strncasecmp(one.data(), other.data(), one.size()) ==
                                           0;  // NOLINT(bugprone-suspicious-stringview-data-usage)
}

std::string in_quotes(std::string_view column) { return text::excerpt(column, /*longest=*/42); }

bool is_blank(const nlohmann::ordered_json& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

void Columns::map(std::string_view pairs) {
  std::vector<std::string> list;
  for (const std::string& pair : boost::split(list, pairs, [](char letter) { return letter == ','; })) {
    const std::size_t equals = pair.find('=');
    const std::string name = boost::trim_copy(pair.substr(0, equals));
    if (equals == std::string::npos || name.empty()) {
      throw InputError(fmt::format(
          "--columns: cannot read {}; write FIELD=COLUMN, as in prompt=question, or COLUMN= to leave one out",
          in_quotes(pair)));
    }
    const std::string column = boost::trim_copy(pair.substr(equals + 1));
    if (column.empty()) {
      left_out_.insert(name);
    } else {
      map(field_named(name), column);
      expected_.push_back(column);
    }
  }
}

void Columns::map(Field field, const std::string& column) {
  for (const auto& [other, name] : mapped_) {
    if (other == field || !are_of_one_object(field, other) || !is_same_name(name, column)) continue;
    throw InputError(fmt::format("the column {} is given to two fields, {} and {}; choose one",
                                 in_quotes(column), usual_columns(other).front(),
                                 usual_columns(field).front()));
  }
  mapped_.emplace_back(field, column);
}

void Columns::read_text_from(const std::string& column) {
  map(Field::text, column);
  text_key_ = column;
}

Columns::Match Columns::match(Field field, std::string_view column) const {
  if (is_left_out(column)) return Match::none;
  for (const auto& [other, name] : mapped_) {
    if (are_of_one_object(field, other) && is_same_name(name, column))
      return other == field ? Match::mapped : Match::none;
  }
  if (field == Field::text && text_key_) return Match::none;
  const auto is_it = [&](const std::string& name) { return is_same_name(name, column); };
  return std::ranges::any_of(usual_columns(field), is_it) ? Match::usual : Match::none;
}

std::string Columns::name_of(Field field) const {
  return field == Field::text && text_key_ ? *text_key_ : usual_columns(field).front();
}

bool Columns::is_known(std::string_view column) const {
  for (int field = 0; field < static_cast<int>(Field::role); ++field) {
    if (match(static_cast<Field>(field), column) != Match::none) return true;
  }
  return match(Field::weight, column) != Match::none;
}

std::string Fields::Cell::text() const {
  if (value.is_string()) return std::move(value.get_ref<std::string&>());
  if (value.is_number_integer()) return value.dump();
  throw InputError(fmt::format("{} holds a JSON {}; make it a string", in_quotes(column), value.type_name()));
}

std::optional<bool> Fields::Cell::flag() const {
  const std::string word =
      boost::to_lower_copy(value.is_string() ? boost::trim_copy(value.get<std::string>()) : value.dump());
  if (word == "true" || word == "1" || word == "1.0" || word == "yes") return true;
  if (word == "false" || word == "0" || word == "0.0" || word == "no") return false;
  return std::nullopt;
}

nlohmann::ordered_json& Fields::Cell::structure(std::string_view example) const {
  if (value.is_string()) {
    const std::string json = text();
    try {
      value = text::parse_record(json).value;
    } catch (const InputError& error) {
      const bool is_python = json.starts_with("[{'") || json.starts_with("{'") || json.starts_with("[['");
      throw InputError(fmt::format("{} holds {}; write it as {}", in_quotes(column),
                                   is_python ? "Python's notation, which json.dumps would make JSON"
                                             : std::string("a string with ") + error.what(),
                                   example));
    }
  }
  if (value.is_structured()) return value;
  throw InputError(
      fmt::format("{} holds a JSON {}; write it as {}", in_quotes(column), value.type_name(), example));
}

Fields::Fields(nlohmann::ordered_json& object, const Columns& columns)
    : object_(object), columns_(columns), taken_(object.size()) {}

Columns::Match Fields::best_match(Field field) const {
  Columns::Match best = Columns::Match::usual;
  for (const auto& [column, value] : members_of(object_)) {
    if (!value.is_null()) best = std::max(best, columns_.match(field, column));
  }
  return best;
}

std::optional<Fields::Cell> Fields::take(Field field) {
  const Columns::Match best = best_match(field);
  std::optional<Cell> found;
  for (std::size_t at = 0; auto& [column, value] : members_of(object_)) {
    auto is_taken = taken_[at++];
    if (columns_.match(field, column) != best) continue;
    is_taken = true;
    if (value.is_null() || (found && (is_blank(value) || value == found->value))) continue;
    if (found && found->column == column)
      throw InputError(fmt::format("{} occurs twice; keep one", in_quotes(column)));
    if (found && !is_blank(found->value)) {
      throw InputError(fmt::format(
          "{0} and {1} differ, and either may be the {2}; give --columns {2}={3} or {2}={4}",
          in_quotes(found->column), in_quotes(column), usual_columns(field).front(), found->column, column));
    }
    found.emplace(Cell{column, value});
  }
  return found;
}

std::optional<Fields::Cell> Fields::take_filled(Field field) {
  std::optional<Cell> cell = take(field);
  return cell && !is_blank(cell->value) ? cell : std::nullopt;
}

std::optional<Fields::Cell> Fields::peek(Field field) const {
  const Columns::Match best = best_match(field);
  for (auto& [column, value] : members_of(object_)) {
    if (!value.is_null() && columns_.match(field, column) == best) return Cell{column, value};
  }
  return std::nullopt;
}

void Fields::put_back(const Cell& cell) {
  for (std::size_t at = 0; at < taken_.size(); ++at) {
    if (&members_of(object_)[at].second == &cell.value) taken_[at] = false;
  }
}

std::optional<std::string> Fields::find_untaken(std::initializer_list<std::string_view> names) const {
  for (std::size_t at = 0; const auto& [column, value] : members_of(object_)) {
    if (!taken_[at++] && std::ranges::count(names, column) > 0 && !is_blank(value) &&
        !columns_.is_left_out(column))
      return column;
  }
  return std::nullopt;
}

std::string Fields::list() const {
  std::string list;
  for (const auto& [column, value] : members_of(object_)) {
    if (list.size() > 200) return list + ", ...";
    list += (list.empty() ? "" : ", ") + in_quotes(column) + (value.is_null() ? " (null)" : "");
  }
  return list.empty() ? "none" : list;
}

void Fields::report(std::string_view owner, ColumnUse& use) const {
  // Some files use ids as keys.
  constexpr std::size_t kMostColumns = 200;
  std::string name;
  for (std::size_t at = 0; const auto& [column, value] : members_of(object_)) {
    const bool is_taken = taken_[at++];
    name.assign(owner).append(owner.empty() ? "" : ".").append(column);
    if (is_taken || (!value.is_null() && use.size() < kMostColumns)) use[name] |= is_taken;
  }
}

}  // namespace lockstep::records
