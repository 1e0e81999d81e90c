#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/conversation.hpp"
#include "text/jinja/template.hpp"

namespace lockstep::text {

// The form in which a template takes messages, where templates differ.
struct MessageForm {
  // The keys under which it reads reasoning. Without any, the reasoning goes before the content.
  std::vector<std::string_view> reasoning_keys;
  bool knows_developer = false;
  bool wants_arguments_as_text = false;
  bool wants_null_beside_calls = false;  // for an empty content
};

// A string that the template was given.
struct Source {
  enum class Part {
    content,
    reasoning,
    call,         // a tool call's name or arguments
    tool,         // a tool's name
    document,     // a document's longest string
    description,  // of a tool or its parameters, or a document's other strings
    extra,        // under another key of a message, such as a speaker's name
    label         // such as an id or a type, which a format may do without
  };

  Part part;
  std::int32_t message;  // jinja::kNone in the variables
};

// A conversation as a template wrote it.
struct Transcript {
  // Bytes of one origin.
  struct Run {
    std::size_t begin;
    std::size_t end;
    std::int32_t source;  // jinja::kNone for the template's own text
    std::int32_t turn;    // the message for which it was written, or jinja::kNone
  };

  std::string_view text_of(const Run& run) const {
    return std::string_view(text).substr(run.begin, run.end - run.begin);
  }

  std::string text;
  std::vector<Run> runs;
  std::vector<Source> sources;
  // Those that the text lacks in whole or in part. White space does not count, nor do markers such as
  // /no_think that the template has in quotes.
  std::vector<Source> left_out;
};

struct Transcription {
  bool open_reply = false;
  // A reply whose </think> the template is not to see, so that it cannot cut off the reasoning.
  std::int32_t shielded = jinja::kNone;
};

// `tokens` are the variables bos_token, eos_token and the like. Errors are InputError.
Transcript transcribe(const jinja::Template& chat_template, const MessageForm& form,
                      const jinja::Entries& tokens, const Conversation& conversation, Transcription how);

inline constexpr std::string_view kAnotherTemplate =
    "give another with `prepare --chat-template FILE`, or as chat_template.jinja beside the tokenizer";

// The variable that replaces the day which strftime_now gives.
inline constexpr std::string_view kDateVariable = "template_date";

const std::string& role_of(const Conversation& conversation, std::size_t message);

}  // namespace lockstep::text
