#include "infer/prompts.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <limits>
#include <set>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "text/json.hpp"
#include "text/reader.hpp"

namespace lockstep::infer {
namespace {

using nlohmann::json;

constexpr Index kLongestPrompt = Index{16} << 20;  // bytes
constexpr Index kLargestFile = Index{1} << 30;     // bytes: all its prompts are held at once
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
  return request;
}

Request request_for_chat(const Prompting& prompting, std::vector<text::Message> messages) {
  if (prompting.system && messages.front().role != "system") {
    messages.insert(messages.begin(), {"system", *prompting.system});
  }
  return with_prompt(prompting, prompting.tokenizer.encode_chat(messages, /*open_reply=*/true).ids);
}

std::string shown(const json& value) { return text::excerpt(value, /*longest=*/40); }

// An object's members, each taken once, so that the rest is known.
class Members {
 public:
  explicit Members(json object) : rest_(std::move(object)) {}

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

  const json& rest() const { return rest_; }

 private:
  json rest_;
};

const std::string& string_in(const json& value, std::string_view key) {
  if (!value.is_string()) throw InputError(fmt::format(R"("{}" is {}; make it a string)", key, shown(value)));
  return value.get_ref<const std::string&>();
}

std::vector<text::Message> messages_in(const json& list) {
  const auto is_message = [](const json& item) { return item.contains("role") && item.contains("content"); };
  if (!list.is_array() || list.empty() || !std::all_of(list.begin(), list.end(), is_message)) {
    throw InputError(fmt::format(
        R"("messages" is {}; write it as [{{"role": "user", "content": "..."}}, ...])", shown(list)));
  }
  std::vector<text::Message> messages;
  for (const json& item : list) {
    messages.push_back({string_in(item["role"], "role"), string_in(item["content"], "content")});
    check_size(messages.back().content);
  }
  return messages;
}

Request request_in(const Prompting& prompting, Members& line) {
  const json prompt = line.take("prompt");
  const json messages = line.take("messages");
  if (prompt.is_null() == messages.is_null()) {
    throw InputError(fmt::format(R"(it has {} "prompt" {} "messages"; {})",
                                 prompt.is_null() ? "neither" : "both", prompt.is_null() ? "nor" : "and",
                                 kExample));
  }
  Request request = prompt.is_null() ? request_for_chat(prompting, messages_in(messages))
                                     : request_for(prompting, string_in(prompt, "prompt"));
  line.take_number("tokens", request.tokens);
  line.take_number("temperature", request.sampling.temperature);
  line.take_number("top_k", request.sampling.top_k);
  line.take_number("top_p", request.sampling.top_p);
  line.take_number("repetition_penalty", request.sampling.repetition_penalty);
  line.take_number("seed", request.sampling.seed);
  // Null has no items, and a string is its own only one.
  for (const json& stop : line.take("stop")) request.stop_texts.push_back(string_in(stop, "stop"));
  if (const json label = line.take("id"); !label.is_null()) request.label = label.dump();
  check_settings(request);
  return request;
}

json object_in(const std::string& line) {
  json record;
  try {
    record = text::parse_json(line);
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
  const auto& [penalty, temperature, top_k, top_p, seed] = request.sampling;
  require(request.tokens >= 1 && request.tokens <= kMostTokens, "tokens", request.tokens,
          fmt::format("1 to {}", kMostTokens));
  require(temperature >= 0 && temperature <= 1000, "temperature", temperature, "0 (greedy) to 1000");
  require(top_k >= 0, "top_k", top_k, "1 or more, or 0 for all");
  require(top_p > 0 && top_p <= 1, "top_p", top_p, "more than 0 and at most 1");
  require(penalty >= 0.01 && penalty <= 100, "repetition_penalty", penalty, "0.01 to 100, where 1 is none");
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
  if (prompt.empty()) throw InputError("the prompt is empty; give some text to continue");
  check_size(prompt);
  if (prompting.chat) return request_for_chat(prompting, {{"user", std::string(prompt)}});
  return with_prompt(prompting, prompting.tokenizer.encode_prompt(prompt));
}

std::vector<Request> read_requests(const Prompting& prompting, const std::string& path, const Log& log) {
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
  std::set<std::string> ignored;
  for (std::string line; reader.next_line(line);) {
    check_file_size(bytes += std::ssize(line));
    if (line.find_first_not_of(" \t") == std::string::npos) continue;
    try {
      Members members(object_in(line));
      requests.push_back(request_in(prompting, members));
      for (const auto& item : members.rest().items()) {
        if (ignored.size() < 8) ignored.insert(shown(item.key()));
      }
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}:{}: {}", path, reader.line_number(), error.what()));
    }
  }
  if (requests.empty()) throw InputError(fmt::format("{} has no prompts; {}", path, kExample));
  if (!ignored.empty()) log.warning("{} has keys that are ignored: {}", path, fmt::join(ignored, ", "));
  return requests;
}

std::string reply_line(const Request& request, const Reply& reply) {
  constexpr std::array kEndings = {"stop", "length", "context"};
  return fmt::format(R"({{{}"text": {}, "ending": "{}", "prompt_tokens": {}, "ids": [{}]}})",
                     request.label.empty() ? "" : fmt::format(R"("id": {}, )", request.label),
                     json(reply.text).dump(), kEndings[static_cast<int>(reply.ending)], request.prompt.size(),
                     fmt::join(reply.ids, ", "));
}

}  // namespace lockstep::infer
