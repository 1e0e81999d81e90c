#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::text {

// What a chat template is given.
struct Conversation {
  // In the form of transformers: {role, content}, and perhaps reasoning_content, tool_calls, name and
  // tool_call_id. A role is system, developer, user, assistant or tool. The content is always a string, and a
  // call's arguments are an object.
  nlohmann::ordered_json messages = nlohmann::ordered_json::array();
  // Such as tools, documents and enable_thinking.
  nlohmann::ordered_json variables = nlohmann::ordered_json::object();
  // For each message. If it is empty, all the assistant's are learned.
  std::vector<bool> is_learned;
};

inline nlohmann::ordered_json message_of(std::string role, std::string content) {
  return {{"role", std::move(role)}, {"content", std::move(content)}};
}

}  // namespace lockstep::text
