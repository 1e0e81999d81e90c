#include "records/messages.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string.hpp>
#include <cstring>
#include <string_view>
#include <utility>

#include "core/error.hpp"
#include "text/json.hpp"

namespace lockstep::records {
namespace {

using nlohmann::ordered_json;

constexpr std::string_view kMessages = R"([{"role": "user", "content": "..."}, ...])";
constexpr std::string_view kCalls = R"([{"function": {"name": "...", "arguments": {...}}}])";

// ShareGPT's role for a reply whose content is calls.
constexpr std::string_view kCaller = "function_call";

// Empty if it is no usual name for one.
std::string_view role_of(const std::string& spelling) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 20> kRoles = {{
      {"user", "user"},           {"assistant", "assistant"},
      {"system", "system"},       {"developer", "developer"},
      {"tool", "tool"},           {"human", "user"},
      {"prompter", "user"},       {"gpt", "assistant"},
      {"chatgpt", "assistant"},   {"bing", "assistant"},
      {"bard", "assistant"},      {"bot", "assistant"},
      {"ai", "assistant"},        {"model", "assistant"},
      {"function", "tool"},       {"function_response", "tool"},
      {"observation", "tool"},    {"ipython", "tool"},
      {"function_call", kCaller}, {"tool_call", kCaller},
  }};
  const std::string name = boost::to_lower_copy(boost::trim_copy(spelling));
  for (const auto& [known, role] : kRoles) {
    if (known == name) return role;
  }
  return {};
}

// As Python's json.dumps spaces it.
std::string spaced_json(const ordered_json& value) {
  std::string json = value.dump(0);
  boost::replace_all(json, ",\n", ", ");
  std::erase(json, '\n');
  return json;
}

bool is_part(const ordered_json& part) { return part.is_object() && part.contains("type"); }

struct Content {
  std::string text;
  std::string reasoning;
};

void add_part(const ordered_json& part, Content& content) {
  if (part.is_string()) {
    content.text += part.get_ref<const std::string&>();
    return;
  }
  const ordered_json type = is_part(part) ? part["type"] : "text";
  const bool is_reasoning = type == "thinking" || type == "reasoning";
  if (is_reasoning || type == "text" || type == "input_text" || type == "output_text" || type == "refusal") {
    for (const char* key : {"text", "content", "thinking", "reasoning", "refusal"}) {
      if (!part.contains(key) || !part[key].is_string()) continue;
      (is_reasoning ? content.reasoning : content.text) += part[key].get_ref<const std::string&>();
      return;
    }
  }
  throw InputError(fmt::format(
      R"(a message has the part {}, but only text is read; write it as {{"type": "text", "text": "..."}})",
      text::excerpt(part, 60)));
}

Content content_of(const Fields::Cell& cell, std::string_view role) {
  const ordered_json& value = cell.value;
  const bool has_parts =
      value.is_array() && !value.empty() && std::all_of(value.begin(), value.end(), is_part);
  if ((role == "tool" || role == kCaller) && !value.is_string() && (!has_parts || role == kCaller))
    return {spaced_json(value)};
  if (!value.is_array()) return {cell.text()};
  Content content;
  for (const ordered_json& part : value) add_part(part, content);
  return content;
}

ordered_json without_nulls(ordered_json object) {
  ordered_json kept = ordered_json::object();
  for (const auto& item : object.items()) {
    if (!item.value().is_null()) kept[item.key()] = std::move(item.value());
  }
  return kept;
}

ordered_json wrapped(ordered_json function) {
  if (function.contains("function")) return function;
  return {{"type", "function"}, {"function", std::move(function)}};
}

ordered_json calls_of(const Fields::Cell& cell) {
  constexpr std::size_t kMostKeys = 64;
  ordered_json calls = std::move(cell.structure(kCalls));
  if (calls.is_object()) calls = ordered_json::array({std::move(calls)});
  for (ordered_json& call : calls) {
    const auto require = [&](bool holds) {
      if (holds) return;
      throw InputError(fmt::format("{} has the call {}; write calls as {}", in_quotes(cell.column),
                                   text::excerpt(call, 60), kCalls));
    };
    require(call.is_object() && call.size() <= kMostKeys);
    call = without_nulls(std::move(call));
    if (!call.contains("function") && call.contains("id")) {
      const ordered_json id = call["id"];
      call.erase("id");
      call = {{"id", id}, {"type", "function"}, {"function", std::move(call)}};
    }
    call = wrapped(std::move(call));
    ordered_json& function = call["function"];
    require(function.contains("name") && function["name"].is_string());
    // Under another name they would not be shown.
    require(function.contains("arguments") || function.size() == 1);
    ordered_json& arguments = function["arguments"];
    if (is_blank(arguments)) arguments = ordered_json::object();
    const std::string name = "arguments";
    require(Fields::Cell{name, arguments}.structure(R"({"name": "value"})").is_object());
  }
  return calls;
}

std::optional<bool> weight_of(Fields& message) {
  std::optional<bool> weight;
  for (const Field field : {Field::weight, Field::masked}) {
    const std::optional<Fields::Cell> cell = message.take_filled(field);
    if (!cell) continue;
    const std::optional<bool> flag = cell->flag();
    if (!flag) {
      throw InputError(fmt::format(
          "a message's {} is {}, but a reply is learned whole or not at all; make it 0 or 1, or leave it out "
          "with --columns {}=",
          in_quotes(cell->column), text::excerpt(cell->value, 40), cell->column));
    }
    weight = weight.value_or(true) && *flag == (field == Field::weight);
  }
  return weight;
}

}  // namespace

bool holds_messages(const ordered_json& value) {
  if (!value.is_string()) return value.is_structured();
  const auto& text = value.get_ref<const std::string&>();
  if (text.starts_with("[{'role': ") || text.starts_with("[{'content': ")) return true;
  if (!text.starts_with("[{") || !text.ends_with("}]")) return false;
  try {
    const ordered_json list = text::parse_record(text).value;
    return std::all_of(list.begin(), list.end(), [](const ordered_json& item) {
      return item.contains("role") && (item.contains("content") || item.contains("tool_calls"));
    });
  } catch (const InputError&) {
    return false;
  }
}

bool mentions(const ordered_json& messages, const std::string& text) {
  const std::string bare = boost::trim_copy(text);
  return std::any_of(messages.begin(), messages.end(), [&](const ordered_json& message) {
    const auto& content = message["content"].get_ref<const std::string&>();
    return ::memmem(content.data(), content.size(), bare.data(), bare.size()) != nullptr;  // in linear time
  });
}

bool awaits_reply(ordered_json& messages, const Columns& columns) {
  ordered_json parsed;
  if (messages.is_string())
    parsed = ordered_json::parse(messages.get_ref<const std::string&>(), nullptr, /*allow_exceptions=*/false);
  ordered_json& list = messages.is_string() ? parsed : messages;
  if (!list.is_array() || list.empty() || !list.back().is_object()) return false;
  const std::optional<Fields::Cell> speaker = Fields(list.back(), columns).peek(Field::role);
  if (!speaker || !speaker->value.is_string()) return false;
  const std::string_view role = role_of(speaker->value.get<std::string>());
  return role == "user" || role == "tool";
}

void ConversationBuilder::add(std::string_view role, std::string content, bool is_learned) {
  conversation_.messages.push_back(text::message_of(std::string(role), std::move(content)));
  conversation_.is_learned.push_back(is_learned);
}

void ConversationBuilder::add_message(ordered_json& object, const std::string& owner, bool is_learned) {
  Fields message(object, columns_);
  const std::optional<Fields::Cell> speaker = message.take(Field::role);
  const std::optional<Fields::Cell> said = message.take(Field::content);
  const std::optional<Fields::Cell> called = message.take_filled(Field::tool_calls);
  const std::optional<Fields::Cell> thought = message.take_filled(Field::reasoning);
  if (!speaker || !(said || called || thought)) {
    throw InputError(
        fmt::format(R"(a message has no "{0}" (it has {1}); add it, or name its key with --columns {0}=KEY)",
                    speaker ? "content" : "role", message.list()));
  }
  is_share_gpt_ |= speaker->column == "from";
  const std::string spelling = speaker->text();
  std::string_view role = role_of(spelling);
  if (role.empty()) {
    throw InputError(fmt::format(
        "the role {} is not system, developer, user, assistant or tool, nor a usual name for one; rename it",
        in_quotes(spelling)));
  }
  Content content = said ? content_of(*said, role) : Content{};
  if (thought) content.reasoning.insert(0, thought->text());
  ordered_json calls = called ? calls_of(*called) : ordered_json();
  if (role == kCaller) {
    role = "assistant";
    ordered_json json = std::exchange(content.text, {});
    if (said && !called) calls = calls_of({said->column, json});
    if (called) content.text = json;
  }

  const std::optional<bool> weight = weight_of(message);
  if (role != "assistant" && (!calls.empty() || !content.reasoning.empty()))
    throw InputError(
        fmt::format("a {} message has tool calls or reasoning; give them to the assistant", role));
  if (role != "assistant" && weight.value_or(false)) {
    throw InputError(fmt::format(
        "a {} message is marked to be learned, which only replies are; remove the mark, or leave all marks "
        "out with --columns {}=",
        role,
        (message.peek(Field::weight) ? message.peek(Field::weight) : message.peek(Field::masked))
            .value()
            .column));
  }
  if (const auto key = message.find_untaken(
          {"train_detail", "training_detail", "functions", "tools", "image", "images", "audio", "video"})) {
    throw InputError(fmt::format(
        "a message has {}, which is not supported; leave it out with --columns {}=", in_quotes(*key), *key));
  }

  add(role, std::move(content.text), role == "assistant" && weight.value_or(is_learned));
  ordered_json& added = conversation_.messages.back();
  if (!content.reasoning.empty()) added["reasoning_content"] = std::move(content.reasoning);
  if (!calls.empty()) added["tool_calls"] = std::move(calls);
  if (const auto name = message.take_filled(Field::name)) added["name"] = name->text();
  if (const auto id = message.take_filled(Field::tool_call_id)) added["tool_call_id"] = id->text();
  message.report(owner, use_);
}

void ConversationBuilder::add_messages(const Fields::Cell& list, bool are_learned) {
  ordered_json& items = list.structure(kMessages);
  if (items.is_object()) return add_message(items, list.column, are_learned);
  for (ordered_json& item : items) {
    if (item.is_object()) {
      add_message(item, list.column, are_learned);
    } else if (item.is_array() && item.size() == 2) {
      add("user", Fields::Cell{list.column, item[0]}.text());
      add("assistant", Fields::Cell{list.column, item[1]}.text(), are_learned);
    } else {
      throw InputError(fmt::format("{} holds a JSON {} among its messages; write them as {}",
                                   in_quotes(list.column), item.type_name(), kMessages));
    }
  }
}

void ConversationBuilder::take_variables(Fields& record) {
  ordered_json& variables = conversation_.variables;
  const auto set = [&](const char* name, const Fields::Cell& cell, ordered_json list) {
    if (list.empty()) return;
    if (variables.contains(name) && !is_blank(variables[name]) && variables[name] != list) {
      throw InputError(fmt::format(R"({} and "chat_template_kwargs" have different {}; keep one)",
                                   in_quotes(cell.column), name));
    }
    variables[name] = list.is_array() ? std::move(list) : ordered_json::array({std::move(list)});
  };
  if (const auto options = record.take_filled(Field::chat_template_kwargs)) {
    constexpr std::size_t kMostVariables = 256;
    ordered_json& given = options->structure(R"({"enable_thinking": false})");
    if (!given.is_object() || given.size() > kMostVariables) {
      throw InputError(fmt::format("{} is not an object of at most {} variables; make it one",
                                   in_quotes(options->column), kMostVariables));
    }
    variables = without_nulls(std::move(given));
  }
  if (const auto cell = record.take_filled(Field::tools)) {
    constexpr std::string_view kTools = R"([{"type": "function", "function": {"name": "...", ...}}])";
    ordered_json tools = std::move(cell->structure(kTools));
    if (tools.is_object() && !tools.empty()) tools = ordered_json::array({std::move(tools)});
    for (ordered_json& tool : tools) {
      tool = std::move(Fields::Cell{cell->column, tool}.structure(kTools));
      // These two forms list bare functions; transformers' own is passed on as it is.
      if (is_share_gpt_ || cell->column == "functions") tool = wrapped(std::move(tool));
    }
    set("tools", *cell, std::move(tools));
  }
  if (const auto cell = record.take_filled(Field::documents))
    set("documents", *cell, std::move(cell->structure(R"([{"title": "...", "text": "..."}])")));
}

}  // namespace lockstep::records
