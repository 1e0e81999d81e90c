#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "infer/batcher.hpp"
#include "infer/prompts.hpp"
#include "model/settings.hpp"

namespace lockstep::infer {

// A conversation that goes on. Each reply is the one that its messages would get as a new request.
class Chat {
 public:
  // `settings` must outlive it.
  Chat(const model::Settings& settings, Prompting prompting)
      : settings_(settings), prompting_(std::move(prompting)) {}

  // Adds what the user says. If the context cannot hold the chat, it forgets the oldest exchanges until half
  // of it is free, and returns their number. Throws InputError, and then changes nothing.
  Index say(const std::string& message);
  // For the reply to that.
  const Request& request() const { return request_; }
  // Adds the reply; or takes the message back, if it is interrupted before it has a token. Nothing else may
  // have run on the decoder since the last reply, unless it is a new one.
  Rates answer(Decoder& decoder, bool is_new_decoder, Listener listener);

 private:
  // What the decoder holds.
  struct Cache {
    std::vector<std::int32_t> ids;
    Index length = 0;    // of their prompt and its whole reply
    Index furthest = 0;  // the most positions that it has had since it was empty
  };

  Index reusable(const Capacity& capacity) const;

  const model::Settings& settings_;
  Prompting prompting_;
  std::vector<std::string> turns_;
  Request request_;
  Cache cache_;
};

}  // namespace lockstep::infer
