#include "engine/batches.hpp"

#include <algorithm>
#include <numeric>

#include "comm/waiting.hpp"

namespace lockstep::engine {
namespace {

void pad(const data::Sample& sample) {
  for (const auto field : {sample.inputs, sample.positions, sample.first_visible})
    std::ranges::fill(field, 0);
  std::ranges::fill(sample.targets, data::kNoTarget);
  std::ranges::fill(sample.pixels, 0);
}

Index hits_per_sample(const model::Settings& model) { return model.takes_images() ? 1 : 0; }

}  // namespace

Batches::Batches(const comm::Axes& axes, const Job& job, const plan::BatchPlan& largest)
    : axes_(axes),
      ranks_(axes.data()),
      batch_plan_(largest),
      samples_(job.train.micro_batch),
      sequence_(job.model.sequence),
      image_size_(job.model.convnet.image.size()),
      losses_(my_rounds() * samples_ * sequence_),
      ids_(losses_.size() * fields),
      pixels_(my_rounds() * samples_ * image_size_),
      hits_(my_rounds() * samples_ * hits_per_sample(job.model)),
      device_ids_("train::ids", std::ssize(std::as_bytes(std::span(ids_)))),
      device_losses_("train::losses", std::ssize(std::as_bytes(std::span(losses_)))),
      device_pixels_("train::pixels", std::ssize(std::as_bytes(std::span(pixels_)))),
      device_hits_("train::hits", std::ssize(std::as_bytes(std::span(hits_)))),
      my_losses_(largest.rounds()),
      all_losses_(largest.ranks * largest.rounds()) {}

data::Sample Batches::sample_at(Index round, Index sample) {
  const auto part = [&](Field field) {
    return std::span(ids_).subspan(place_of(round, field).begin + sample * sequence_, sequence_);
  };
  return {part(inputs), part(targets), part(positions), part(first_visible),
          std::span(pixels_).subspan((round * samples_ + sample) * image_size_, image_size_)};
}

void Batches::load(const ReadSample& read, Range samples) {
  first_sample_ = samples.begin;
  batch_plan_.micro_batches = ceil_div(samples.size(), samples_);
  axes_.all().agree("the others to read their samples", [&] {
    for (Index round = 0; round < my_rounds(); ++round) {
      for (Index sample = 0; sample < samples_; ++sample) {
        const Index number = first_sample_of(round) + sample;
        number < samples.end ? read(number, sample_at(round, sample)) : pad(sample_at(round, sample));
      }
    }
  });
  // A GPU is still at the update before, and the host goes on without it.
  const ops::Stream& kernels = ops::Stream::of_kernels();
  kernels.copy_to_device(std::as_bytes(std::span(ids_)), device_ids_.memory());
  if (!pixels_.empty()) kernels.copy_to_device(std::as_bytes(std::span(pixels_)), device_pixels_.memory());
}

model::MicroBatch Batches::micro_batch(Index round, bool training, double loss_scale) const {
  const auto part = [&](Field field) {
    return vector_of<std::int32_t>(device_ids_.memory()).slice(place_of(round, field));
  };
  const Range tokens = tokens_of(round);
  // A GPU's library takes attention only without a mask of documents.
  const auto starts = std::span(ids_).subspan(place_of(round, first_visible).begin, tokens.size());
  const bool masks = std::ranges::any_of(starts, [](std::int32_t start) { return start > 0; });
  const Tensor images =
      dense_tensor(device_pixels_.memory().data, Precision::fp32, std::ssize(losses_), image_size_);
  return {.inputs = part(inputs),
          .targets = part(targets),
          .positions = part(positions),
          .first_visible = masks ? ops::TokenIds(part(first_visible)) : ops::TokenIds{},
          .pixels = pixels_.empty() ? Tensor{} : images.slice_rows(tokens),
          .losses = vector_of<float>(device_losses_.memory()).slice(tokens),
          .hits = vector_of<float>(device_hits_.memory()).slice(hits_of(round)),
          .first_sample = first_sample_of(round),
          .training = training,
          .loss_gradient = static_cast<float>(loss_scale) / static_cast<float>(tokens.size())};
}

void Batches::add_losses(Loss& total) {
  const ops::Stream& kernels = ops::Stream::of_kernels();
  kernels.copy_to_host(device_losses_.memory(), std::as_writable_bytes(std::span(losses_)));
  if (!hits_.empty()) kernels.copy_to_host(device_hits_.memory(), std::as_writable_bytes(std::span(hits_)));
  losses_arrived_.record(kernels);
  // A step's one wait for the device, whose kernels may in turn be waiting for other ranks.
  comm::wait_until("the GPU", [&] { return losses_arrived_.done(); });
  for (Index round = 0; round < my_rounds(); ++round) {
    const Range tokens = tokens_of(round);
    const auto ids = std::span(ids_).subspan(place_of(round, targets).begin, tokens.size());
    my_losses_[round] = {
        std::accumulate(losses_.begin() + tokens.begin, losses_.begin() + tokens.end, 0.0),
        tokens.size() - std::ranges::count(ids, data::kNoTarget),
        std::count(hits_.begin() + hits_of(round).begin, hits_.begin() + hits_of(round).end, 1)};
  }
  ranks_.all_gather<Loss>(my_losses_, all_losses_, "the losses");
  if (const comm::Communicator& stages = axes_.pipeline(); stages.size() > 1)
    stages.broadcast(std::as_writable_bytes(std::span(all_losses_)), stages.size() - 1, "the losses");
  for (Index k = 0; k < batch_plan_.micro_batches; ++k)
    total += all_losses_[k % batch_plan_.ranks * std::ssize(my_losses_) + k / batch_plan_.ranks];
}

}  // namespace lockstep::engine
