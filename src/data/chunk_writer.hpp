#pragma once

#include <map>

#include "core/index.hpp"
#include "data/chunk.hpp"
#include "data/dataset_writer.hpp"
#include "data/prepare.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::data {

// Joins encoded chunks, given in order, into a dataset, and gives their errors a file and a line.
class ChunkWriter {
 public:
  // Keeps a reference to `preparation`.
  ChunkWriter(const Preparation& preparation, const text::Tokenizer& tokenizer, bool chats);

  void add(const EncodedChunk& chunk);
  Index tokens() const { return writer_.tokens(); }
  Prepared commit();

 private:
  void end_document();
  Index length_at(double share) const;

  const Preparation& preparation_;
  bool chats_;
  DatasetWriter writer_;
  Prepared result_;
  Index line_ = 1;       // where the next chunk begins
  bool warned_ = false;  // about this input
  Index document_start_ = 0;
  Index response_tokens_ = 0;
  std::map<Index, Index> examples_by_length_;
};

}  // namespace lockstep::data
