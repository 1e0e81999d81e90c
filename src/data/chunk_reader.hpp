#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "core/index.hpp"
#include "data/chunk.hpp"
#include "data/prepare.hpp"
#include "text/reader.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::data {

// Cuts the inputs into chunks, in order and at places that depend on nothing but the files.
class ChunkReader {
 public:
  // Keeps references.
  ChunkReader(const Preparation& preparation, const text::Tokenizer& tokenizer);

  // Nothing at the end, or after a chunk with a refusal. Throws InputError if a file cannot be read.
  std::optional<Chunk> next();

  // Of the files as they are stored. A pipe's size is not known, and then neither is the total.
  Index bytes_read() const { return finished_bytes_ + (reader_ ? reader_->stored_bytes_read() : 0); }
  std::optional<Index> total_bytes() const { return total_bytes_; }

 private:
  void open();
  std::size_t find_cut(std::size_t searched) const;

  const Preparation& preparation_;
  const text::Tokenizer& tokenizer_;
  std::optional<text::Reader> reader_;
  Chunk::Place place_;  // of the next chunk
  std::string uncut_;
  Index finished_bytes_ = 0;
  std::optional<Index> total_bytes_ = 0;
};

}  // namespace lockstep::data
