#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "text/definition.hpp"
#include "text/encoder.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::text {

class ChatTemplate;

// A tokenizer's chat templates. One that is missing or cannot be used is an error only in encode(), so that
// it does not stand in the way of plain text.
class ChatFormat {
 public:
  // Keeps references.
  ChatFormat(const Definition& definition, const Encoder& encoder);

  // The tokens that end a reply or a tool call. One may be there twice.
  std::vector<std::int32_t> stop_tokens() const;

  Chat encode(const Conversation& conversation, bool open_reply) const;

 private:
  struct Choice {
    std::shared_ptr<const ChatTemplate> usable;
    std::string problem;  // if it is not
  };

  static Choice open(const std::string& source, const Definition& definition);

  const Encoder& encoder_;
  Choice usual_;
  Choice with_tools_;
};

// For a base model: Llama 3's format if it has the tokens, and else ChatML. Without a token <|im_end|>, the
// end of a document ends a turn, so that generation can stop there.
std::string usual_chat_template(const Definition& definition);

}  // namespace lockstep::text
