#include "infer/chat.hpp"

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

Reply Chat::answer(Batcher& batcher, const std::function<bool()>& interrupts) {
  batcher.add(0, request_);
  std::vector<Batcher::Finished> finished;
  while (finished.empty()) {
    finished = batcher.step();
    if (finished.empty() && interrupts()) finished = batcher.interrupt();
  }
  const Reply& reply = finished.front().reply;
  reply.ids.empty() ? turns_.pop_back() : turns_.push_back(reply.text);
  return reply;
}

}  // namespace lockstep::infer
