#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/samples.hpp"
#include "data/tokens/corpus.hpp"

// Datasets spelt out byte by byte, so that the tests do not share the product's idea of the format.
namespace lockstep::testing {

using IdList = std::vector<std::int32_t>;

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

// An index with one document for each length.
std::string index_of(char type, Index width, const std::vector<std::int32_t>& lengths);

// Writes uint16 ids, and returns `prefix`. With `masked`, the odd ids are those to be predicted.
std::string write_entries(const std::string& prefix, const std::vector<IdList>& entries, bool masked = false);

// As a checkpoint would have it. It needs MPI.
std::string fingerprint_of(const data::Corpus& corpus);

// A sample that owns its memory.
struct OwnedSample {
  OwnedSample(const data::Samples& samples, Index number, Index sequence);

  // The inputs and the last target.
  IdList window() const;

  IdList inputs, targets, positions, first_visible;
};

}  // namespace lockstep::testing
