#include "infer/chat.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "text/unicode.hpp"

namespace lockstep::infer {

Index Chat::say(const std::string& message) {
  if (!text::is_utf8(message))
    throw InputError("the message is not UTF-8; convert it, or set the terminal to that");
  std::vector<std::string> turns = turns_;
  turns.push_back(message);
  std::vector<std::int32_t> ids = ids_of_turns(prompting_, turns);
  Index forgotten = 0;
  // Forgetting makes the cache useless, so it has to last for a while.
  const Index most = std::ssize(ids) > prompting_.context ? prompting_.context / 2 : prompting_.context;
  for (; std::ssize(ids) > most && turns.size() > 1; ++forgotten) {
    turns.erase(turns.begin(), turns.begin() + 2);
    ids = ids_of_turns(prompting_, turns);
  }
  request_ = request_for(prompting_, std::move(ids));
  turns_ = std::move(turns);
  return forgotten;
}

// The first positions of the cache that hold what the request's prompt would put there.
Index Chat::reusable(const Capacity& capacity) const {
  // A template may rewrite earlier turns, and a reply's text may have other ids than those that made it.
  const std::vector<std::int32_t>& prompt = request_.prompt;
  const Index common =
      std::mismatch(prompt.begin(), prompt.end() - 1, cache_.ids.begin(), cache_.ids.end()).first -
      prompt.begin();

  // A window's ring has room for the tokens of one pass beyond it, and has lost whatever lies further back.
  if (settings_.window > 0 && cache_.furthest - common > capacity.tokens) return 0;
  if (!settings_.rotates_by_length()) return common;
  // Keys are rotated alike in all short sequences, and under LongRoPE in all long ones. A reply's last token
  // may not have counted.
  const Index longest_short = settings_.rotary_original_positions;
  const bool is_same =
      std::ssize(prompt) <= longest_short
          ? cache_.length <= longest_short
          : settings_.rotary_scaling == model::RotaryScaling::longrope && cache_.length - 1 > longest_short;
  return is_same ? common : 0;
}

Rates Chat::answer(Decoder& decoder, bool is_new_decoder, Listener listener) {
  if (is_new_decoder) cache_ = {};
  request_.cached = reusable(decoder.capacity());
  if (request_.cached == 0) cache_ = {};
  listener.on_reply = [&, passed_on = listener.on_reply](const Request& request, const Reply& reply) {
    std::vector<std::int32_t> ids = request.prompt;
    ids.insert(ids.end(), reply.ids.begin(), reply.ids.end());
    cache_ = {
        {ids.begin(), ids.begin() + reply.cached}, std::ssize(ids), std::max(cache_.furthest, reply.cached)};
    reply.ids.empty() ? turns_.pop_back() : turns_.push_back(reply.text);
    if (passed_on) passed_on(request, reply);
  };
  return generate(decoder, prompting_.tokenizer, std::span(&request_, 1), listener);
}

}  // namespace lockstep::infer
