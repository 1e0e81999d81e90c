#include "data/record.hpp"

#include <fmt/core.h>

#include <string_view>
#include <utility>

#include "core/error.hpp"
#include "text/json.hpp"
#include "text/reader.hpp"

namespace lockstep::data {
namespace {

using nlohmann::json;

constexpr std::string_view kOneArray =
    "JSON Lines has one object on each line: convert a JSON array with `jq -c '.[]'`";

std::string remedy_for_invalid(std::string_view line) {
  text::Utf8Check check;
  check.add(line);
  if (check.first_bad_line()) return "convert the file to UTF-8, as with `iconv -f CP1252 -t UTF-8`";
  line.remove_prefix(line.find_first_not_of(" \t"));
  if (line.starts_with('[')) return std::string(kOneArray);
  if (line == "{") return "JSON Lines has one object on each line: convert indented JSON with `jq -c .`";
  return line.starts_with('{') ? "mend or remove the line"
                               : "mend or remove the line, or give --format text if the file is plain text";
}

// The first few, escaped: they go to a terminal.
std::string list_keys(const json& record) {
  std::string list;
  for (const auto& item : record.items()) {
    if (list.size() > 100) return list + ", ...";
    if (!list.empty()) list += ", ";
    list += json(item.key().substr(0, 40)).dump(-1, ' ', false, json::error_handler_t::ignore);
  }
  return list.empty() ? "none" : list;
}

}  // namespace

std::vector<std::string> strings_of_record(const std::string& line, const std::string& key) {
  json record;
  try {
    record = text::parse_json(line);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}; {}", error.what(), remedy_for_invalid(line)));
  }
  if (!record.is_object()) {
    throw InputError(fmt::format("a JSON {} is not a document; {}", record.type_name(),
                                 record.is_array() ? kOneArray : R"(write it as {"text": "..."})"));
  }
  const auto found = record.find(key);
  if (found == record.end()) {
    throw InputError(
        fmt::format(R"(no key "{}" (it has {}); name the key that holds the text with --json-key)", key,
                    list_keys(record)));
  }

  std::vector<std::string> strings;
  const auto take = [&](json& value) {
    if (!value.is_string()) {
      throw InputError(fmt::format(R"("{}" holds a JSON {}; make it a string or a list of strings)", key,
                                   value.type_name()));
    }
    strings.push_back(std::move(value.get_ref<std::string&>()));
  };
  if (found->is_array()) {
    for (json& value : *found) take(value);
  } else {
    take(*found);
  }
  return strings;
}

}  // namespace lockstep::data
