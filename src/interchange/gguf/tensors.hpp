#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/file.hpp"
#include "interchange/gguf/architecture.hpp"
#include "interchange/saved_model.hpp"

namespace lockstep::interchange::gguf {

// Rows of one of our parameters, or of a vector's one column, each element as (x + offset) * scale.
struct Piece {
  std::string parameter;
  Range rows;
  float offset = 0;
  float scale = 1;
  bool interleaves_halves = false;  // of each head
};

// Where a tensor of the file comes from.
struct Source {
  std::vector<Piece> pieces;  // one below the other
  std::vector<float> values;  // or else these
};

struct Tensors {
  std::vector<Entry> entries;
  std::vector<Source> sources;  // one for each
};

// Matrices are in `precision` unless `weights` quantises them. llama.cpp wants all else in fp32.
Tensors list_tensors(const model::Settings& settings, const Architecture& theirs, Precision precision,
                     std::optional<Precision> weights);

// Through buffers of a few MiB.
void write_tensor(const SavedModel& model, const Entry& entry, const Source& source, const File& file);

}  // namespace lockstep::interchange::gguf
