#include "app/eval.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <vector>

#include "app/options.hpp"
#include "core/error.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"
#include "data/samples.hpp"
#include "data/tokens/dataset.hpp"
#include "data/tokens/packing.hpp"
#include "interchange/origin.hpp"

namespace lockstep::app {
namespace {

// Short windows go through the model together, up to about this many tokens.
constexpr Index kMicroBatchTokens = 512;

std::optional<EvalOptions> parse(const Invocation& invocation) {
  namespace po = boost::program_options;
  EvalOptions given;
  std::string long_examples;
  Options options(
      "eval", "MODEL --data PREFIX [OPTIONS]",
      "Prints the mean loss and the perplexity over the data's consecutive whole windows of S + 1\n"
      "tokens, which overlap by one. Of instruction data, only the responses count. MODEL is a run\n"
      "directory, a checkpoint file or a Hugging Face directory. Ranks share the windows, and any\n"
      "number of them gives the same result. For a convnet, PREFIX is a folder of images, and the\n"
      "result is the loss and each class's accuracy over its test images. For pairs, it is the mean\n"
      "log-probability of each reply, and how often the chosen one is the likelier.");
  options.add()("data", po::value(&given.data)->required()->value_name("PREFIX"),
                "a dataset, all of which is used");
  options.add()("sequence", optional_value(given.sequence, "S"),
                "by default the run's, or a Hugging Face model's context");
  options.add()("windows", optional_value(given.windows, "N"), "take only the first N");
  options.add()("long-examples", po::value(&long_examples)->default_value("few")->value_name("WORD"),
                "few: leave out the examples that do not fit, if they are 1% at most; drop: any number");
  options.add_precision(given.precision);
  options.add()("shard", po::bool_switch(&given.shard),
                "shard the weights even where each rank has room for all");
  options.add()("json", po::bool_switch(&given.json), "print one JSON object");
  options.describe_gpu();
  const auto operands = options.parse(invocation);
  if (!operands) return std::nullopt;
  if (operands->size() != 1) options.refuse("give one model");
  if (given.sequence.value_or(1) < 1)
    options.refuse(fmt::format("--sequence {} is below 1", *given.sequence));
  if (given.windows.value_or(1) < 1) options.refuse(fmt::format("--windows {} is below 1", *given.windows));
  given.drops_long_examples = long_examples == "drop";
  if (long_examples != "few" && !given.drops_long_examples)
    options.refuse(fmt::format("--long-examples {} is not one of few, drop", long_examples));
  given.model = operands->front();
  return given;
}

model::Settings settings_for(const EvalOptions& given, const interchange::SavedModel& model) {
  model::Settings settings = model.settings();
  settings.sequence = given.sequence.value_or(settings.sequence);
  if (settings.sequence > settings.max_positions) {
    throw InputError(fmt::format("--sequence {0} is beyond the context of {1}; use at most {2}",
                                 settings.sequence, given.model, settings.max_positions));
  }
  return settings;
}

// The long examples are no fair sample, so a mean without many of them is not the dataset's.
void check_lengths(const EvalOptions& given, const data::Dataset& dataset, const model::Settings& settings,
                   const Log& log) {
  const data::Packing packing =
      data::plan_packing(dataset, {0, dataset.index().entries()}, settings.sequence);
  if (packing.too_long == 0) return;
  const Index examples = packing.too_long + packing.examples;
  const Index needed = packing.longest - 1;
  const bool can_fit = needed <= settings.max_positions;
  const std::string remedy = can_fit
                                 ? fmt::format("--sequence {} would hold them all", needed)
                                 : fmt::format("they need --sequence {}, beyond the model's context of {}",
                                               needed, settings.max_positions);
  if (100 * packing.too_long > examples && !given.drops_long_examples) {
    throw InputError(fmt::format(
        "{} of the {} examples in {} have over {} tokens; {}, and --long-examples drop leaves them out",
        packing.too_long, examples, given.data, settings.sequence + 1, remedy));
  }
  log.warning("left out {} of {} examples for having over {} tokens; {}", packing.too_long, examples,
              settings.sequence + 1, remedy);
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
  Index count = 0;
  engine::ReadSample read;
  bool are_pairs = false;
};

EvalSamples open_samples(const EvalOptions& given, const interchange::SavedModel& model,
                         const model::Settings& settings, const Log& log) {
  const auto dataset = std::make_shared<const data::Dataset>(data::prefix_of(given.data));
  if (const auto& manifest = dataset->manifest()) {
    const auto tokenizer = text::tokenizer_from_json(manifest->tokenizer);
    if (const auto misfit = interchange::find_misfit(tokenizer.get(), model.tokenizer.get(), given.model))
      throw InputError(fmt::format("{} {}", given.data, *misfit));
  }
  if (const auto defect = dataset->defect()) log.warning("{}", *defect);
  if (dataset->has_mask()) check_lengths(given, *dataset, settings, log);
  const std::shared_ptr<const data::Samples> samples =
      data::in_file_order(dataset, settings.sequence, settings.vocabulary);
  if (samples->count() == 0) {
    throw InputError(
        fmt::format("{} has {}, and no whole window for a sequence of {}; choose another --sequence",
                    given.data, counted(dataset->tokens(), "token"), settings.sequence));
  }
  const Index most = std::min(samples->count(), given.windows.value_or(samples->count()));
  if (!dataset->has_mask() || dataset->has_pairs())
    return {most, std::bind_front(&data::Samples::read, samples), dataset->has_pairs()};

  const std::vector<Index> numbers = samples_with_targets(*samples, settings.sequence, most);
  if (numbers.empty()) throw InputError(given.data + " has no response to predict; use other data");
  return {std::ssize(numbers),
          [=](Index number, const data::Sample& sample) { samples->read(numbers[number], sample); }};
}

void report(const Log& log, const train::Evaluation& evaluation, const engine::Loss& loss, double seconds,
            bool as_json) {
  const double perplexity = std::exp(loss.mean());
  if (as_json) {
    return log.line(
        R"({{"loss": {}, "perplexity": {}, "tokens": {}, "windows": {}, "sequence": {}, "precision": "{}"}})",
        loss.mean(), std::isfinite(perplexity) ? fmt::to_string(perplexity) : "null", loss.targets,
        evaluation.groups.front().size(), evaluation.model.sequence, name_of(evaluation.precision));
  }
  log.line("loss        {:.6f}", loss.mean());
  log.line("perplexity  {:.6g}", perplexity);
  log.line("over {} in {} of {}, in {}, in {}", counted(loss.targets, "token"),
           counted(evaluation.groups.front().size(), "window"), evaluation.model.sequence,
           name_of(evaluation.precision), format_duration(seconds));
}

// A model alone has no reference, and so no loss and no margin.
void report_pairs(const Log& log, const train::Evaluation& evaluation, const engine::Loss& loss,
                  double seconds, bool as_json) {
  using Metric = ops::Preferences::Metric;
  if (as_json) {
    return log.line(
        R"({{"accuracy": {}, "chosen_logp": {}, "rejected_logp": {}, "pairs": {}, "windows": {}, )"
        R"("sequence": {}, "precision": "{}"}})",
        loss.mean(Metric::accuracy), loss.mean(Metric::chosen_logp), loss.mean(Metric::rejected_logp),
        loss.targets, evaluation.groups.front().size(), evaluation.model.sequence,
        name_of(evaluation.precision));
  }
  log.line("log-probability of the chosen reply    {:.4f}", loss.mean(Metric::chosen_logp));
  log.line("log-probability of the rejected reply  {:.4f}", loss.mean(Metric::rejected_logp));
  log.line("share where the chosen is likelier     {:.4f}", loss.mean(Metric::accuracy));
  log.line("over {}, in {}, in {}", counted(loss.targets, "pair"), name_of(evaluation.precision),
           format_duration(seconds));
}

void eval_text(const Invocation& invocation, const EvalOptions& given, const interchange::SavedModel& model) {
  const comm::Communicator& ranks = invocation.ranks;
  train::Evaluation evaluation = evaluation_of(given, model);
  evaluation.model = settings_for(given, model);
  EvalSamples samples;
  ranks.agree("the others to open the data",
              [&] { samples = open_samples(given, model, evaluation.model, invocation.log); });

  evaluation.micro_batch = std::clamp<Index>(kMicroBatchTokens / evaluation.model.sequence, 1, samples.count);
  evaluation.read_sample = samples.read;
  if (samples.are_pairs) evaluation.objective = ObjectiveKind::dpo;
  evaluation.groups = {{0, samples.count}};
  const plan::Machine machine(ranks, invocation.target, "auto", evaluation.precision);
  const Stopwatch stopwatch;
  const engine::Loss loss = train::evaluate(ranks, machine, evaluation).front();
  check_finite(loss, evaluation.precision);
  (samples.are_pairs ? report_pairs : report)(invocation.log, evaluation, loss, stopwatch.seconds(),
                                              given.json);
}

}  // namespace

train::Evaluation evaluation_of(const EvalOptions& given, const interchange::SavedModel& model) {
  return {.model = model.settings(),
          .precision = given.precision.value_or(model.precision),
          .shard_weights = given.shard,
          .read_weights = std::bind_front(&interchange::SavedModel::read_held, &model)};
}

void check_finite(const engine::Loss& loss, Precision precision) {
  if (std::isfinite(loss.sums[0])) return;
  throw std::runtime_error(fmt::format("the loss is {}; {}", loss.mean(),
                                       precision == Precision::fp16
                                           ? "try --precision bf16, which has more range"
                                           : "the weights are not finite, or far too large"));
}

void eval(const Invocation& invocation) {
  const std::optional<EvalOptions> given = parse(invocation);
  if (!given) return;
  const interchange::SavedModel model = interchange::open_model(invocation.ranks, given->model);
  (model.settings().family->data == model::DataKind::images ? eval_images : eval_text)(invocation, *given,
                                                                                       model);
}

}  // namespace lockstep::app
