#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/prepare.hpp"
#include "text/conversation.hpp"

// One line of a JSON Lines file. Errors are InputError, to which the caller adds the place.
namespace lockstep::data {

// json_lines if it has `key`, chat if it has a chat's keys instead, and nothing if it is no record.
std::optional<Format> format_of_record(std::string_view line, const std::string& key);

// The string or the list of strings under `key`.
std::vector<std::string> strings_of_record(std::string_view line, const std::string& key);

// Its "messages", or its "prompt" and "response" after an optional "system". One at least is a reply.
text::Conversation messages_of_record(std::string_view line);

}  // namespace lockstep::data
