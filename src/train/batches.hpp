#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "comm/communicator.hpp"
#include "model/unit.hpp"
#include "ops/device.hpp"
#include "train/plan.hpp"

namespace lockstep::train {

// Fills `window` with a sample's sequence + 1 token ids, all inside the vocabulary.
using ReadSample = std::function<void(Index sample, std::span<std::int32_t> window)>;

// This rank's micro-batches of one global batch: their tokens going in, and their losses coming out.
class Batches {
 public:
  // Inputs, targets and losses, each on the host and on the device.
  static constexpr Index kBytesPerToken = 24;

  Batches(const comm::Communicator& ranks, const Job& job, const Deal& deal);

  // Collective, so that a bad token id stops all ranks before any has a message in flight.
  void load(const ReadSample& read, Index first_sample);

  model::MicroBatch micro_batch(Index round, bool training) const;

  // Collective. The mean over the global batch, summed in the order of the micro-batches.
  double mean_loss();

 private:
  Index first_sample_of(Index round) const {
    return first_sample_ + (round * deal_.ranks + ranks_.rank()) * samples_;
  }
  Range tokens_of(Index round) const { return piece_of(std::ssize(losses_), samples_ * sequence_, round); }

  const comm::Communicator& ranks_;
  Deal deal_;
  Index my_rounds_;
  Index samples_;  // in a micro-batch
  Index sequence_;
  Index first_sample_ = 0;

  std::vector<std::int32_t> window_;
  std::vector<std::int32_t> inputs_, targets_;  // [rounds, samples, sequence]
  std::vector<float> losses_;
  ops::Allocation device_inputs_, device_targets_, device_losses_;
  std::vector<double> my_sums_;   // [rounds]
  std::vector<double> all_sums_;  // [ranks, rounds]
};

}  // namespace lockstep::train
