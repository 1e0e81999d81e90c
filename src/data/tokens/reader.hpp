#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "core/random.hpp"
#include "data/permutation.hpp"
#include "data/samples.hpp"
#include "data/settings.hpp"
#include "data/tokens/dataset.hpp"

// The `stream` order: Epochs of Windows, or of PackedExamples.
namespace lockstep::data {

// What every order needs to turn one dataset's tokens into samples. It keeps the files mapped.
struct Reader {
  std::shared_ptr<const Dataset> dataset;
  Index sequence = 0;
  Index vocabulary = 0;
  DocumentRules documents;
  bool cuts_long_examples = false;
  Index first_pair = 0;  // the number of the first that it is given

  void read(Index first_token, std::span<std::int32_t> ids) const {
    dataset->read(first_token, ids, vocabulary);
  }

  // Completes a sample of running text, whose inputs and targets have been read.
  void mark_documents(const Sample& sample) const {
    std::int32_t start = 0;  // of the document that holds input t
    for (std::int32_t t = 0; t < sequence; ++t) {
      sample.positions[t] = documents.reset_positions ? t - start : t;
      sample.first_visible[t] = documents.reset_attention ? start : 0;
      if (sample.inputs[t] != documents.end_id) continue;
      if (documents.mask_loss) sample.targets[t] = kNoTarget;
      start = t + 1;
    }
  }
};

constexpr Index whole_windows(Index tokens, Index sequence) {
  return std::max<Index>(tokens - 1, 0) / sequence;
}

// A range of tokens, cut into windows of sequence + 1 that overlap by one.
class Windows final : public Samples {
 public:
  Windows(Reader reader, Range tokens) : reader_(std::move(reader)), tokens_(tokens) {}

  Index count() const override { return whole_windows(tokens_.size(), reader_.sequence); }

  void read(Index number, const Sample& sample) const override {
    const Index first = tokens_.begin + number * reader_.sequence;
    reader_.read(first, sample.inputs);
    reader_.read(first + 1, sample.targets);
    reader_.mark_documents(sample);
  }

 private:
  Reader reader_;
  Range tokens_;
};

// Visits some samples again and again, each time in a new order.
class Epochs final : public Samples {
 public:
  enum class First { shuffled, as_given };

  // There must be at least one sample.
  Epochs(std::unique_ptr<Samples> samples, RandomKey key, First first = First::shuffled)
      : samples_(std::move(samples)), key_(key), first_(first) {}

  Index count() const override { return samples_->count(); }

  void read(Index number, const Sample& sample) const override {
    const bool as_given = number < count() && first_ == First::as_given;
    samples_->read(as_given ? number : shuffled(number, count(), key_), sample);
  }

  // Which of `count` samples comes as `number`.
  static Index shuffled(Index number, Index count, RandomKey key) {
    return permute(number % count, count, key.at(number / count));
  }

 private:
  std::unique_ptr<Samples> samples_;
  RandomKey key_;
  First first_;
};

}  // namespace lockstep::data
