#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "text/definition.hpp"
#include "text/encoder.hpp"
#include "text/jinja/template.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::text {

// A tokenizer's chat template, which must give ChatML or Llama 3's format. One that is missing or cannot be
// used is an error only in encode(), so that it does not stand in the way of plain text.
class ChatFormat {
 public:
  // Keeps references.
  ChatFormat(const Definition& definition, const Encoder& encoder);

  // The token after a reply, or kNoToken.
  std::int32_t end_of_turn() const { return end_of_turn_; }

  Chat encode(const Conversation& conversation, bool open_reply) const;

 private:
  struct Message {
    std::string role;
    std::string content;
  };

  std::string render(std::span<const Message> messages, bool open_reply) const;
  std::vector<std::int32_t> ids_of(std::span<const Message> messages, bool open_reply) const;
  void find_end_of_turn();
  void mark_last_reply(std::span<const Message> messages, Chat& chat) const;

  const Definition& definition_;
  const Encoder& encoder_;
  jinja::Template template_;
  std::string problem_;
  std::int32_t end_of_turn_ = kNoToken;
};

// For a base model: Llama 3's format if it has the tokens, and else ChatML. Without a token <|im_end|>, the
// end of a document ends a turn, so that generation can stop there.
std::string usual_chat_template(const Definition& definition);

}  // namespace lockstep::text
