#include "infer/prompts.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "infer/reply_line.hpp"
#include "records/messages.hpp"
#include "text/json.hpp"
#include "text/reader.hpp"

namespace lockstep::infer {
namespace {

using json = nlohmann::ordered_json;  // NOLINT(readability-identifier-naming): the library's spelling

constexpr Index kLongestStop = 1024;
constexpr Index kMostTokens = std::numeric_limits<std::int32_t>::max();

// Of a prompt that is empty or too long. In a file it spoils only its own row.
class BadLength : public InputError {
 public:
  BadLength(const std::string& message, Index count) : InputError(message), tokens(count) {}

  Index tokens;
};

[[noreturn]] void refuse_empty() { throw BadLength("the prompt is empty; give some text to continue", 0); }

void check_size(std::string_view prompt) {
  if (std::ssize(prompt) > kLongestPrompt)
    throw BadLength(fmt::format("the prompt is longer than {}; shorten it", format_bytes(kLongestPrompt)), 0);
}

Request with_prompt(const Prompting& prompting, std::vector<std::int32_t> ids) {
  if (ids.empty()) throw InputError("the prompt has no tokens; give some text to continue");
  if (std::ssize(ids) > prompting.context) {
    throw BadLength(fmt::format("the prompt has {} tokens, more than the model's context of {}; shorten it",
                                ids.size(), prompting.context),
                    std::ssize(ids));
  }
  if (const std::int32_t id = std::ranges::max(ids); id >= prompting.vocabulary) {
    throw InputError(
        fmt::format("the prompt has token {}, but the model has only {}; is the tokenizer its own?", id,
                    prompting.vocabulary));
  }
  Request request = prompting.defaults;
  request.prompt = std::move(ids);
  if (prompting.max_length > 0) request.tokens = prompting.max_length - std::ssize(request.prompt);
  return request;
}

void check_room(const Prompting& prompting, const Request& request) {
  if (request.tokens > 0) return;
  throw BadLength(
      fmt::format(
          R"(the prompt has {} tokens, and the model's generation settings have "max_length" = {}; give --tokens)",
          request.prompt.size(), prompting.max_length),
      std::ssize(request.prompt));
}

std::vector<std::int32_t> ids_of(const Prompting& prompting, text::Conversation conversation) {
  nlohmann::ordered_json& messages = conversation.messages;
  if (prompting.system && messages.front()["role"] != "system") {
    messages.insert(messages.begin(), text::message_of("system", *prompting.system));
  }
  return prompting.tokenizer.encode_chat(conversation, /*open_reply=*/true).ids;
}

Request request_for_text(const Prompting& prompting, std::string_view prompt) {
  if (prompt.empty()) refuse_empty();
  check_size(prompt);
  return with_prompt(prompting, prompting.chat ? ids_of_turns(prompting, std::array{std::string(prompt)})
                                               : prompting.tokenizer.encode_prompt(prompt));
}

std::string shown(const json& value) { return text::excerpt(value, /*longest=*/40); }

// For an error that names some keys, and the option that takes them.
struct KeyList {
  void add(const std::string& key) {
    const std::string quoted = shown(key);
    if (keys.size() < 20) keys.push_back(quoted.substr(1, quoted.size() - 2));
  }
  std::string in_quotes() const { return fmt::format(R"("{}")", fmt::join(keys, R"(", ")")); }
  std::string as_option() const { return fmt::format("{}", fmt::join(keys, ",")); }

  std::vector<std::string> keys;
};

// A record's members, each taken once, so that the rest is known.
class Members {
 public:
  Members(const json& record, const Prompting& prompting) : prompting_(prompting), record_(record) {}

  // Null if absent, as tables that are saved as JSON write it.
  json take(const std::string& key) {
    const std::string& column = *taken_.insert(column_for(key)).first;
    return is_given(column) ? record_[column] : json();
  }
  bool has(const std::string& key) const { return is_given(column_for(key)); }

  // From the column that --columns names, if the record has that.
  json take(records::Field field) {
    for (const auto& item : record_.items()) {
      if (!is_mapped(field, item.key())) continue;
      if (json value = take(item.key()); !value.is_null()) return value;
    }
    return take(prompting_.columns.name_of(field));
  }

  // Whether the record has a column for something that was taken, be it empty.
  bool has_taken_a_column() const {
    return std::ranges::any_of(
        taken_, [&](const std::string& column) { return record_.contains(column) && !is_ignored(column); });
  }

  // A cell of CSV may spell a number or a list.
  json take_spelt(const std::string& key, json::value_t kind) {
    json value = take(key);
    if (!prompting_.has_only_strings || !value.is_string()) return value;
    json spelt = json::parse(value.get_ref<const std::string&>(), nullptr, /*allow_exceptions=*/false);
    return (kind == json::value_t::array ? spelt.is_array() : spelt.is_number()) ? spelt : value;
  }

  template <class Number>
  void take_number(const char* key, Number& number) {
    const json value = take_spelt(key, json::value_t::number_float);
    if (value.is_null()) return;
    constexpr bool kWhole = std::is_integral_v<Number>;
    const double real = value.is_number() ? value.get<double>() : -1;
    const bool whole = value.is_number_unsigned() || (real == std::floor(real) && real < 0x1p53);
    if (real < 0 || (kWhole && (!whole || real > static_cast<double>(std::numeric_limits<Number>::max())))) {
      throw InputError(
          fmt::format(R"("{}" is {}; make it a {}number that is not negative{})", key, shown(value),
                      kWhole ? "whole " : "",
                      value.is_string() && !prompting_.has_only_strings ? ", without quotes" : ""));
    }
    number = value.get<Number>();
  }

  // Prompt::columns: the id, and then what was not taken or is to be kept.
  std::string pass_on() {
    const json id = take("id");
    std::string columns = id.is_null() ? "" : fmt::format(R"("id": {}, )", id.dump());
    KeyList unread;
    for (const auto& item : record_.items()) {
      const std::string& key = item.key();
      if (!is_kept(key) || key == column_for("id")) {
        if (taken_.contains(key) || is_ignored(key)) continue;
        if (prompting_.seems_a_setting(key)) {
          if (is_given(key)) unread.add(key);
          continue;
        }
      }
      std::string name = key;
      while (is_field_of_reply(name) || (name != key && record_.contains(name))) name.insert(0, "input_");
      columns += fmt::format("{}: {}, ", json(name).dump(), item.value().dump());
    }
    if (unread.keys.empty()) return columns;
    throw InputError(
        fmt::format("it has {0}, which generate does not read; use tokens, temperature, top_k, top_p, "
                    "repetition_penalty, seed or stop, copy it to the output with --keep-key {1}, or add "
                    "--ignore-key {1}",
                    unread.in_quotes(), unread.as_option()));
  }

 private:
  bool is_mapped(records::Field field, const std::string& column) const {
    return prompting_.columns.match(field, column) == records::Columns::Match::mapped;
  }
  // By its own name, or by the one that --columns gives it.
  bool is_kept(const std::string& column) const {
    const auto keeps = [&](records::Field field) {
      return is_mapped(field, column) && prompting_.kept.contains(prompting_.columns.name_of(field));
    };
    return prompting_.kept.contains(column) || keeps(records::Field::prompt) ||
           keeps(records::Field::messages);
  }
  bool is_ignored(const std::string& key) const {
    return prompting_.ignored.contains(key) || prompting_.columns.is_left_out(key);
  }
  bool is_given(const std::string& column) const {
    if (is_ignored(column) || !record_.contains(column)) return false;
    return prompting_.has_only_strings ? !records::is_blank(record_[column]) : !record_[column].is_null();
  }
  // A spreadsheet's header may be in any letter case.
  std::string column_for(const std::string& key) const {
    if (record_.contains(key)) return key;
    for (const auto& item : record_.items()) {
      if (records::is_same_name(item.key(), key)) return item.key();
    }
    return key;
  }

  const Prompting& prompting_;
  const json& record_;
  std::set<std::string> taken_;
};

const std::string& string_in(const json& value, std::string_view key) {
  if (!value.is_string()) throw InputError(fmt::format(R"("{}" is {}; make it a string)", key, shown(value)));
  return value.get_ref<const std::string&>();
}

// As `prepare` reads them.
text::Conversation conversation_in(const Prompting& prompting, json messages, Members& line) {
  constexpr std::string_view kExample = R"([{"role": "user", "content": "..."}, ...])";
  const std::string owner = "messages";
  const records::Fields::Cell cell{owner, messages};
  if (messages.is_string()) cell.structure(kExample);
  if (!messages.is_array() || messages.empty()) {
    throw InputError(fmt::format(R"("messages" is {}; write it as {})", shown(messages), kExample));
  }
  for (json& message : messages) {
    if (!message.is_object()) continue;
    for (const std::string& key : prompting.ignored) message.erase(key);
  }
  const records::Columns& columns = prompting.columns;
  records::ColumnUse use;
  records::ConversationBuilder builder(columns, use);
  builder.add_messages(cell, /*are_learned=*/false);
  KeyList unread;
  for (const auto& [key, is_used] : use) {
    if (!is_used) unread.add(key.substr(owner.size() + 1));
  }
  if (!unread.keys.empty()) {
    throw InputError(
        fmt::format("a message has {}, which generate does not read; use role, content, "
                    "reasoning_content or tool_calls, or add --ignore-key {}",
                    unread.in_quotes(), unread.as_option()));
  }

  json variables = json::object();
  for (const char* key : {"tools", "documents", "chat_template_kwargs"}) variables[key] = line.take(key);
  records::Fields fields(variables, columns);
  builder.take_variables(fields);
  for (const json& message : builder.conversation().messages)
    check_size(string_in(message["content"], "content"));
  return std::move(builder.conversation());
}

Request request_in(const Prompting& prompting, Members& line) {
  const json prompt = line.take(records::Field::prompt);
  json messages = line.take(records::Field::messages);
  if (prompt.is_null() && messages.is_null() && (line.has_taken_a_column() || prompting.omits_null_prompts))
    refuse_empty();
  if (prompt.is_null() == messages.is_null()) {
    throw InputError(fmt::format(R"(it has {} "prompt" {} "messages"; {}{})",
                                 prompt.is_null() ? "neither" : "both", prompt.is_null() ? "nor" : "and",
                                 kExampleOfPrompt,
                                 prompt.is_null() ? ", or give --columns prompt=COLUMN" : ""));
  }
  Request request =
      prompt.is_null()
          ? with_prompt(prompting, ids_of(prompting, conversation_in(prompting, std::move(messages), line)))
          : request_for_text(prompting, string_in(prompt, "prompt"));
  if (!line.has("tokens")) check_room(prompting, request);
  return request;
}

void take_settings(const Prompting& prompting, Members& line, Request& request) {
  line.take_number("tokens", request.tokens);
  if (line.has("top_k") || line.has("top_p")) request.sampling.temperature = prompting.sampling_temperature;
  line.take_number("temperature", request.sampling.temperature);
  line.take_number("top_k", request.sampling.top_k);
  line.take_number("top_p", request.sampling.top_p);
  line.take_number("repetition_penalty", request.repetition_penalty);
  line.take_number("seed", request.sampling.seed);
  // Null has no items, and a string is its own only one.
  for (const json& stop : line.take_spelt("stop", json::value_t::array))
    request.stop_texts.push_back(string_in(stop, "stop"));
  check_settings(request);
}

json object_in(const std::string& line) {
  json record;
  try {
    record = text::parse_record(line).value;
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}; {}", error.what(), kExampleOfPrompt));
  }
  if (!record.is_object())
    throw InputError(fmt::format("it is a JSON {}; {}", record.type_name(), kExampleOfPrompt));
  return record;
}

}  // namespace

void check_settings(const Request& request) {
  const auto require = [](bool holds, const char* key, auto value, std::string_view range) {
    if (!holds) throw SettingError(key, fmt::format("is {}; use {}", value, range));
  };
  const Sampling& sampling = request.sampling;
  const double penalty = request.repetition_penalty;
  require(request.tokens >= 1 && request.tokens <= kMostTokens, "tokens", request.tokens,
          fmt::format("1 to {}", kMostTokens));
  require(sampling.temperature >= 0 && sampling.temperature <= kHighestTemperature, "temperature",
          sampling.temperature, "0 (greedy) to 1000");
  require(sampling.top_k >= 0, "top_k", sampling.top_k, "1 or more, or 0 for all");
  require(sampling.top_p > 0 && sampling.top_p <= 1, "top_p", sampling.top_p, "more than 0 and at most 1");
  require(penalty >= 1 / kHighestPenalty && penalty <= kHighestPenalty, "repetition_penalty", penalty,
          "0.01 to 100, where 1 is none");
  for (const std::string& stop : request.stop_texts) {
    require(!stop.empty() && std::ssize(stop) <= kLongestStop, "stop",
            counted(std::ssize(stop), "byte") + " long", fmt::format("1 to {}", kLongestStop));
  }
}

std::string read_prompt(const std::string& path) {
  text::Reader reader(path);
  std::string prompt;
  while (!reader.peek().empty()) check_size(prompt += reader.next_piece());
  return prompt;
}

Request request_for(const Prompting& prompting, std::string_view prompt) {
  Request request = request_for_text(prompting, prompt);
  check_room(prompting, request);
  return request;
}

std::vector<std::int32_t> ids_of_turns(const Prompting& prompting, std::span<const std::string> turns) {
  text::Conversation conversation;
  for (const std::string& turn : turns)
    conversation.messages.push_back(
        text::message_of(conversation.messages.size() % 2 == 0 ? "user" : "assistant", turn));
  return ids_of(prompting, std::move(conversation));
}

Request request_for(const Prompting& prompting, std::vector<std::int32_t> ids) {
  Request request = with_prompt(prompting, std::move(ids));
  check_room(prompting, request);
  return request;
}

std::vector<std::string> keys_of(const std::string& record) {
  const json object = object_in(record);
  std::vector<std::string> keys;
  keys.reserve(object.size());
  for (const auto& item : object.items()) keys.push_back(item.key());
  return keys;
}

Prompt parse_prompt(const Prompting& prompting, const std::string& record) {
  const json object = object_in(record);
  Members line(object, prompting);
  Prompt prompt;
  try {
    prompt.request = request_in(prompting, line);
    prompt.tokens = std::ssize(prompt.request.prompt);
  } catch (const BadLength& error) {
    prompt = {.request = prompting.defaults, .error = error.what(), .tokens = error.tokens};
  }
  take_settings(prompting, line, prompt.request);
  prompt.columns = line.pass_on();
  return prompt;
}

}  // namespace lockstep::infer
