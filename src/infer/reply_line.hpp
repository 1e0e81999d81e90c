#pragma once

#include <string>
#include <string_view>

#include "infer/prompts.hpp"
#include "infer/request.hpp"

// A reply as a line of JSON, with its line end.
namespace lockstep::infer {

// `columns` are Prompt::columns.
std::string reply_line(const Prompting& prompting, const Request& request, const Reply& reply,
                       std::string_view columns = "");

// For a prompt that has an error. It has all the fields of a reply.
std::string error_line(const Prompting& prompting, const Prompt& prompt);
bool is_error_line(std::string_view line);

// Whether some such line has this field of its own.
bool is_field_of_reply(std::string_view name);

}  // namespace lockstep::infer
