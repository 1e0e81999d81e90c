#include "prepare/chunk.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <new>
#include <string_view>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "prepare/pairs.hpp"
#include "prepare/preview.hpp"

namespace lockstep::prepare {
namespace {

using Of = EncodedChunk::Boundary::Of;
using records::Kind;

// Takes what comes before `end`, and that.
std::string_view take_until(std::string_view& text, char end) {
  const std::string_view taken = text.substr(0, text.find(end));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

bool is_blank_row(std::string_view row) { return row.find_first_not_of(" \t") == std::string_view::npos; }

std::vector<std::string> unread_columns_of(const Chunk& chunk) {
  std::vector<std::string> columns;
  for (std::string_view rest = chunk.unread_columns; !rest.empty();)
    columns.emplace_back(take_until(rest, '\0'));
  return columns;
}

// The encoding of one chunk.
class Encoding {
 public:
  Encoding(const ChunkEncoder& encoder, const Chunk& chunk, Findings& findings)
      : encoder_(encoder), tokenizer_(encoder.tokenizer), chunk_(chunk), findings_(findings) {}

  EncodedChunk run() {
    encoded_.ids.reserve(std::min<std::size_t>(chunk_.text.size() / 2, 1 << 20));
    if (chunk_.is_plain()) {
      add_plain_text();
    } else if (!chunk_.problem.empty()) {
      reject(chunk_.problem);
    } else {
      for (std::string_view rest = chunk_.text; !rest.empty() && encoded_.error.empty(); ++row_) {
        if (const std::string_view row = take_until(rest, '\n'); !is_blank_row(row)) {
          add_row(row);
        } else if (chunk_.place.container == records::Container::csv ||
                   chunk_.place.container == records::Container::tsv) {
          ++findings_.blank_rows;
        }
      }
      // Skipping would lose a whole source, where one option or a dataset of its own would do.
      if (chunk_.place.first && misshapen_ > 1 && findings_.shapes.empty() &&
          misshapen_ == findings_.bad_records) {
        const Remark& first = findings_.first_bad_records.front();
        encoded_.error =
            fmt::format("{}: {}. --skip-bad does not skip a file that begins with {} such records",
                        first.place, first.text, misshapen_);
      }
    }
    return std::move(encoded_);
  }

 private:
  Remark remark(std::string text) const {
    return {chunk_.place.input, row_, records::place_of(chunk_.path, chunk_.place.container, row_),
            std::move(text)};
  }

  void fail(const std::string& problem) { encoded_.error = fmt::format("{}: {}", remark("").place, problem); }

  void reject(const std::string& problem) {
    if (!encoder_.settings.skip_bad) return fail(problem + ". --skip-bad leaves such records out");
    ++findings_.bad_records;
    if (findings_.first_bad_records.size() < Findings::kMostListed)
      findings_.first_bad_records.push_back(remark(problem));
  }

  void add_boundary(Of of) { encoded_.boundaries.push_back({std::ssize(encoded_.ids), of}); }

  void begin_text() {
    if (const auto begin = tokenizer_.begin_of_text()) encoded_.ids.push_back(*begin);
  }

  void add_plain_text() try {
    if (!chunk_.problem.empty()) return fail(chunk_.problem);
    if (encoder_.kind != Kind::documents && !chunk_.text.empty()) {
      return fail(
          fmt::format("plain text cannot join {} in one dataset; prepare it on its own, or give --format if "
                      "it holds records",
                      are_pairs(encoder_.kind) ? "pairs" : "chats"));
    }
    if (chunk_.place.first && !chunk_.text.empty()) begin_text();
    tokenizer_.encode(chunk_.text, encoded_.ids, /*continues=*/!chunk_.place.first);
    if (chunk_.place.last) add_boundary(Of::document);
  } catch (const InputError& error) {
    fail(std::string("in this line or a later one, ") + error.what());
  }

  // The last entry stays open, for the end-of-document id belongs to it.
  void add_document(const std::vector<std::string>& entries) {
    bool begun = false;
    for (const std::string& entry : entries) {
      if (entry.empty()) continue;
      if (std::exchange(begun, true)) {
        add_boundary(Of::entry);
      } else {
        begin_text();
      }
      tokenizer_.encode(entry, encoded_.ids);
    }
  }

  void add_chat(const text::Chat& chat) {
    encoded_.ids.insert(encoded_.ids.end(), chat.ids.begin(), chat.ids.end());
    encoded_.mask.insert(encoded_.mask.end(), chat.is_response.begin(), chat.is_response.end());
    findings_.response_tokens += std::ranges::count(chat.is_response, 1);
    for (const std::string& note : chat.notes) ++findings_.notes[note];
  }

  void add_pair(const std::array<text::Chat, 2>& pair) {
    add_chat(pair[0]);
    add_boundary(Of::entry);
    add_chat(pair[1]);
  }

  void add_record(records::Record& record) {
    records::ColumnUse& use = findings_.columns;
    switch (encoder_.kind) {
      case Kind::documents: return add_document(record.texts(use));
      case Kind::chats:
        return add_chat(tokenizer_.encode_chat(record.conversation(use), /*open_reply=*/false));
      case Kind::text_pairs: return add_pair(encode_pair(tokenizer_, record.text_pair(use)));
      case Kind::chat_pairs: return add_pair(encode_pair(tokenizer_, record.chat_pair(use)));
    }
  }

  std::string preview_of(Range tokens) const {
    const std::span<const std::uint8_t> mask = encoded_.mask;
    return preview(tokenizer_, std::span(encoded_.ids).subspan(tokens.begin, tokens.size()),
                   mask.empty() ? mask : mask.subspan(tokens.begin));
  }

  void add_row(std::string_view row) {
    const Index first_id = std::ssize(encoded_.ids);
    const std::size_t first_boundary = encoded_.boundaries.size();
    try {
      records::Record record(row, encoder_.settings.columns, unread_columns_);
      add_record(record);
      add_boundary(Of::document);
      ++findings_.shapes[std::string(record.shape())];
      for (const std::string_view note : record.notes()) ++findings_.notes[std::string(note)];
    } catch (const InputError& error) {
      encoded_.ids.resize(first_id);
      encoded_.boundaries.resize(first_boundary);
      misshapen_ += dynamic_cast<const records::ShapeError*>(&error) == nullptr ? 0 : 1;
      return reject(error.what());
    } catch (const std::bad_alloc&) {
      // Not skipped: the result would depend on the machine.
      return fail(fmt::format("the memory is too small for this record of {}; ask for more, or shorten it",
                              format_bytes(std::ssize(row))));
    }
    const Index end = std::ssize(encoded_.ids);
    if (encoder_.kind != Kind::documents) ++findings_.examples_by_length[end - first_id];
    if (!encoder_.shows_example || !findings_.first_example.text.empty()) return;
    const Index middle = are_pairs(encoder_.kind) ? encoded_.boundaries[first_boundary].tokens : end;
    findings_.first_example = remark(preview_of({first_id, middle}) +
                                     (middle < end ? "\nis preferred to\n" + preview_of({middle, end}) : ""));
  }

  const ChunkEncoder& encoder_;
  const text::Tokenizer& tokenizer_;
  const Chunk& chunk_;
  Findings& findings_;
  std::vector<std::string> unread_columns_ = unread_columns_of(chunk_);
  Index row_ = chunk_.place.first_row;
  Index misshapen_ = 0;  // of the bad records
  EncodedChunk encoded_;
};

}  // namespace

std::optional<records::Kind> kind_of(const Chunk& chunk, const records::Columns& columns) {
  if (chunk.is_plain()) return chunk.text.empty() ? std::nullopt : std::optional(records::Kind::documents);
  for (std::string_view rest = chunk.text; !rest.empty();) {
    const std::string_view row = take_until(rest, '\n');
    try {
      if (const auto kind = is_blank_row(row) ? std::nullopt : records::Record(row, columns).kind())
        return kind;
    } catch (const InputError&) {      // NOLINT(bugprone-empty-catch): encoding the row reports it
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): likewise
    }
  }
  return std::nullopt;
}

EncodedChunk ChunkEncoder::encode(const Chunk& chunk, Findings& findings) const {
  return Encoding(*this, chunk, findings).run();
}

}  // namespace lockstep::prepare
