#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "core/index.hpp"
#include "core/random.hpp"
#include "data/settings.hpp"

namespace lockstep::data {

class Dataset;

enum class Split { train, validation, test };

// A run's tokens, cut into three consecutive ranges. Every rank opens it for itself, in constant time.
class Corpus {
 public:
  // Throws SettingError.
  explicit Corpus(const Settings& settings);

  Index tokens() const { return bounds_.back(); }
  Index tokens(Split split) const { return range(split).size(); }

  // What the tokenizer needs, if PREFIX.json or data.tokenizer says which it is.
  std::optional<Index> vocabulary() const { return vocabulary_; }
  // Empty if the tokenizer is unknown.
  std::string tokenizer_json() const { return tokenizer_json_; }

  // Tells a resumed run that its data has changed. It depends on the number of tokens and on the values of
  // two million of them, evenly spread, and not on the files' names, times or token type.
  std::string fingerprint() const;

 private:
  friend class Samples;

  Range range(Split split) const;

  std::shared_ptr<const Dataset> dataset_;
  std::array<Index, 4> bounds_{};
  std::optional<Index> vocabulary_;
  std::string tokenizer_json_;
};

// The `stream` order. A split is cut into windows of sequence + 1 tokens that overlap by one, and each epoch
// visits them all in an order of its own. A sample depends on its number alone, so there is no state to save.
class Samples {
 public:
  // Keeps the files mapped: it may outlive `corpus`.
  Samples(const Corpus& corpus, Split split, Index sequence, Index vocabulary, RandomKey key);

  // 0 if the split holds no whole window. Nothing can be read then.
  Index per_epoch() const { return per_epoch_; }

  // Fills `window` with sample 0, 1, 2, ..., counted on through the epochs, without allocating. An id outside
  // [0, vocabulary) throws InputError.
  //   window: [sequence + 1]
  void read(Index sample, std::span<std::int32_t> window) const;

 private:
  std::shared_ptr<const Dataset> dataset_;
  Index first_token_;
  Index sequence_;
  Index vocabulary_;
  Index per_epoch_;
  RandomKey key_;
};

}  // namespace lockstep::data
