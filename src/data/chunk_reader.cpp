#include "data/chunk_reader.hpp"

#include <fmt/core.h>

#include <cctype>
#include <filesystem>
#include <utility>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "data/record.hpp"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;

bool is_named_json_lines(std::string path) {
  for (char& letter : path) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (path.ends_with(".gz")) path.resize(path.size() - 3);
  for (const char* known : {".jsonl", ".json", ".ndjson", ".jsonlines", ".jl"}) {
    if (path.ends_with(known)) return true;
  }
  return false;
}

bool is_plain(text::Reader& reader, const Preparation& preparation) {
  if (preparation.format) return preparation.format == Format::text;
  if (is_named_json_lines(reader.path())) return false;
  // Read as text, JSON Lines would train the model on braces and escapes, and nobody would be told.
  const std::string_view start = reader.peek();
  if (format_of_record(start.substr(0, start.find('\n')), preparation.json_key)) {
    throw InputError(
        fmt::format("{} looks like JSON Lines but is not named .jsonl; give --format jsonl, or --format text "
                    "to keep it as it is",
                    reader.path()));
  }
  return true;
}

}  // namespace

ChunkReader::ChunkReader(const Preparation& preparation, const text::Tokenizer& tokenizer)
    : preparation_(preparation), tokenizer_(tokenizer) {
  for (const std::string& input : preparation.inputs) {
    std::error_code error;
    const auto size = static_cast<Index>(fs::file_size(input, error));
    total_bytes_ = error || !total_bytes_ ? std::nullopt : std::optional(*total_bytes_ + size);
  }
}

void ChunkReader::open() {
  reader_.emplace(preparation_.inputs[place_.input]);
  place_.plain = is_plain(*reader_, preparation_);
  place_.first = true;
}

// The first `searched` bytes are known to hold none, but for their last few.
std::size_t ChunkReader::find_cut(std::size_t searched) const {
  if (place_.plain) return tokenizer_.last_cut(uncut_, searched);
  const std::size_t line_end = std::string_view(uncut_).substr(searched).rfind('\n');
  return line_end == std::string_view::npos ? 0 : searched + line_end + 1;
}

std::optional<Chunk> ChunkReader::next() {
  if (place_.input == std::ssize(preparation_.inputs)) return std::nullopt;
  if (!reader_) open();
  Chunk chunk{.place = place_};
  place_.first = false;

  const Index limit = place_.plain ? text::Tokenizer::kLongestWord : text::Reader::kLongestLine;
  while (std::ssize(uncut_) <= limit) {
    const std::size_t searched = uncut_.size();
    uncut_ += reader_->next_piece();
    chunk.place.last = reader_->peek().empty();
    const std::size_t cut = find_cut(searched);
    if (cut == 0 && (!chunk.place.last || std::ssize(uncut_) > limit)) continue;

    chunk.text = std::exchange(uncut_, chunk.place.last ? "" : uncut_.substr(cut));
    chunk.text.resize(chunk.text.size() - uncut_.size());
    if (chunk.place.last) {
      finished_bytes_ = bytes_read();
      reader_.reset();
      ++place_.input;
    }
    return chunk;
  }
  chunk.refusal = fmt::format(
      fmt::runtime(place_.plain ? "over {} follow without the end of a word; break them up"
                                : "the line is longer than {}; give each document a line of its own"),
      format_bytes(limit));
  place_.input = std::ssize(preparation_.inputs);
  return chunk;
}

}  // namespace lockstep::data
