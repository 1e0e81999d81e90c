#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

#include "comm/axes.hpp"
#include "data/sample.hpp"
#include "model/unit.hpp"
#include "ops/device.hpp"
#include "ops/stream.hpp"
#include "plan/plan.hpp"

namespace lockstep::engine {

// Writes sample 0, 1, 2, ... of a split, with all its ids inside the vocabulary.
using ReadSample = std::function<void(Index number, const data::Sample& sample)>;

// Over the targets that count.
struct Loss {
  double sum = 0;
  Index targets = 0;
  Index hits = 0;  // of a classifier: the targets that it found the likeliest

  double mean() const { return targets > 0 ? sum / static_cast<double>(targets) : NAN; }
  double accuracy() const { return static_cast<double>(hits) / static_cast<double>(targets); }
  Loss& operator+=(const Loss& other) {
    sum += other.sum;
    targets += other.targets;
    hits += other.hits;
    return *this;
  }
};

// This rank's micro-batches of one global batch: their samples going in, and their losses coming out.
class Batches {
 public:
  // `largest` deals train.global_batch.
  Batches(const comm::Axes& axes, const Job& job, const plan::BatchPlan& largest);

  // Collective, so that a bad token id stops all ranks before any has a message in flight. A last micro-batch
  // that `samples` do not fill is padded with samples that do not count.
  void load(const ReadSample& read, Range samples);

  const plan::BatchPlan& batch_plan() const { return batch_plan_; }
  // The backward pass starts from loss_scale / (the tokens of a micro-batch).
  model::MicroBatch micro_batch(Index round, bool training, double loss_scale) const;

  // Collective. Adds those of the global batch, which the last stage has, in the order of the micro-batches.
  void add_losses(Loss& total);

 private:
  enum Field { inputs, targets, positions, first_visible, fields };

  Index my_rounds() const { return ceil_div(batch_plan_.micro_batches - ranks_.rank(), batch_plan_.ranks); }
  Index first_sample_of(Index round) const {
    return first_sample_ + batch_plan_.micro_batch_of(round, ranks_.rank()) * samples_;
  }
  Range tokens_of(Index round) const { return piece_of(std::ssize(losses_), samples_ * sequence_, round); }
  Range place_of(Index round, Field field) const {
    return piece_of(std::ssize(ids_), samples_ * sequence_, round * fields + field);
  }
  Range hits_of(Index round) const { return hits_.empty() ? Range{} : tokens_of(round); }
  data::Sample sample_at(Index round, Index sample);

  const comm::Axes& axes_;
  const comm::Communicator& ranks_;  // data-parallel
  plan::BatchPlan batch_plan_;
  Index samples_;  // in a micro-batch
  Index sequence_;
  Index image_size_;  // 0 for text
  Index first_sample_ = 0;

  ops::PinnedVector<float> losses_;      // [rounds, samples, sequence]
  ops::PinnedVector<std::int32_t> ids_;  // [rounds, fields, samples, sequence]
  ops::PinnedVector<float> pixels_;      // [rounds, samples, image size]
  ops::PinnedVector<float> hits_;        // a classifier's: [rounds, samples]
  ops::Allocation device_ids_, device_losses_, device_pixels_, device_hits_;
  ops::Event losses_arrived_;
  std::vector<Loss> my_losses_;   // [rounds]
  std::vector<Loss> all_losses_;  // [ranks, rounds]
};

}  // namespace lockstep::engine
