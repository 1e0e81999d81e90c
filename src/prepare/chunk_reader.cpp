#include "prepare/chunk_reader.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <new>
#include <utility>

#include "core/error.hpp"
#include "core/quantity.hpp"

namespace lockstep::prepare {

ChunkReader::ChunkReader(const Settings& settings, const text::Tokenizer& tokenizer,
                         const std::vector<std::string>& paths, Range files)
    : settings_(settings), tokenizer_(tokenizer), paths_(paths), files_(files) {}

void ChunkReader::open() {
  const std::string& path = paths_[files_.begin];
  source_ = records::open_source(
      path, {.container = settings_.container,
             .encoding = settings_.encoding,
             .is_used = [this](std::string_view column) { return settings_.columns.is_known(column); }});
  next_ = {.place = {.input = files_.begin, .container = source_->container(), .first = true}, .path = path};
  ++findings_.files[std::string(records::name_of(source_->container()))];
}

void ChunkReader::close() {
  finished_bytes_ = bytes_read();
  source_.reset();
  ++files_.begin;
}

std::optional<Chunk> ChunkReader::next_rows() {
  std::optional<records::Batch> batch = source_->next();
  if (!batch) {
    close();
    return std::nullopt;
  }
  Chunk chunk = next_;
  next_.place.first = false;
  chunk.place.first_row = batch->first_row;
  for (const std::string& column : source_->unread_columns()) chunk.unread_columns += column + '\0';
  chunk.text = std::move(batch->text);
  chunk.problem = std::move(batch->problem);
  return chunk;
}

Chunk ChunkReader::next_text() {
  constexpr std::size_t kLeastBytes = 128 << 10;  // so that a small file is one chunk
  std::size_t searched = 0;
  for (std::string& uncut = next_.text; std::ssize(uncut) <= text::Tokenizer::kLongestWord;) {
    const std::optional<records::Batch> batch = source_->next();
    if (!batch) {
      close();
      next_.place.last = true;
      return std::move(next_);
    }
    if (!batch->problem.empty()) {
      next_.place.first_row = batch->first_row;
      next_.problem = batch->problem;
      break;
    }
    uncut += batch->text;
    if (uncut.size() < kLeastBytes) continue;
    const std::size_t cut = tokenizer_.last_cut(uncut, std::exchange(searched, uncut.size()));
    if (cut == 0) continue;

    Chunk chunk{.place = next_.place, .path = next_.path, .text = std::exchange(uncut, uncut.substr(cut))};
    chunk.text.resize(cut);
    next_.place.first = false;
    next_.place.first_row += std::ranges::count(chunk.text, '\n');
    return chunk;
  }
  if (next_.problem.empty()) {
    next_.problem = fmt::format("over {} follow without the end of a word; break them up",
                                format_bytes(text::Tokenizer::kLongestWord));
  }
  files_ = {};
  next_.text.clear();
  return std::move(next_);
}

std::optional<Chunk> ChunkReader::next() try {
  while (!files_.empty()) {
    if (!source_) open();
    if (next_.is_plain()) return next_text();
    if (std::optional<Chunk> chunk = next_rows()) return chunk;
  }
  return std::nullopt;
} catch (const std::bad_alloc&) {
  throw InputError(fmt::format("the memory is too small for a record of {}; ask for more, or shorten it",
                               paths_[files_.begin]));
}

}  // namespace lockstep::prepare
