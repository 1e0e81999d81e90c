#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "infer/request.hpp"
#include "records/columns.hpp"
#include "text/tokenizer.hpp"

// From what users write to requests. Errors are InputError.
namespace lockstep::infer {

constexpr Index kLongestPrompt = Index{16} << 20;  // bytes
constexpr std::string_view kExampleOfPrompt = R"(write each line as {"prompt": "..."})";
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
  std::optional<Index> samples;   // for each prompt; if it is given, the replies say which they are
  std::set<std::string> ignored;  // keys of a line or a message
  std::set<std::string> kept;     // keys of a line that go into the output, read or not
  records::Columns columns;
  // Whether a key that is not read was probably meant to change the reply.
  std::function<bool(const std::string& key)> seems_a_setting;
  bool has_only_strings = false;    // as CSV has
  bool omits_null_prompts = false;  // as a Parquet file with a column of prompts does
};

// A record of a file.
struct Prompt {
  Request request;      // without ids if there is an error
  std::string columns;  // that go into the output: members of a JSON object, each followed by a comma
  std::string error;    // if it is empty or too long
  Index tokens = 0;     // 0 if it is too long to count
};

// Throws a SettingError whose key is that of a line, such as top_p.
void check_settings(const Request& request);

std::string read_prompt(const std::string& path);

Request request_for(const Prompting& prompting, std::string_view prompt);
Request request_for(const Prompting& prompting, std::vector<std::int32_t> ids);

// The prompt for the next reply in a chat, in which the user and the assistant alternate.
std::vector<std::int32_t> ids_of_turns(const Prompting& prompting, std::span<const std::string> turns);

// `record` is a line of JSON. The caller adds the place to an error.
std::vector<std::string> keys_of(const std::string& record);
Prompt parse_prompt(const Prompting& prompting, const std::string& record);

}  // namespace lockstep::infer
