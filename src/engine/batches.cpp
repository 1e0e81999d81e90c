#include "engine/batches.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "comm/waiting.hpp"

namespace lockstep::engine {
namespace {

// Places in Batches::Totals.
constexpr int kTargets = model::Objective::kMostMetrics;
constexpr int kUnreadable = kTargets + 1;

void pad(const data::Sample& sample) {
  for (const auto field : {sample.inputs, sample.positions, sample.first_visible})
    std::ranges::fill(field, 0);
  std::ranges::fill(sample.targets, data::kNoTarget);
  std::ranges::fill(sample.pixels, 0);
  std::ranges::fill(sample.pairs, -1);
}

// What a sample that does not branch leaves as it is.
void preset_branches(const data::Sample& sample) {
  std::ranges::fill(sample.visible_until, std::ssize(sample.visible_until));
  std::iota(sample.token_of_target.begin(), sample.token_of_target.end(), 0);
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
          part(lengths),
          part(pairs),
          part(visible_until),
          part(token_of_target)};
}

Batches::Batches(const comm::Axes& axes, const Job& job, const plan::Plan& plan)
    : axes_(axes),
      ranks_(axes.data()),
      objective_(plan.objective),
      batch_plan_(plan.batch_plan),
      samples_(job.train.micro_batch),
      targets_(samples_ * job.model.sequence),
      sizes_(objective_.fields(job.model)),
      sample_words_(std::accumulate(sizes_.begin(), sizes_.end(), Index{0})),
      metric_count_(std::ssize(objective_.metrics)),
      is_on_cpu_(plan.target == ops::Target::cpu),
      words_(my_rounds() * samples_ * sample_words_),
      metrics_(my_rounds() * metric_count_ * targets_),
      device_words_("engine::samples", std::ssize(std::as_bytes(std::span(words_)))),
      device_metrics_("engine::metrics", std::ssize(std::as_bytes(std::span(metrics_)))),
      counts_(my_rounds()),
      loads_(axes, job.model, my_rounds()) {}

Range Batches::place_of(Index round, model::Field field) const {
  const Index first = round * samples_ * sample_words_;
  const Range within = place_of_field(sizes_, field, samples_);
  return {first + within.begin, first + within.end};
}

std::span<std::int32_t> Batches::words_of(Index round, model::Field field) {
  const Range place = place_of(round, field);
  return std::span(words_).subspan(place.begin, place.size());
}

// Returns how many count. Images need no moving, since only the padding after them has no label.
Index Batches::gather_targets(Index round) {
  const auto targets = words_of(round, model::Field::targets);
  const auto token_of = words_of(round, model::Field::token_of_target);
  const auto target_of = words_of(round, model::Field::target_of_token);
  const auto sequence = static_cast<std::int32_t>(targets_ / samples_);
  std::int32_t next = 0;
  for (std::int32_t t = 0; t < std::ssize(target_of); ++t) {
    target_of[t] = targets[t] == data::kNoTarget ? -1 : next++;
    if (target_of[t] >= 0) token_of[target_of[t]] = t / sequence * sequence + token_of[t];
  }
  std::ranges::fill(token_of.subspan(next), -1);
  const auto rest = std::ranges::remove(targets, data::kNoTarget);
  std::ranges::fill(rest, data::kNoTarget);
  return targets_ - std::ssize(rest);
}

// Returns how many there are. A reply is the targets of one example.
Index Batches::list_pairs(Index round, Index counted) {
  using enum model::Field;
  const auto numbers = words_of(round, pairs);
  if (numbers.empty() || by_target_) return 0;
  const auto example_of = [tokens = words_of(round, token_of_target), starts = words_of(round, first_visible),
                           sequence = targets_ / samples_](Index target) {
    return tokens[target] / sequence * sequence + starts[tokens[target]];
  };
  auto end = words_of(round, reply_ends).begin();
  for (std::int32_t next = 1; next <= counted; ++next) {
    if (next == counted || example_of(next) != example_of(next - 1)) *end++ = next;
  }
  const Index count = std::ranges::remove(numbers, -1).begin() - numbers.begin();
  const auto known = words_of(round, reference);
  for (Index reply = 0; reply < 2 * count; ++reply) {
    const Index place = 2 * Index{numbers[reply / 2]} + reply % 2;
    known[reply] = std::bit_cast<std::int32_t>(reference_.empty() ? 0.0F : reference_[place]);
  }
  return count;
}

// A GPU's libraries skip the keys outside a window, but not those that a mask hides. They make a plan for
// each window, so there should be few.
Index Batches::window_of(Index round) {
  if (is_on_cpu_) return 0;
  const Index sequence = targets_ / samples_;
  const auto starts = words_of(round, model::Field::first_visible);
  Index window = 128;
  for (Index t = 0; t < std::ssize(starts); ++t) {
    while (t % sequence - starts[t] >= window) window *= 2;
  }
  return starts.empty() || window >= sequence ? 0 : window;
}

void Batches::load(const ReadSample& read, Range samples, bool by_target, std::optional<int> replica) {
  first_sample_ = samples.begin;
  replica_ = replica.value_or(ranks_.rank());
  by_target_ = by_target;
  batch_plan_.micro_batches = ceil_div(samples.size(), samples_);
  unreadable_ = nullptr;
  for (Index round = 0; round < my_rounds(); ++round) {
    for (Index sample = 0; sample < samples_; ++sample) {
      const Index number = first_sample_of(round) + sample;
      const data::Sample place =
          sample_in(std::span(words_).subspan(round * samples_ * sample_words_), sizes_, samples_, sample);
      preset_branches(place);
      try {
        number < samples.end && !unreadable_ ? read(number, place) : pad(place);
      } catch (const std::exception&) {
        unreadable_ = std::current_exception();
        preset_branches(place);
        pad(place);
      }
      place.fill_lengths();
    }
    const Index targets = gather_targets(round);
    counts_[round] = {targets, list_pairs(round, targets), window_of(round)};
  }
  // A GPU is still at the update before, and the host goes on without it.
  ops::Stream::of_kernels().copy_to_device(std::as_bytes(std::span(words_)), device_words_.memory());
}

model::MicroBatch Batches::micro_batch(Index round, bool training, double loss_scale) const {
  training = training && objective_.allows_dropout;
  if (round >= my_rounds()) return {.first_sample = first_sample_of(round), .training = training};
  float* const metrics = vector_of<float>(device_metrics_.memory()).data + round * metric_count_ * targets_;
  model::MicroBatch batch{.metrics = {metrics, metric_count_, targets_, targets_},
                          .first_sample = first_sample_of(round),
                          .training = training,
                          .loss_gradient = static_cast<float>(loss_scale) / static_cast<float>(targets_),
                          .counted = counts_[round].targets,
                          .by_target = by_target_,
                          .window = counts_[round].window,
                          .loads = loads_.of_round(round)};
  for (int field = 0; field < model::kFields; ++field)
    batch.fields[field] = vector_of<std::int32_t>(device_words_.memory())
                              .slice(place_of(round, static_cast<model::Field>(field)));
  const auto keep = [&](model::Field field, Index words) {
    batch.fields[static_cast<int>(field)].size = words;
  };
  keep(model::Field::reply_ends, 2 * counts_[round].pairs);
  if (batch.counted == targets_ && !by_target_) {
    keep(model::Field::token_of_target, 0);
    keep(model::Field::target_of_token, 0);
  }
  // A GPU's attention is faster without a mask of documents or branches.
  for (const auto& [mask, idle] : {std::pair{model::Field::first_visible, Index{0}},
                                   {model::Field::visible_until, targets_ / samples_}}) {
    const Range place = place_of(round, mask);
    if (std::count(words_.begin() + place.begin, words_.begin() + place.end, idle) == place.size())
      keep(mask, 0);
  }
  return batch;
}

template <class T>
std::vector<T> Batches::gather(const std::vector<T>& mine) const {
  std::vector<T> all(mine.size() * ranks_.size());
  ranks_.all_gather<T>(mine, all, "the losses");
  if (const comm::Communicator& stages = axes_.pipeline(); stages.size() > 1)
    stages.broadcast(std::as_writable_bytes(std::span(all)), stages.size() - 1, "the losses");
  return all;
}

Batches::Totals Batches::own_totals() {
  const ops::Stream& kernels = ops::Stream::of_kernels();
  kernels.copy_to_host(device_metrics_.memory(), std::as_writable_bytes(std::span(metrics_)));
  losses_arrived_.record(kernels);
  // A step's one wait for the device, whose kernels may in turn be waiting for other ranks.
  comm::wait_until("the GPU", [&] { return losses_arrived_.done(); });
  Totals totals;
  totals[kUnreadable] += unreadable_ ? 1 : 0;
  for (Index round = 0; has_losses() && round < my_rounds(); ++round) {
    const Index terms = objective_.weigh && !by_target_ ? counts_[round].pairs : counts_[round].targets;
    totals[kTargets] += static_cast<double>(terms);
    for (Index metric = 0; metric < metric_count_; ++metric) {
      const float* const values = metric_of(round, metric);
      totals[metric] += std::accumulate(values, values + terms, 0.0);
    }
  }
  return totals;
}

Loss Batches::loss_of(const Totals& totals) const {
  if (totals[kUnreadable].value() > 0) {
    axes_.all().agree("the others' errors", [&] {
      if (unreadable_) std::rethrow_exception(unreadable_);
    });
  }
  Loss loss{.targets = static_cast<Index>(totals[kTargets].value())};
  for (Index metric = 0; metric < metric_count_; ++metric) loss.sums[metric] = totals[metric].value();
  return loss;
}

void Batches::append_target_losses(std::vector<float>& losses) const {
  std::vector<Index> counts(batch_plan_.rounds());
  std::vector<float> mine(counts.size() * targets_);
  for (Index round = 0; round < my_rounds(); ++round) {
    counts[round] = counts_[round].targets;
    std::copy_n(metric_of(round, 0), counts[round], &mine[round * targets_]);
  }
  const std::vector<Index> all_counts = gather(counts);
  const std::vector<float> all = gather(mine);
  for (Index k = 0; k < batch_plan_.micro_batches; ++k) {
    const Index place = k % batch_plan_.ranks * batch_plan_.rounds() + k / batch_plan_.ranks;
    losses.insert(losses.end(), all.begin() + place * targets_,
                  all.begin() + place * targets_ + all_counts[place]);
  }
}

std::vector<PairScore> Batches::gather_scores() const {
  constexpr std::string_view kAwaited = "the others' log-probabilities";
  std::vector<PairScore> mine;
  for (Index round = 0; has_losses() && round < my_rounds(); ++round) {
    for (Index pair = 0; pair < counts_[round].pairs; ++pair) {
      mine.push_back({words_[place_of(round, model::Field::pairs).begin + pair],
                      metric_of(round, ops::Preferences::chosen_logp)[pair],
                      metric_of(round, ops::Preferences::rejected_logp)[pair]});
    }
  }
  mine.resize(axes_.all().max(std::ssize(mine), kAwaited), {.pair = -1});
  std::vector<PairScore> all(mine.size() * axes_.all().size());
  axes_.all().all_gather<PairScore>(mine, all, kAwaited);
  std::erase_if(all, [](const PairScore& score) { return score.pair < 0; });
  return all;
}

}  // namespace lockstep::engine
