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

Range place_of_field(const model::Objective::FieldSizes& sizes, model::Field field, Index samples) {
  const Index before = std::accumulate(sizes.begin(), sizes.begin() + static_cast<int>(field), Index{0});
  return {before * samples, (before + sizes[static_cast<int>(field)]) * samples};
}

}  // namespace

data::Sample sample_in(std::span<std::int32_t> words, const model::Objective::FieldSizes& sizes, Index count,
                       Index number) {
  using enum model::Field;
  const auto part = [&](model::Field field) {
    const Index size = sizes[static_cast<int>(field)];
    return words.subspan(place_of_field(sizes, field, count).begin + number * size, size);
  };
  return {part(inputs),
          part(targets),
          part(positions),
          part(first_visible),
          {reinterpret_cast<float*>(part(pixels).data()), part(pixels).size()},
          part(lengths)};
}

Batches::Batches(const comm::Axes& axes, const Job& job, const plan::BatchPlan& largest)
    : axes_(axes),
      ranks_(axes.data()),
      batch_plan_(largest),
      samples_(job.train.micro_batch),
      targets_(samples_ * job.model.sequence),
      sizes_(job.model.family->objective->fields(job.model)),
      sample_words_(std::accumulate(sizes_.begin(), sizes_.end(), Index{0})),
      metric_count_(std::ssize(job.model.family->objective->metrics)),
      words_(my_rounds() * samples_ * sample_words_),
      metrics_(my_rounds() * metric_count_ * targets_),
      device_words_("engine::samples", std::ssize(std::as_bytes(std::span(words_)))),
      device_metrics_("engine::metrics", std::ssize(std::as_bytes(std::span(metrics_)))),
      my_losses_(largest.rounds()),
      all_losses_(largest.ranks * largest.rounds()) {}

Range Batches::place_of(Index round, model::Field field) const {
  const Index first = round * samples_ * sample_words_;
  const Range within = place_of_field(sizes_, field, samples_);
  return {first + within.begin, first + within.end};
}

void Batches::load(const ReadSample& read, Range samples) {
  first_sample_ = samples.begin;
  batch_plan_.micro_batches = ceil_div(samples.size(), samples_);
  axes_.all().agree("the others to read their samples", [&] {
    for (Index round = 0; round < my_rounds(); ++round) {
      for (Index sample = 0; sample < samples_; ++sample) {
        const Index number = first_sample_of(round) + sample;
        const data::Sample place =
            sample_in(std::span(words_).subspan(round * samples_ * sample_words_), sizes_, samples_, sample);
        number < samples.end ? read(number, place) : pad(place);
        place.fill_lengths();
      }
    }
  });
  // A GPU is still at the update before, and the host goes on without it.
  ops::Stream::of_kernels().copy_to_device(std::as_bytes(std::span(words_)), device_words_.memory());
}

model::MicroBatch Batches::micro_batch(Index round, bool training, double loss_scale) const {
  float* const metrics = vector_of<float>(device_metrics_.memory()).data + round * metric_count_ * targets_;
  model::MicroBatch batch{.metrics = {metrics, metric_count_, targets_, targets_},
                          .first_sample = first_sample_of(round),
                          .training = training,
                          .loss_gradient = static_cast<float>(loss_scale) / static_cast<float>(targets_)};
  for (int field = 0; field < model::kFields; ++field)
    batch.fields[field] = vector_of<std::int32_t>(device_words_.memory())
                              .slice(place_of(round, static_cast<model::Field>(field)));
  // A GPU's library takes attention only without a mask of documents.
  const Range starts = place_of(round, model::Field::first_visible);
  if (std::count(words_.begin() + starts.begin, words_.begin() + starts.end, 0) == starts.size())
    batch.fields[static_cast<int>(model::Field::first_visible)] = {};
  return batch;
}

void Batches::add_losses(Loss& total) {
  const ops::Stream& kernels = ops::Stream::of_kernels();
  kernels.copy_to_host(device_metrics_.memory(), std::as_writable_bytes(std::span(metrics_)));
  losses_arrived_.record(kernels);
  // A step's one wait for the device, whose kernels may in turn be waiting for other ranks.
  comm::wait_until("the GPU", [&] { return losses_arrived_.done(); });
  for (Index round = 0; round < my_rounds(); ++round) {
    const auto targets = std::span(words_).subspan(place_of(round, model::Field::targets).begin, targets_);
    my_losses_[round].targets = targets_ - std::ranges::count(targets, data::kNoTarget);
    for (Index metric = 0; metric < metric_count_; ++metric) {
      const auto values = std::span(metrics_).subspan((round * metric_count_ + metric) * targets_, targets_);
      my_losses_[round].sums[metric] = std::accumulate(values.begin(), values.end(), 0.0);
    }
  }
  ranks_.all_gather<Loss>(my_losses_, all_losses_, "the losses");
  if (const comm::Communicator& stages = axes_.pipeline(); stages.size() > 1)
    stages.broadcast(std::as_writable_bytes(std::span(all_losses_)), stages.size() - 1, "the losses");
  for (Index k = 0; k < batch_plan_.micro_batches; ++k)
    total += all_losses_[k % batch_plan_.ranks * std::ssize(my_losses_) + k / batch_plan_.ranks];
}

}  // namespace lockstep::engine
