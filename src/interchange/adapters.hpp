#pragma once

#include <map>
#include <string>
#include <vector>

#include "model/settings.hpp"
#include "store/stored_matrix.hpp"

// LoRA's factors in a saved model, whether a run or peft has saved them.
namespace lockstep::interchange {

// Where each parameter lies, by our name for it: in one matrix, or in several that are stacked by rows.
using StoredWeights = std::map<std::string, std::vector<store::StoredMatrix>>;

struct StoredAdapters {
  // These rows of a matrix are its stored ones + scale * b a.
  struct Delta {
    Range rows;
    store::StoredMatrix a, b;  // [rank, the matrix's columns], [rows, rank]
  };

  std::map<std::string, std::vector<Delta>> deltas;  // by parameter
  model::LoraSettings settings;
  std::string base;  // the model that they are for, as it was named

  // Of those rows, if they have one.
  const Delta* find(const std::string& parameter, Range rows) const;
  // Adds to the block of a parameter that begins at (first_row, first_col). No element's bits depend on the
  // block.
  void add_to(const std::string& parameter, Index first_row, Index first_col, Matrix<float> block) const;
};

// Takes the factors out of the weights of a run with these settings.
StoredAdapters separate_adapters(const model::Settings& run, const std::string& base, StoredWeights& weights);

// The reverse, for a run that goes on training them. Throws SettingError unless its settings give the same
// ones.
void join_adapters(const StoredAdapters& adapters, const model::Settings& run, StoredWeights& weights);

}  // namespace lockstep::interchange
