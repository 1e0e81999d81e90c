#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "infer/request.hpp"
#include "text/tokenizer.hpp"

// From what users write to requests, and from replies to lines of JSON. Errors are InputError.
namespace lockstep::infer {

constexpr Index kLongestPrompt = Index{16} << 20;  // bytes
constexpr double kHighestTemperature = 1000;
constexpr double kHighestPenalty = 100;  // and its inverse is the lowest

// What all prompts of a command have in common.
struct Prompting {
  const text::Tokenizer& tokenizer;
  Index vocabulary;  // the model's
  Index context;
  bool chat;  // a prompt is what the user says
  std::optional<std::string> system;
  Request defaults;
  double sampling_temperature;  // for a line that has top_k or top_p, and no temperature
  Index max_length;  // unless 0, a reply may fill this together with its prompt, in place of defaults.tokens
  std::set<std::string> ignored;  // keys of a line or a message
};

// Throws a SettingError whose key is that of a line, such as top_p.
void check_settings(const Request& request);

std::string read_prompt(const std::string& path);

Request request_for(const Prompting& prompting, std::string_view prompt);
Request request_for(const Prompting& prompting, std::vector<std::int32_t> ids);

// The prompt for the next reply in a chat, in which the user and the assistant alternate.
std::vector<std::int32_t> ids_of_turns(const Prompting& prompting, std::span<const std::string> turns);

// One for each line of a JSON Lines file that is not blank.
std::vector<Request> read_requests(const Prompting& prompting, const std::string& path);

// Without a line end.
std::string reply_line(const Request& request, const Reply& reply);

}  // namespace lockstep::infer
