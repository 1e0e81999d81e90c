#include "train/batches.hpp"

#include <algorithm>
#include <numeric>

namespace lockstep::train {

Batches::Batches(const comm::Communicator& ranks, const Job& job, const Deal& deal)
    : ranks_(ranks),
      deal_(deal),
      my_rounds_(ceil_div(deal.micro_batches - ranks.rank(), deal.ranks)),
      samples_(job.train.micro_batch),
      sequence_(job.model.sequence),
      window_(sequence_ + 1),
      inputs_(my_rounds_ * samples_ * sequence_),
      targets_(inputs_.size()),
      losses_(inputs_.size()),
      device_inputs_("train::inputs", std::ssize(std::as_bytes(std::span(inputs_)))),
      device_targets_("train::targets", std::ssize(std::as_bytes(std::span(targets_)))),
      device_losses_("train::losses", std::ssize(std::as_bytes(std::span(losses_)))),
      my_sums_(deal.rounds()),
      all_sums_(deal.ranks * deal.rounds()) {}

void Batches::load(const ReadSample& read, Index first_sample) {
  first_sample_ = first_sample;
  ranks_.agree("the others to read their samples", [&] {
    for (Index round = 0; round < my_rounds_; ++round) {
      for (Index sample = 0; sample < samples_; ++sample) {
        read(first_sample_of(round) + sample, window_);
        const Index first_token = tokens_of(round).begin + sample * sequence_;
        std::copy_n(window_.begin(), sequence_, inputs_.begin() + first_token);
        std::copy_n(window_.begin() + 1, sequence_, targets_.begin() + first_token);
      }
    }
  });
  ops::copy_to_device(inputs_.data(), vector_of<std::int32_t>(device_inputs_.memory()));
  ops::copy_to_device(targets_.data(), vector_of<std::int32_t>(device_targets_.memory()));
}

model::MicroBatch Batches::micro_batch(Index round, bool training) const {
  const Range tokens = tokens_of(round);
  return {.inputs = vector_of<std::int32_t>(device_inputs_.memory()).slice(tokens),
          .targets = vector_of<std::int32_t>(device_targets_.memory()).slice(tokens),
          .losses = vector_of<float>(device_losses_.memory()).slice(tokens),
          .first_sample = first_sample_of(round),
          .training = training,
          .loss_gradient = 1 / static_cast<float>(tokens.size())};
}

double Batches::mean_loss() {
  ops::copy_to_host(vector_of<float>(device_losses_.memory()), losses_.data());
  for (Index round = 0; round < my_rounds_; ++round) {
    const Range tokens = tokens_of(round);
    my_sums_[round] = std::accumulate(losses_.begin() + tokens.begin, losses_.begin() + tokens.end, 0.0);
  }
  ranks_.all_gather<double>(my_sums_, all_sums_, "the losses");
  double sum = 0;
  for (Index k = 0; k < deal_.micro_batches; ++k)
    sum += all_sums_[k % deal_.ranks * deal_.rounds() + k / deal_.ranks];
  return sum / static_cast<double>(deal_.micro_batches * samples_ * sequence_);
}

}  // namespace lockstep::train
