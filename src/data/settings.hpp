#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/index.hpp"

namespace lockstep::data {

enum class Order { stream, megatron };

// What becomes of examples that no sample can hold. `few` leaves them out, and refuses more than 1%.
enum class LongExamples { few, drop, cut };

constexpr Index kMostParts = 254;  // Megatron's limit

// One dataset, or a blend of several.
struct Source {
  Source() = default;
  Source(const std::string& prefix) : text(prefix), prefixes{prefix} {}

  bool empty() const { return prefixes.empty(); }

  std::string text;                   // as in a parameter file
  std::vector<std::string> prefixes;  // the files are PREFIX.bin and PREFIX.idx
  std::vector<double> weights;        // one for each prefix, with a positive sum; none unless it is a blend
};

// What the end of a document does within a sample.
struct DocumentRules {
  bool mask_loss = false;
  bool reset_positions = false;
  bool reset_attention = false;
  std::optional<Index> end_id;

  bool any() const { return mask_loss || reset_positions || reset_attention; }
};

// How an image becomes a sample. The lists have one number for each channel, or one for all.
struct ImageSettings {
  std::vector<double> mean, deviation;  // of byte / 255
  bool flip = false;
  Index crop = 0;  // the padding that a crop is taken from
};

// Files of multiple-choice questions.
struct TaskSettings {
  std::vector<std::string> paths;
  Index shots = 0;                    // solved examples before each question
  std::vector<std::string> examples;  // where they are from, for each task; or none, for the task's own file
};

// [data]
struct Settings {
  Source path;                        // empty if split_paths are given
  std::array<double, 3> split{};      // of `path`: training, validation and test shares, with a positive sum
  std::array<Source, 3> split_paths;  // whole datasets for training, validation and test
  Order order{};
  std::optional<Index> order_samples;
  std::string tokenizer;  // for a dataset without PREFIX.json; may be empty
  DocumentRules documents;
  LongExamples long_examples{};
  ImageSettings images;  // of the folder that `path` names, if the model takes images
  TaskSettings tasks;

  const Source& training_source() const { return path.empty() ? split_paths[0] : path; }
  std::string training_key() const { return path.empty() ? "data.train_path" : "data.path"; }
};

}  // namespace lockstep::data
