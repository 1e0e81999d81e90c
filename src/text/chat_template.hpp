#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/definition.hpp"
#include "text/replies.hpp"
#include "text/transcript.hpp"

namespace lockstep::text {

struct ChatText {
  std::string text;
  std::vector<Range> learned;
  std::vector<std::string> notes;
};

// A template, and what trials with small chats have shown about it: the form of messages that it takes, and
// what opens and ends a reply. Errors are InputError.
class ChatTemplate {
 public:
  // Keeps a reference to the definition.
  ChatTemplate(std::string_view source, const Definition& definition);

  // The tokens with which a model hands over, after a reply or a call.
  const std::vector<std::int32_t>& stop_tokens() const { return stop_tokens_; }

  // Throws if the template leaves out something that the conversation has.
  ChatText write(const Conversation& conversation, bool open_reply) const;

 private:
  // How a reply opens with the trials' variables and no system message.
  struct UsualOpening {
    Opening opening;
    std::string tail;  // of the prompt
  };

  Transcript run(const Conversation& conversation, Transcription how = {}) const;
  std::optional<Transcript> try_to_run(const Conversation& conversation, Transcription how = {}) const;
  Conversation trial(std::string_view messages) const;

  void choose_form_of_calls();
  void choose_form_of_reasoning();
  void find_endings();
  UsualOpening usual_opening(std::string_view messages) const;
  Opening opening_after(Conversation& start, const Transcript& prompt) const;
  Opening opening_in(const Conversation& conversation, bool after_tool) const;
  void review(const Conversation& conversation, const Transcript& transcript, std::int32_t last_learned,
              std::vector<std::string>& notes) const;

  const Definition& definition_;
  jinja::Template template_;
  jinja::Entries tokens_;
  MessageForm form_;
  bool needs_tools_ = false;
  UsualOpening after_user_;
  UsualOpening after_tool_;
  std::vector<std::string_view> endings_;
  std::vector<std::int32_t> stop_tokens_;
};

}  // namespace lockstep::text
