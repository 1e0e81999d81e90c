#include "data/record.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "core/error.hpp"
#include "text/json.hpp"
#include "text/utf8_check.hpp"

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

json parse_record(std::string_view line) {
  json record;
  try {
    record = text::parse_json(std::string(line));
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}; {}", error.what(), remedy_for_invalid(line)));
  }
  if (!record.is_object()) {
    throw InputError(fmt::format("a JSON {} is not a document; {}", record.type_name(),
                                 record.is_array() ? kOneArray : R"(write it as {"text": "..."})"));
  }
  return record;
}

bool is_chat(const json& record) { return record.contains("messages") || record.contains("prompt"); }

std::string string_at(const json& object, const char* key) {
  const json& value = text::member(object, key);
  if (value.is_string()) return value;
  throw InputError(object.contains(key)
                       ? fmt::format(R"("{}" holds a JSON {}; make it a string)", key, value.type_name())
                       : fmt::format(R"(no key "{}" (it has {}); add it)", key, list_keys(object)));
}

// Leaving them out would teach the model to answer without them.
void refuse_tools(const json& object) {
  for (const char* key : {"tools", "tool_calls", "functions", "function_call"}) {
    if (text::member(object, key).empty()) continue;
    throw InputError(
        fmt::format(R"("{}" is not supported; write tools and their calls into "content")", key));
  }
}

nlohmann::ordered_json message_of(const json& message) {
  if (!message.is_object()) {
    throw InputError(fmt::format(
        R"(a message is a JSON {}; write it as {{"role": "user", "content": "..."}})", message.type_name()));
  }
  refuse_tools(message);
  const std::string role = string_at(message, "role");
  if (role != "system" && role != "user" && role != "assistant") {
    throw InputError(
        fmt::format("the role {} is not one of system, user, assistant; rename it", text::excerpt(role)));
  }
  return text::message_of(role, string_at(message, "content"));
}

}  // namespace

std::optional<Format> format_of_record(std::string_view line, const std::string& key) try {
  if (line.find('{') == std::string_view::npos) return std::nullopt;
  const json record = parse_record(line);
  if (!text::member(record, key.c_str()).is_null()) return Format::json_lines;
  return is_chat(record) ? std::optional(Format::chat) : std::nullopt;
} catch (const InputError&) {
  return std::nullopt;
}

text::Conversation messages_of_record(std::string_view line) {
  const json record = parse_record(line);
  if (!is_chat(record)) {
    throw InputError(
        fmt::format(R"(no key "messages" or "prompt" (it has {}); a dataset of chats holds nothing else)",
                    list_keys(record)));
  }
  refuse_tools(record);
  text::Conversation conversation;
  nlohmann::ordered_json& messages = conversation.messages;
  if (!text::member(record, "system").is_null())
    messages.push_back(text::message_of("system", string_at(record, "system")));
  if (const json& list = text::member(record, "messages"); !list.is_null()) {
    for (const json& message : list) messages.push_back(message_of(message));
  } else {
    const bool completion = record.contains("completion") && !record.contains("response");
    messages.push_back(text::message_of("user", string_at(record, "prompt")));
    messages.push_back(
        text::message_of("assistant", string_at(record, completion ? "completion" : "response")));
  }
  if (std::none_of(messages.begin(), messages.end(),
                   [](auto& each) { return each["role"] == "assistant"; })) {
    throw InputError(
        "no message is the assistant's, so there is nothing to learn; add one, or remove the line");
  }
  return conversation;
}

std::vector<std::string> strings_of_record(std::string_view line, const std::string& key) {
  json record = parse_record(line);
  const auto found = record.find(key);
  if (found == record.end() && is_chat(record)) {
    throw InputError("a chat cannot join documents in one dataset; prepare chats on their own");
  }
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
