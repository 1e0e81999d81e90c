#include "data/chunk.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "data/record.hpp"
#include "text/utf8_check.hpp"

namespace lockstep::data {
namespace {

using Of = EncodedChunk::Boundary::Of;

void add_boundary(Of of, EncodedChunk& encoded) {
  encoded.boundaries.push_back({std::ssize(encoded.ids), of});
}

void begin_text(const text::Tokenizer& tokenizer, EncodedChunk& encoded) {
  if (const auto begin = tokenizer.begin_of_text()) encoded.ids.push_back(*begin);
}

void encode_plain(const Chunk& chunk, const text::Tokenizer& tokenizer, EncodedChunk& encoded) {
  if (chunk.place.first && !chunk.text.empty()) begin_text(tokenizer, encoded);
  try {
    tokenizer.encode(chunk.text, encoded.ids);
  } catch (const InputError& error) {
    throw InputError(std::string("in this line or a later one, ") + error.what());
  }
  if (chunk.place.last) add_boundary(Of::document, encoded);

  text::Utf8Check check;
  check.add(chunk.text);
  check.add(" ");  // a character may not stay unfinished
  encoded.lines = {.ended = std::ranges::count(chunk.text, '\n'),
                   .not_utf8 = check.first_bad_line().value_or(0) - 1};
}

// The last entry stays open, for the end-of-document id belongs to it.
void encode_strings(const std::vector<std::string>& strings, const text::Tokenizer& tokenizer,
                    EncodedChunk& encoded) {
  bool begun = false;
  for (const std::string& entry : strings) {
    if (entry.empty()) continue;
    if (begun) {
      add_boundary(Of::entry, encoded);
    } else {
      begin_text(tokenizer, encoded);
    }
    begun = true;
    tokenizer.encode(entry, encoded.ids);
  }
}

void append(const text::Chat& chat, EncodedChunk& encoded) {
  encoded.ids.insert(encoded.ids.end(), chat.ids.begin(), chat.ids.end());
  encoded.mask.insert(encoded.mask.end(), chat.is_response.begin(), chat.is_response.end());
}

}  // namespace

std::string_view next_record(std::string_view& lines, Index& skipped) {
  for (; !lines.empty(); ++skipped) {
    const std::string_view line = lines.substr(0, lines.find('\n'));
    lines.remove_prefix(std::min(line.size() + 1, lines.size()));
    if (line.find_first_not_of(" \t") != std::string_view::npos) return line;
  }
  return {};
}

EncodedChunk encode_chunk(const Chunk& chunk, const text::Tokenizer& tokenizer, const std::string& key,
                          bool chats) {
  EncodedChunk encoded{.place = chunk.place, .error = chunk.refusal};
  if (!encoded.error.empty()) return encoded;
  encoded.ids.reserve(chunk.text.size() / 2);
  try {
    if (chunk.place.plain) {
      if (chats) throw InputError("plain text cannot join chats in one dataset; prepare it on its own");
      encode_plain(chunk, tokenizer, encoded);
      return encoded;
    }
    for (std::string_view rest = chunk.text;; ++encoded.lines.ended) {
      const std::string_view line = next_record(rest, encoded.lines.ended);
      if (line.empty()) break;
      if (chats) {
        append(tokenizer.encode_chat(messages_of_record(line), /*open_reply=*/false), encoded);
      } else {
        encode_strings(strings_of_record(line, key), tokenizer, encoded);
      }
      add_boundary(Of::document, encoded);
    }
  } catch (const InputError& error) {
    encoded.error = error.what();
  }
  return encoded;
}

}  // namespace lockstep::data
