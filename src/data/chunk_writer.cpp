#include "data/chunk_writer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <span>

#include "core/error.hpp"

namespace lockstep::data {

ChunkWriter::ChunkWriter(const Preparation& preparation, const text::Tokenizer& tokenizer, bool chats)
    : preparation_(preparation), chats_(chats), writer_(preparation.prefix, tokenizer) {}

void ChunkWriter::add(const EncodedChunk& chunk) {
  const std::string& path = preparation_.inputs[chunk.place.input];
  if (chunk.place.first) {
    line_ = 1;
    warned_ = false;
  }
  if (!chunk.error.empty())
    throw InputError(fmt::format("{}:{}: {}", path, line_ + chunk.lines.ended, chunk.error));
  if (chunk.lines.not_utf8 >= 0 && !warned_) {
    warned_ = true;
    result_.warnings.push_back(fmt::format(
        "{}:{}: not UTF-8, and kept as it is; if it is Latin-1, `iconv -f CP1252 -t UTF-8` converts it", path,
        line_ + chunk.lines.not_utf8));
  }
  line_ += chunk.lines.ended;

  const std::span ids = chunk.ids;
  Index done = 0;
  for (const auto& [tokens, of] : chunk.boundaries) {
    writer_.append(ids.subspan(done, tokens - done));
    done = tokens;
    if (of == EncodedChunk::Boundary::Of::entry) {
      writer_.end_entry();
    } else {
      end_document();
    }
  }
  writer_.append(ids.subspan(done));
  if (chats_) writer_.append_mask(chunk.mask);
  response_tokens_ += std::ranges::count(chunk.mask, 1);
}

// A chat's template has ended it already.
void ChunkWriter::end_document() {
  if (!writer_.end_document(/*with_id=*/preparation_.end_of_document && !chats_)) {
    if (preparation_.keep_empty) {
      writer_.add_empty_document();
    } else {
      ++result_.skipped;
    }
  }
  if (chats_) ++examples_by_length_[tokens() - document_start_];
  document_start_ = tokens();
}

// The least length that this share of the examples stays within.
Index ChunkWriter::length_at(double share) const {
  Index within = 0;
  for (const auto& [length, examples] : examples_by_length_) {
    within += examples;
    if (static_cast<double>(within) >= share * static_cast<double>(writer_.documents())) return length;
  }
  return 0;
}

Prepared ChunkWriter::commit() {
  if (tokens() == 0) {
    const std::vector<std::string>& inputs = preparation_.inputs;
    throw InputError(fmt::format("there is no text in {}; give files that hold some",
                                 inputs.size() == 1 ? inputs.front() : "any of the inputs"));
  }
  writer_.commit();
  result_.tokens = tokens();
  result_.documents = writer_.documents();
  if (chats_) {
    result_.examples = {.response_tokens = response_tokens_,
                        .median = length_at(0.5),
                        .percentile_99 = length_at(0.99),
                        .longest = length_at(1)};
  }
  return result_;
}

}  // namespace lockstep::data
