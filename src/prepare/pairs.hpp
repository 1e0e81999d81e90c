#pragma once

#include <array>
#include <string>

#include "records/record.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::prepare {

// The chosen reply and the rejected one, each after the prompt, with the ids and the marks that TRL's
// DPOTrainer gives them. The first has the notes of both. Throws InputError.
std::array<text::Chat, 2> encode_pair(const text::Tokenizer& tokenizer,
                                      const records::Pair<std::string>& pair);
std::array<text::Chat, 2> encode_pair(const text::Tokenizer& tokenizer,
                                      const records::Pair<text::Conversation>& pair);

}  // namespace lockstep::prepare
