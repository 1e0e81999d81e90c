#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "core/log.hpp"
#include "core/view.hpp"
#include "input/model_shape.hpp"
#include "interchange/adapters.hpp"
#include "interchange/generation.hpp"
#include "model/parameter.hpp"
#include "store/stored_matrix.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::interchange {

// What the commands call MODEL: a run directory, a checkpoint file, or a directory of transformers' or
// peft's. It holds open files, and no weights.
struct SavedModel {
  std::filesystem::path path;  // the checkpoint or the directory
  input::ModelShape shape;
  Precision precision{};                             // the run's, or that of most of the stored weights
  std::shared_ptr<const text::Tokenizer> tokenizer;  // null if it has none
  Generation generation;
  StoredWeights weights;
  StoredAdapters adapters;                // which reading merges into the weights
  data::Settings data;                    // a run's
  std::vector<SavedModel> averaged_with;  // reading gives the mean of their weights and these

  // `sequence` is the run's, or all the positions of a Hugging Face model.
  const model::Settings& settings() const { return shape.settings; }

  // For --weights: settles Settings::frozen_weights. Throws InputError if no matrix can be quantised.
  void hold_weights_in(std::optional<Precision> type);

  // These read only what is asked for, into host memory and in the precision that is asked for. They are not
  // collective, and any thread may call them. Errors are InputError.
  //
  // Row-major elements of a parameter.
  void read(const std::string& name, Range elements, Precision wanted, std::byte* to) const;
  // The same, counted within the part that this rank holds.
  void read_held(const model::Parameter& parameter, Range elements, Precision wanted, std::byte* to) const;
  // The block of a matrix that begins at (first_row, first_col), and fills `to`, or else its transpose.
  void read_block(const std::string& name, Index first_row, Index first_col, Tensor to,
                  bool transposed = false) const;
};

// Collective, and throws on all ranks together. Every parameter is there and has its shape. A checkpoint's
// weights are verified, with the ranks sharing the work; of a run, it takes the newest.
SavedModel open_model(const comm::Communicator& ranks, const std::filesystem::path& path);

}  // namespace lockstep::interchange
