#include "prepare/pairs.hpp"

#include <algorithm>
#include <utility>
#include <vector>

namespace lockstep::prepare {
namespace {

using Ids = std::vector<std::int32_t>;

// The replies begin where either parts from the prompt's own ids, since a token may span the boundary.
std::array<text::Chat, 2> mark_replies(const Ids& prompt, text::Chat chosen, text::Chat rejected) {
  std::array pair = {std::move(chosen), std::move(rejected)};
  Index start = std::ssize(prompt);
  for (const text::Chat& chat : pair)
    start = std::min(start, std::ranges::mismatch(prompt, chat.ids).in1 - prompt.begin());
  for (text::Chat& chat : pair) {
    // Nothing predicts a first token.
    if (std::ssize(chat.ids) <= std::max<Index>(start, 1))
      throw InputError("a reply has no token to predict; give it a text, or a prompt");
    chat.is_response.assign(start, 0);
    chat.is_response.resize(chat.ids.size(), 1);
  }
  for (std::string& note : std::exchange(pair[1].notes, {})) {
    if (std::ranges::count(pair[0].notes, note) == 0) pair[0].notes.push_back(std::move(note));
  }
  return pair;
}

}  // namespace

// A text that has been through a chat template may have its first and last tokens already.
std::array<text::Chat, 2> encode_pair(const text::Tokenizer& tokenizer,
                                      const records::Pair<std::string>& pair) {
  const auto begun = [&](const std::string& text) {
    Ids ids = tokenizer.encode_prompt(text);
    if (ids.size() > 1 && ids[1] == tokenizer.begin_of_text()) ids.erase(ids.begin());
    return ids;
  };
  const auto ended = [&](const std::string& text) {
    text::Chat chat{begun(text)};
    if (chat.ids.empty() || chat.ids.back() != tokenizer.end_of_document())
      chat.ids.push_back(tokenizer.end_of_document());
    return chat;
  };
  return mark_replies(begun(pair.prompt), ended(pair.chosen), ended(pair.rejected));
}

std::array<text::Chat, 2> encode_pair(const text::Tokenizer& tokenizer,
                                      const records::Pair<text::Conversation>& pair) {
  return mark_replies(tokenizer.encode_chat(pair.prompt, /*open_reply=*/true).ids,
                      tokenizer.encode_chat(pair.chosen, /*open_reply=*/false),
                      tokenizer.encode_chat(pair.rejected, /*open_reply=*/false));
}

}  // namespace lockstep::prepare
