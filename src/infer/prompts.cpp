#include "infer/prompts.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <limits>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "records/messages.hpp"
#include "text/json.hpp"
#include "text/reader.hpp"

namespace lockstep::infer {
namespace {

using json = nlohmann::ordered_json;  // NOLINT(readability-identifier-naming): the library's spelling

constexpr Index kLargestFile = Index{1} << 30;  // bytes: all its prompts are held at once
constexpr Index kLongestStop = 1024;
constexpr Index kMostTokens = std::numeric_limits<std::int32_t>::max();

constexpr std::string_view kExample = R"(write each line as {"prompt": "..."})";

void check_size(std::string_view prompt) {
  if (std::ssize(prompt) > kLongestPrompt) {
    throw InputError(fmt::format("the prompt is longer than {}; shorten it", format_bytes(kLongestPrompt)));
  }
}

Request with_prompt(const Prompting& prompting, std::vector<std::int32_t> ids) {
  if (ids.empty()) throw InputError("the prompt has no tokens; give some text to continue");
  if (std::ssize(ids) > prompting.context) {
    throw InputError(fmt::format("the prompt has {} tokens, more than the model's context of {}; shorten it",
                                 ids.size(), prompting.context));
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
  throw InputError(fmt::format(
      R"(the prompt has {} tokens, and the model's generation settings have "max_length" = {}; give --tokens)",
      request.prompt.size(), prompting.max_length));
}

std::vector<std::int32_t> ids_of(const Prompting& prompting, text::Conversation conversation) {
  nlohmann::ordered_json& messages = conversation.messages;
  if (prompting.system && messages.front()["role"] != "system") {
    messages.insert(messages.begin(), text::message_of("system", *prompting.system));
  }
  return prompting.tokenizer.encode_chat(conversation, /*open_reply=*/true).ids;
}

Request request_for_text(const Prompting& prompting, std::string_view prompt) {
  if (prompt.empty()) throw InputError("the prompt is empty; give some text to continue");
  check_size(prompt);
  return with_prompt(prompting, prompting.chat ? ids_of_turns(prompting, std::array{std::string(prompt)})
                                               : prompting.tokenizer.encode_prompt(prompt));
}

std::string shown(const json& value) { return text::excerpt(value, /*longest=*/40); }

// An object's members, each taken once, so that the rest is known.
class Members {
 public:
  Members(json object, const std::set<std::string>& ignored) : rest_(std::move(object)) {
    for (const std::string& key : ignored) rest_.erase(key);
  }

  bool has(const char* key) const { return rest_.contains(key) && !rest_[key].is_null(); }

  // Null if absent, as tables that are saved as JSON write it.
  json take(const char* key) {
    json value = std::move(rest_[key]);
    rest_.erase(key);
    return value;
  }

  template <class Number>
  void take_number(const char* key, Number& number) {
    const json value = take(key);
    if (value.is_null()) return;
    constexpr bool kWhole = std::is_integral_v<Number>;
    const double real = value.is_number() ? value.get<double>() : -1;
    const bool whole = value.is_number_unsigned() || (real == std::floor(real) && real < 0x1p53);
    if (real < 0 || (kWhole && (!whole || real > static_cast<double>(std::numeric_limits<Number>::max())))) {
      throw InputError(fmt::format(R"("{}" is {}; make it a {}number that is not negative{})", key,
                                   shown(value), kWhole ? "whole " : "",
                                   value.is_string() ? ", without quotes" : ""));
    }
    number = value.get<Number>();
  }

  // A key such as max_tokens or system was meant to change the reply.
  void refuse_rest(std::string_view owner, std::string_view known) const {
    std::vector<std::string> keys;
    for (const auto& item : rest_.items()) {
      const std::string quoted = shown(item.key());
      if (!item.value().is_null() && keys.size() < 20) keys.push_back(quoted.substr(1, quoted.size() - 2));
    }
    if (keys.empty()) return;
    throw InputError(
        fmt::format(R"({} has "{}", which generate does not read; use {}, or add --ignore-key {})", owner,
                    fmt::join(keys, R"(", ")"), known, fmt::join(keys, ",")));
  }

 private:
  json rest_;
};

const std::string& string_in(const json& value, std::string_view key) {
  if (!value.is_string()) throw InputError(fmt::format(R"("{}" is {}; make it a string)", key, shown(value)));
  return value.get_ref<const std::string&>();
}

// As `prepare` reads them.
text::Conversation conversation_in(json messages, Members& line, const std::set<std::string>& ignored) {
  if (!messages.is_array() || messages.empty()) {
    throw InputError(fmt::format(
        R"("messages" is {}; write it as [{{"role": "user", "content": "..."}}, ...])", shown(messages)));
  }
  for (json& message : messages) {
    if (!message.is_object()) continue;
    for (const std::string& key : ignored) message.erase(key);
  }
  const records::Columns columns;
  records::ColumnUse use;
  records::ConversationBuilder builder(columns, use);
  const std::string owner = "messages";
  builder.add_messages({owner, messages}, /*are_learned=*/false);
  json unused = json::object();
  for (const auto& [key, is_used] : use) {
    if (!is_used) unused[key.substr(owner.size() + 1)] = true;
  }
  Members(std::move(unused), {}).refuse_rest("a message", "role, content, reasoning_content or tool_calls");

  json variables = json::object();
  for (const char* key : {"tools", "documents", "chat_template_kwargs"}) variables[key] = line.take(key);
  records::Fields fields(variables, columns);
  builder.take_variables(fields);
  for (const json& message : builder.conversation().messages)
    check_size(string_in(message["content"], "content"));
  return std::move(builder.conversation());
}

Request request_in(const Prompting& prompting, Members& line) {
  const json prompt = line.take("prompt");
  const json messages = line.take("messages");
  if (prompt.is_null() == messages.is_null()) {
    throw InputError(fmt::format(R"(it has {} "prompt" {} "messages"; {})",
                                 prompt.is_null() ? "neither" : "both", prompt.is_null() ? "nor" : "and",
                                 kExample));
  }
  Request request =
      prompt.is_null()
          ? with_prompt(prompting, ids_of(prompting, conversation_in(messages, line, prompting.ignored)))
          : request_for_text(prompting, string_in(prompt, "prompt"));
  if (!line.has("tokens")) check_room(prompting, request);
  line.take_number("tokens", request.tokens);
  if (line.has("top_k") || line.has("top_p")) request.sampling.temperature = prompting.sampling_temperature;
  line.take_number("temperature", request.sampling.temperature);
  line.take_number("top_k", request.sampling.top_k);
  line.take_number("top_p", request.sampling.top_p);
  line.take_number("repetition_penalty", request.repetition_penalty);
  line.take_number("seed", request.sampling.seed);
  // Null has no items, and a string is its own only one.
  for (const json& stop : line.take("stop")) request.stop_texts.push_back(string_in(stop, "stop"));
  if (const json label = line.take("id"); !label.is_null()) request.label = label.dump();
  line.refuse_rest("it", "id, tokens, temperature, top_k, top_p, repetition_penalty, seed or stop");
  check_settings(request);
  return request;
}

json object_in(const std::string& line) {
  json record;
  try {
    record = text::parse_record(line).value;
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}; {}", error.what(), kExample));
  }
  if (!record.is_object()) throw InputError(fmt::format("it is a JSON {}; {}", record.type_name(), kExample));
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

std::vector<Request> read_requests(const Prompting& prompting, const std::string& path) {
  const auto check_file_size = [&](Index bytes) {
    if (bytes <= kLargestFile) return;
    throw InputError(fmt::format("{} has more than {} of prompts; divide it, as with `split -C 1G`", path,
                                 format_bytes(kLargestFile)));
  };
  std::error_code is_a_pipe;
  if (const auto stored = std::filesystem::file_size(path, is_a_pipe); !is_a_pipe)
    check_file_size(static_cast<Index>(stored));

  text::Reader reader(path);
  Index bytes = 0;
  std::vector<Request> requests;
  for (std::string line; reader.next_line(line);) {
    check_file_size(bytes += std::ssize(line));
    if (line.find_first_not_of(" \t") == std::string::npos) continue;
    try {
      Members members(object_in(line), prompting.ignored);
      requests.push_back(request_in(prompting, members));
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}:{}: {}", path, reader.line_number(), error.what()));
    }
  }
  if (requests.empty()) throw InputError(fmt::format("{} has no prompts; {}", path, kExample));
  return requests;
}

std::string reply_line(const Request& request, const Reply& reply) {
  constexpr std::array kEndings = {"stop", "length", "context", "interrupted"};
  return fmt::format(R"({{{}"text": {}, "ending": "{}", "prompt_tokens": {}, "ids": [{}]}})",
                     request.label.empty() ? "" : fmt::format(R"("id": {}, )", request.label),
                     json(reply.text).dump(), kEndings[static_cast<int>(reply.ending)], request.prompt.size(),
                     fmt::join(reply.ids, ", "));
}

}  // namespace lockstep::infer
