#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "infer/decoder.hpp"
#include "infer/request.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::infer {

// Any may be absent.
struct Listener {
  // Whole characters, as soon as they are certain. Several requests' pieces come mixed.
  std::function<void(std::string_view)> on_text;
  // In the order of the requests.
  std::function<void(const Request&, const Reply&)> on_reply;
  // Asked after each pass. If so, the replies that have begun end where they are.
  std::function<bool()> interrupts;
};

// Tokens that went through the model, and the time for them and for the choices that followed.
struct Rate {
  Index tokens = 0;
  double seconds = 0;
};

struct Rates {
  Rate prompt;
  Rate decode;
};

// Answers the requests, as many at once as the decoder has slots. When one ends, the next takes its slot.
Rates generate(Decoder& decoder, const text::Tokenizer& tokenizer, std::span<const Request> requests,
               const Listener& listener);

}  // namespace lockstep::infer
