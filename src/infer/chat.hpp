#pragma once

#include <functional>
#include <string>
#include <vector>

#include "infer/batcher.hpp"
#include "infer/prompts.hpp"

namespace lockstep::infer {

// A conversation that goes on. Each reply is the one that its messages would get as a new request.
class Chat {
 public:
  // Keeps a reference.
  explicit Chat(const Prompting& prompting) : prompting_(prompting) {}

  // Adds what the user says. If the context cannot hold the chat, it forgets the oldest exchanges until half
  // of it is free, and returns their number. Throws InputError, and then changes nothing.
  Index say(const std::string& message);
  // For the reply to that.
  const Request& request() const { return request_; }
  // Adds the reply; or takes the message back, if it is interrupted before it has a token. `interrupts` is
  // asked after each pass. The batcher must have no other request.
  Reply answer(Batcher& batcher, const std::function<bool()>& interrupts);

 private:
  const Prompting& prompting_;
  std::vector<std::string> turns_;
  Request request_;
};

}  // namespace lockstep::infer
