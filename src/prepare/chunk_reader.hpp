#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/index.hpp"
#include "prepare/chunk.hpp"
#include "prepare/findings.hpp"
#include "prepare/settings.hpp"
#include "records/source.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::prepare {

// Cuts some of the inputs into chunks, in order and at places that depend on nothing but the files.
class ChunkReader {
 public:
  // Keeps references. It reads `files` of `paths`.
  ChunkReader(const Settings& settings, const text::Tokenizer& tokenizer,
              const std::vector<std::string>& paths, Range files);

  // Nothing at the end. Throws InputError if a file cannot be read.
  std::optional<Chunk> next();

  // Of the files as they are stored.
  Index bytes_read() const { return finished_bytes_ + (source_ ? source_->stored_bytes_read() : 0); }
  const Findings& findings() const { return findings_; }

 private:
  void open();
  void close();
  std::optional<Chunk> next_rows();
  Chunk next_text();

  const Settings& settings_;
  const text::Tokenizer& tokenizer_;
  const std::vector<std::string>& paths_;
  Range files_;  // that are left
  std::unique_ptr<records::Source> source_;
  Chunk next_;  // its text is plain text that is not yet cut
  Index finished_bytes_ = 0;
  Findings findings_;
};

}  // namespace lockstep::prepare
