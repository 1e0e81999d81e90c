#include "train/validation.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "core/random.hpp"
#include "store/checksum.hpp"

namespace lockstep::train {
namespace {

// That they take, where a context is computed once for all its choices.
double tokens_in(std::span<const data::Task> tasks) {
  Index tokens = 0;
  for (const data::Task& task : tasks) {
    for (const void* context = nullptr; const data::Passage& passage : task.passages) {
      const bool is_new = std::exchange(context, passage.context.get()) != passage.context.get();
      tokens += is_new ? passage.length() : passage.targets();
    }
  }
  return static_cast<double>(tokens);
}

std::uint64_t hash_of(const data::Sample& sample) {
  RandomKey hash;
  const auto add = [&](const auto& field) {
    hash = hash.at(
        store::checksum(std::string_view(reinterpret_cast<const char*>(field.data()), field.size_bytes())));
  };
  for (const auto field : {sample.inputs, sample.targets, sample.positions, sample.first_visible}) add(field);
  add(sample.pixels);
  return hash.bits();
}

// Fills `sample` with shorter ones, which do not see each other, and then with padding.
void read_side_by_side(const HeldOut& set, std::span<const Index> numbers, const data::Sample& sample) {
  std::int32_t first = 0;
  const auto next = [&](Index length) {
    return data::Sample{sample.inputs.subspan(first, length), sample.targets.subspan(first, length),
                        sample.positions.subspan(first, length), sample.first_visible.subspan(first, length)};
  };
  for (const Index number : numbers) {
    const data::Sample part = next(set.sequence);
    set.read(number, part);
    for (std::int32_t& token : part.first_visible) token += first;
    first += static_cast<std::int32_t>(set.sequence);
  }
  const data::Sample rest = next(std::ssize(sample.inputs) - first);
  std::ranges::fill(rest.inputs, 0);
  std::ranges::fill(rest.targets, data::kNoTarget);
  std::ranges::fill(rest.positions, 0);
  std::ranges::fill(rest.first_visible, first);
}

engine::Loss sum_of(std::span<const engine::Loss> losses) {
  engine::Loss sum;
  for (const engine::Loss& loss : losses) sum += loss;
  return sum;
}

}  // namespace

Validation::Due Validation::due_after(const store::CheckpointHeader& position) const {
  const TrainSettings& settings = job_.train;
  const HeldOut& validation = data_.validation;
  const Index batch = plan::BatchSizes(settings).after(position.samples);
  const bool finishes =
      settings.is_finished(position.step + 1, position.tokens + batch * job_.model.sequence);
  const bool is_periodic = is_multiple(position.step + 1, settings.eval_every);
  Due due{.scores_tasks = finishes || is_periodic};
  if (is_periodic) due.periodic = select(validation, position, position.validation_samples);
  if (finishes) {
    due.closing = select(validation, position, position.validation_samples + due.periodic.size);
    due.test = select(data_.test, position, 0);
  }
  if (finishes || is_periodic) due.watched = select_watched(position);
  return due;
}

Validation::Selection Validation::select(const HeldOut& set, const store::CheckpointHeader& position,
                                         Index first) const {
  if (!set.read) return {};
  constexpr std::string_view kAwaited = "the others to read their samples";
  const Range samples = set.samples(job_.train, position.samples, first);
  const std::size_t datasets = set.datasets.size();
  Selection selection{std::vector<std::vector<Index>>(datasets), std::vector<std::uint64_t>(datasets),
                      samples.size()};
  for (Index number = samples.begin; number < samples.end; ++number)
    selection.numbers[set.dataset_of(number)].push_back(number);

  ranks_.agree(kAwaited, [&] {
    model::Settings model = job_.model;
    model.sequence = set.sequence;
    const auto sizes = objective_.fields(model);
    std::vector<std::int32_t> words(std::accumulate(sizes.begin(), sizes.end(), Index{0}));
    const data::Sample sample = engine::sample_in(words, sizes, 1, 0);
    const Range share = share_of(samples.size(), ranks_.size(), ranks_.rank());
    for (Index number = samples.begin + share.begin; number < samples.begin + share.end; ++number) {
      set.read(number, sample);
      selection.hashes[set.dataset_of(number)] += hash_of(sample);
    }
  });
  ranks_.all_reduce(std::span(selection.hashes), kAwaited);
  return selection;
}

std::vector<Validation::Selection> Validation::select_watched(const store::CheckpointHeader& position) const {
  std::vector<Selection> selections;
  selections.reserve(data_.watched.size());
  for (const HeldOut& set : data_.watched) selections.push_back(select(set, position, 0));
  return selections;
}

void Validation::evaluate(const Due& due, store::CheckpointHeader& position, logging::StepReport& report) {
  logging::MetricsRow& row = report.row;
  const HeldOut& validation = data_.validation;
  const bool is_periodic = due.periodic.size > 0;
  if (is_periodic || due.closing.size > 0)
    validate(is_periodic ? due.periodic : due.closing, due.watched, row);
  if (is_periodic) report.validation_loss = row.valid_loss;
  // The closing one does not move the counter, so that an extended run validates as one that never ended.
  if (!validation.size) position.validation_samples += due.periodic.size;
  if (due.closing.size > 0)
    report.closing_loss =
        is_periodic && !validation.size ? loss_over(validation, due.closing, row.step) : row.valid_loss;
  if (due.test.size > 0) report.test_loss = loss_over(data_.test, due.test, row.step);
  if (due.scores_tasks) row.tasks = score_tasks();
  report.validated_samples = due.closing.size;
  report.tested_samples = due.test.size;
}

logging::MetricsRow Validation::of_first_weights(const store::CheckpointHeader& position) {
  logging::MetricsRow row;
  if (data_.validation.read) {
    const Selection selection = select(data_.validation, position, 0);
    validate(selection, select_watched(position), row);
  }
  row.tasks = score_tasks();
  return row;
}

std::vector<engine::Loss> Validation::losses_of(const HeldOut& set, const Selection& selection) {
  const Index abreast = job_.model.sequence / set.sequence;
  std::vector<engine::Loss> losses;
  for (const std::span<const Index> numbers : selection.numbers) {
    const auto read = [&](Index number, const data::Sample& sample) {
      if (set.sequence == job_.model.sequence) return set.read(numbers[number], sample);
      const Range own = piece_of(std::ssize(numbers), abreast, number);
      read_side_by_side(set, numbers.subspan(own.begin, own.size()), sample);
    };
    losses.push_back(engine_.evaluate(read, {0, ceil_div(std::ssize(numbers), abreast)}));
  }
  return losses;
}

// Nothing if the samples have no targets.
std::optional<float> Validation::mean_of(const engine::Loss& loss, Index step) const {
  if (loss.targets > 0) return static_cast<float>(loss.mean());
  log_.warning("the evaluation after step {} has no loss: its samples have nothing to predict", step);
  return std::nullopt;
}

std::optional<float> Validation::loss_over(const HeldOut& set, const Selection& selection, Index step) {
  return mean_of(sum_of(losses_of(set, selection)), step);
}

void Validation::validate(const Selection& selection, std::span<const Selection> watched,
                          logging::MetricsRow& row) {
  const Stopwatch watch;
  const auto add_datasets = [&](const HeldOut& set, const Selection& own) {
    const std::vector<engine::Loss> losses = losses_of(set, own);
    for (std::size_t at = 0; at < losses.size(); ++at) {
      if (losses[at].targets > 0)
        row.datasets.push_back(
            {set.datasets[at], static_cast<float>(losses[at].mean()), losses[at].targets, own.hashes[at]});
    }
    return sum_of(losses);
  };
  row.validation = add_datasets(data_.validation, selection);
  for (std::size_t at = 0; at < watched.size(); ++at) add_datasets(data_.watched[at], watched[at]);
  if (data_.validation.datasets.size() + watched.size() == 1) row.datasets.clear();
  row.valid_loss = mean_of(row.validation, row.step);
  row.valid_identity = std::accumulate(selection.hashes.begin(), selection.hashes.end(), std::uint64_t{0});
  longest_seconds_ = std::max(longest_seconds_, watch.seconds());
}

std::vector<data::TaskScore> Validation::score_tasks() {
  const Stopwatch watch;
  std::vector<data::TaskScore> scores;
  for (const data::Task& task : tasks_)
    scores.push_back(task.score(engine_.log_probabilities(task.passages)));
  task_seconds_ = watch.seconds();
  return scores;
}

// Megatron's draws differ each time, and stand for the same set.
store::Validated Validation::validated(const store::CheckpointHeader& position,
                                       const logging::MetricsRow& row) const {
  const RandomKey samples = data_.validation.size
                                ? RandomKey(row.valid_identity)
                                : RandomKey(job_.model.sequence).at(position.history.data.validation);
  const std::string beta = fmt::format("{}", job_.dpo.beta);  // which scales the loss
  return {row.step, row.valid_loss.value(), samples.at(beta).bits()};
}

double Validation::seconds_after(const logging::MetricsRow& row) const {
  const TrainSettings& settings = job_.train;
  const HeldOut& validation = data_.validation;
  if (row.step + 1 != settings.steps && !is_multiple(row.step + 1, settings.eval_every)) return 0;
  double seconds = 0;
  if (validation.read) {
    Index samples = validation.size.value_or(settings.drawn_batches() * settings.global_batch);
    for (const HeldOut& set : data_.watched) samples += set.size.value();
    // A forward pass is a third of a step.
    seconds = longest_seconds_ > 0 ? longest_seconds_
                                   : 0.5 * ceil_div(samples, settings.global_batch) * row.seconds;
    if (row.step + 1 == settings.steps && data_.test.read) seconds *= 3;
  }
  return seconds + (task_seconds_ > 0 ? task_seconds_ : 0.5 * tokens_in(tasks_) / row.tokens_per_s);
}

}  // namespace lockstep::train
