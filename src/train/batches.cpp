#include "train/batches.hpp"

#include <algorithm>
#include <numeric>

#include "comm/waiting.hpp"

namespace lockstep::train {
namespace {

void pad(const data::Sample& sample) {
  for (const auto field : {sample.inputs, sample.positions, sample.first_visible})
    std::ranges::fill(field, 0);
  std::ranges::fill(sample.targets, data::kNoTarget);
}

}  // namespace

Batches::Batches(const comm::Axes& axes, const Job& job, const Deal& largest)
    : axes_(axes),
      ranks_(axes.data()),
      deal_(largest),
      samples_(job.train.micro_batch),
      sequence_(job.model.sequence),
      losses_(my_rounds() * samples_ * sequence_),
      ids_(losses_.size() * fields),
      device_ids_("train::ids", std::ssize(std::as_bytes(std::span(ids_)))),
      device_losses_("train::losses", std::ssize(std::as_bytes(std::span(losses_)))),
      my_losses_(largest.rounds()),
      all_losses_(largest.ranks * largest.rounds()) {}

data::Sample Batches::sample_at(Index round, Index sample) {
  const auto part = [&](Field field) {
    return std::span(ids_).subspan(place_of(round, field).begin + sample * sequence_, sequence_);
  };
  return {part(inputs), part(targets), part(positions), part(first_visible)};
}

void Batches::load(const ReadSample& read, Range samples) {
  first_sample_ = samples.begin;
  deal_.micro_batches = ceil_div(samples.size(), samples_);
  axes_.all().agree("the others to read their samples", [&] {
    for (Index round = 0; round < my_rounds(); ++round) {
      for (Index sample = 0; sample < samples_; ++sample) {
        const Index number = first_sample_of(round) + sample;
        number < samples.end ? read(number, sample_at(round, sample)) : pad(sample_at(round, sample));
      }
    }
  });
  // A GPU is still at the update before, and the host goes on without it.
  ops::Stream::of_kernels().copy_to_device(std::as_bytes(std::span(ids_)), device_ids_.memory());
}

model::MicroBatch Batches::micro_batch(Index round, bool training, double loss_scale) const {
  const auto part = [&](Field field) {
    return vector_of<std::int32_t>(device_ids_.memory()).slice(place_of(round, field));
  };
  const Range tokens = tokens_of(round);
  // A GPU's library takes attention only without a mask of documents.
  const auto starts = std::span(ids_).subspan(place_of(round, first_visible).begin, tokens.size());
  const bool masks = std::ranges::any_of(starts, [](std::int32_t start) { return start > 0; });
  return {.inputs = part(inputs),
          .targets = part(targets),
          .positions = part(positions),
          .first_visible = masks ? ops::TokenIds(part(first_visible)) : ops::TokenIds{},
          .losses = vector_of<float>(device_losses_.memory()).slice(tokens),
          .first_sample = first_sample_of(round),
          .training = training,
          .loss_gradient = static_cast<float>(loss_scale) / static_cast<float>(tokens.size())};
}

void Batches::add_losses(Loss& total) {
  const ops::Stream& kernels = ops::Stream::of_kernels();
  kernels.copy_to_host(device_losses_.memory(), std::as_writable_bytes(std::span(losses_)));
  losses_arrived_.record(kernels);
  // A step's one wait for the device, whose kernels may in turn be waiting for other ranks.
  comm::wait_until("the GPU", [&] { return losses_arrived_.done(); });
  for (Index round = 0; round < my_rounds(); ++round) {
    const Range tokens = tokens_of(round);
    const auto ids = std::span(ids_).subspan(place_of(round, targets).begin, tokens.size());
    my_losses_[round] = {std::accumulate(losses_.begin() + tokens.begin, losses_.begin() + tokens.end, 0.0),
                         tokens.size() - std::ranges::count(ids, data::kNoTarget)};
  }
  ranks_.all_gather<Loss>(my_losses_, all_losses_, "the losses");
  if (const comm::Communicator& stages = axes_.pipeline(); stages.size() > 1)
    stages.broadcast(std::as_writable_bytes(std::span(all_losses_)), stages.size() - 1, "the losses");
  for (Index k = 0; k < deal_.micro_batches; ++k)
    total += all_losses_[k % deal_.ranks * std::ssize(my_losses_) + k / deal_.ranks];
}

}  // namespace lockstep::train
