#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"
#include "text/definition.hpp"
#include "text/transcript.hpp"

// Where in a transcript the replies are. Only the template's own text is searched for markers, so a message
// that quotes them cannot mislead.
namespace lockstep::text {

// What the template writes for a reply before the model would take over.
struct Opening {
  std::string prompt;  // all that add_generation_prompt gives
  std::string header;  // the part of that which every reply has: without <think>, say
  std::string lead;    // what the turn before writes for a reply, but not for the prompt
};

// What follows the last string that the template was given.
std::string_view tail_of(const Transcript& transcript);

// `prompt` ends with an open reply, and `chat` has the same messages, then a plain reply, the message
// `reply`.
Opening find_opening(const Transcript& prompt, const Transcript& chat, std::int32_t reply);

// The template's text in the turn of `reply`, before the reply itself.
std::string_view preamble_of(const Transcript& transcript, std::int32_t reply);

// The added token that ends `reply`, or null. The message before it is the user's. Tokens in `inner` are
// known not to end it.
const AddedToken* find_ending(const Transcript& transcript, std::int32_t reply, std::string_view inner,
                              const Definition& definition);

struct ReplyMarkers {
  Opening after_user;
  Opening after_tool;
  std::vector<std::string_view> endings;
};

struct Replies {
  std::vector<Range> ranges;  // sorted and disjoint
  bool all_have_endings = true;
};

// Of the messages that are learned. Throws InputError if one is not there.
Replies find_replies(const Transcript& transcript, const Conversation& conversation,
                     const ReplyMarkers& markers);

bool is_learned(const Conversation& conversation, std::size_t message);

}  // namespace lockstep::text
