// The part of `lockstep eval` that takes a mean over samples: those of a dataset, or of a run's validation.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "app/eval.hpp"
#include "core/error.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"
#include "data/tokens/dataset.hpp"
#include "data/tokens/packing.hpp"
#include "input/parameters.hpp"
#include "interchange/origin.hpp"
#include "plan/training_phases.hpp"
#include "store/checkpoint_reader.hpp"
#include "train/start.hpp"
#include "train/text_data.hpp"

namespace lockstep::app {
namespace {

// Short windows go through the model together, up to about this many tokens.
constexpr Index kMicroBatchTokens = 512;

// The long examples are no fair sample, so a mean without many of them is not the dataset's.
void check_lengths(const EvalOptions& given, data::LongExamples rule, const data::Dataset& dataset,
                   const model::Settings& settings, const Log& log) {
  const data::Packing packing = data::plan_packing(dataset, {0, dataset.index().entries()}, settings.sequence,
                                                   rule == data::LongExamples::cut);
  if (packing.too_long + packing.cut == 0) return;
  const Index examples = packing.too_long + packing.examples;
  const Index needed = packing.longest - 1;
  const bool can_fit = needed <= settings.max_positions;
  const std::string remedy = can_fit
                                 ? fmt::format("--sequence {} would hold them all", needed)
                                 : fmt::format("they need --sequence {}, beyond the model's context of {}",
                                               needed, settings.max_positions);
  if (100 * packing.too_long > examples && rule == data::LongExamples::few) {
    throw InputError(fmt::format(
        "{} of the {} examples in {} have over {} tokens; {}, and --long-examples drop leaves them out",
        packing.too_long, examples, given.data, settings.sequence + 1, remedy));
  }
  log.warning("left out {}{} of {} examples for having over {} tokens; {}", packing.too_long,
              packing.cut > 0 ? fmt::format(" and cut {}", packing.cut) : "", examples, settings.sequence + 1,
              remedy);
}

// The numbers of the first `most` packed samples that have a target.
std::vector<Index> samples_with_targets(const data::Samples& samples, Index sequence, Index most) {
  std::vector<std::int32_t> inputs(sequence);
  std::vector<std::int32_t> targets(sequence);
  std::vector<std::int32_t> positions(sequence);
  std::vector<std::int32_t> first_visible(sequence);
  std::vector<Index> numbers;
  for (Index number = 0; number < samples.count() && std::ssize(numbers) < most; ++number) {
    samples.read(number, {inputs, targets, positions, first_visible});
    if (std::ranges::count(targets, data::kNoTarget) < sequence) numbers.push_back(number);
  }
  return numbers;
}

struct EvalSamples {
  Range numbers;
  engine::ReadSample read;
  bool are_pairs = false;
  Index micro_batch = 1;
  Index sequence = 0;  // of a run's validation
};

[[noreturn]] void refuse_short_data(const EvalOptions& given, const data::Dataset& dataset, Index sequence) {
  const Index tokens = dataset.tokens();
  const std::string remedy = tokens < 2 ? "use more data"
                             : dataset.has_mask()
                                 ? "choose another --sequence"
                                 : fmt::format("--sequence {} would take it all", tokens - 1);
  throw InputError(fmt::format("{} has {}, and no whole window for a sequence of {}; {}", given.data,
                               counted(tokens, "token"), sequence, remedy));
}

EvalSamples open_samples(const EvalOptions& given, const interchange::SavedModel& model,
                         const model::Settings& settings, const Log& log) {
  const std::shared_ptr<const data::Dataset> dataset = open_dataset(given, model, log);
  const data::LongExamples rule = given.long_examples.value_or(model.data.long_examples);
  if (dataset->has_mask()) check_lengths(given, rule, *dataset, settings, log);
  const std::shared_ptr<const data::Samples> samples =
      data::in_file_order(dataset, settings.sequence, settings.vocabulary, rule == data::LongExamples::cut);
  if (samples->count() == 0) refuse_short_data(given, *dataset, settings.sequence);
  const Index most = std::min(samples->count(), given.windows.value_or(samples->count()));
  if (!dataset->has_mask() || dataset->has_pairs())
    return {{0, most}, std::bind_front(&data::Samples::read, samples), dataset->has_pairs()};

  const std::vector<Index> numbers = samples_with_targets(*samples, settings.sequence, most);
  if (numbers.empty()) throw InputError(given.data + " has no response to predict; use other data");
  return {{0, std::ssize(numbers)},
          [=](Index number, const data::Sample& sample) { samples->read(numbers[number], sample); }};
}

// The samples that gave the run's valid_loss at its checkpoint.
EvalSamples open_validation(const comm::Communicator& ranks, const plan::Machine& machine,
                            const EvalOptions& given, const interchange::SavedModel& model) {
  if (!std::filesystem::is_regular_file(model.path))
    throw InputError(
        fmt::format("{} is no run, and has no validation data; give --data or --task", given.model));
  store::CheckpointHeader header = store::CheckpointReader(ranks, model.path).header();
  input::Parameters input(header.input, given.model, {});
  try {
    const Log quiet(false);
    if (header.lacks_history)
      header.history = train::history_of_format_1(ranks, header, input.job(), input.job(), quiet);
    input.settle_steps(header.history.planned_steps);
    Job job = input.job();
    if (job.train.eval_every == 0) job.train.eval_every = job.train.steps + 1;
    std::optional<data::Corpus> corpus;
    ranks.agree("the others to open the data", [&] { corpus = train::open_corpus(job); });
    const Index phase = plan::phase_of_step(job, header.step);
    job = plan::in_phase(job, phase);
    const train::TextSource source(ranks, job, phase, *corpus, quiet);
    const data::Position& past = header.history.data;
    const data::Position now = source.first_position(past.scanned);
    if (!data::is_same_blend(past.blend, now.blend) || past.validation != now.validation)
      throw InputError(
          fmt::format("the data of {} has changed since it was saved; give --data", given.model));
    const train::HeldOut validation =
        source.open(job, machine.node(), std::numeric_limits<Index>::max(), header).validation;
    if (!validation.read)
      throw InputError(fmt::format("{} has no validation data; give --data or --task", given.model));

    // A periodic validation has moved the counter past its samples, and a closing one has not.
    const Index count = validation.samples(job.train, header.samples - 1, 0).size();
    const Index first = header.validation_samples - (header.step % job.train.eval_every == 0 ? count : 0);
    Range numbers = validation.samples(job.train, header.samples - 1, std::max<Index>(first, 0));
    numbers.end = numbers.begin + std::min(count, given.windows.value_or(count));
    return {numbers, validation.read, job.train.objective == ObjectiveKind::dpo, job.train.micro_batch,
            validation.sequence};
  } catch (const SettingError& error) {
    throw InputError(
        fmt::format("{}. Without the run's data, give --data or --task", input.locate(error).what()));
  }
}

// A model alone has no reference, and so no loss and no margin.
void report_pairs(const Log& log, const train::Evaluation& evaluation, const engine::Loss& loss,
                  Index windows, double seconds, bool as_json) {
  using Metric = ops::Preferences::Metric;
  if (as_json) {
    return log.line(
        R"({{"accuracy": {}, "chosen_logp": {}, "rejected_logp": {}, "pairs": {}, "windows": {}, )"
        R"("sequence": {}, "precision": "{}", "weights": "{}"}})",
        loss.mean(Metric::accuracy), loss.mean(Metric::chosen_logp), loss.mean(Metric::rejected_logp),
        loss.targets, windows, evaluation.model.sequence, name_of(evaluation.precision),
        weights_of(evaluation));
  }
  log.line("log-probability of the chosen reply    {:.4f}", loss.mean(Metric::chosen_logp));
  log.line("log-probability of the rejected reply  {:.4f}", loss.mean(Metric::rejected_logp));
  log.line("share where the chosen is likelier     {:.4f}", loss.mean(Metric::accuracy));
  log.line("over {}, in {}, in {}", counted(loss.targets, "pair"), describe_types(evaluation),
           format_duration(seconds));
}

}  // namespace

std::shared_ptr<const data::Dataset> open_dataset(const EvalOptions& given,
                                                  const interchange::SavedModel& model, const Log& log) {
  auto dataset = std::make_shared<const data::Dataset>(data::prefix_of(given.data));
  if (const auto& manifest = dataset->manifest()) {
    const auto tokenizer = text::tokenizer_from_json(manifest->tokenizer);
    if (const auto misfit = interchange::find_misfit(tokenizer.get(), model.tokenizer.get(), given.model))
      throw InputError(fmt::format("{} {}", given.data, *misfit));
  }
  if (const auto defect = dataset->defect()) log.warning("{}", *defect);
  return dataset;
}

void report_loss(const Log& log, const EvalOptions& given, const train::Evaluation& evaluation,
                 const engine::Loss& loss, Index count, double seconds) {
  const double perplexity = std::exp(loss.mean());
  const Index sequence = evaluation.model.sequence;
  const bool by_document = !given.per_document.empty();
  if (given.json) {
    return log.line(
        R"({{"loss": {}, "perplexity": {}, "tokens": {}, "{}": {}, "sequence": {}, "precision": "{}", )"
        R"("weights": "{}"}})",
        loss.mean(), std::isfinite(perplexity) ? fmt::to_string(perplexity) : "null", loss.targets,
        by_document ? "documents" : "windows", count, sequence, name_of(evaluation.precision),
        weights_of(evaluation));
  }
  log.line("loss        {:.6f}", loss.mean());
  log.line("perplexity  {:.6g}", perplexity);
  log.line(
      "over {} in {}, in {}, in {}", counted(loss.targets, "token"),
      by_document ? counted(count, "document") : fmt::format("{} of {}", counted(count, "window"), sequence),
      describe_types(evaluation), format_duration(seconds));
}

void eval_text(const Invocation& invocation, const EvalOptions& given, const interchange::SavedModel& model) {
  const comm::Communicator& ranks = invocation.ranks;
  train::Evaluation evaluation = evaluation_of(given, model);
  const plan::Machine machine(ranks, invocation.target, "auto", evaluation.precision);
  EvalSamples samples;
  if (given.data.empty()) {
    samples = open_validation(ranks, machine, given, model);
    evaluation.model.sequence = samples.sequence;
  } else {
    ranks.agree("the others to open the data",
                [&] { samples = open_samples(given, model, evaluation.model, invocation.log); });
    samples.micro_batch =
        std::clamp<Index>(kMicroBatchTokens / evaluation.model.sequence, 1, samples.numbers.size());
  }
  evaluation.micro_batch = samples.micro_batch;
  if (samples.are_pairs) evaluation.objective = ObjectiveKind::dpo;
  const Stopwatch stopwatch;
  const engine::Loss loss =
      train::Evaluator(ranks, machine, evaluation).engine().evaluate(samples.read, samples.numbers);
  if (loss.targets == 0) throw InputError("the validation samples have nothing to predict; give --data");
  check_finite(loss.mean(), evaluation.precision);
  const Index windows = samples.numbers.size();
  if (samples.are_pairs)
    return report_pairs(invocation.log, evaluation, loss, windows, stopwatch.seconds(), given.json);
  report_loss(invocation.log, given, evaluation, loss, windows, stopwatch.seconds());
}

}  // namespace lockstep::app
