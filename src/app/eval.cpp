#include "app/eval.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>

#include "app/options.hpp"
#include "core/error.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"
#include "data/dataset.hpp"
#include "data/packing.hpp"
#include "data/samples.hpp"
#include "interchange/origin.hpp"

namespace lockstep::app {
namespace {

// Short windows go through the model together, up to about this many tokens.
constexpr Index kMicroBatchTokens = 512;

std::optional<EvalOptions> parse(const Invocation& invocation) {
  namespace po = boost::program_options;
  EvalOptions given;
  std::string precision;
  Options options(
      "eval", "MODEL --data PREFIX [OPTIONS]",
      "Prints the mean loss and the perplexity over the data's consecutive whole windows of S + 1\n"
      "tokens, which overlap by one. Of instruction data, only the responses count. MODEL is a run\n"
      "directory, a checkpoint file or a Hugging Face directory. Ranks share the windows, and any\n"
      "number of them gives the same result. For a convnet, PREFIX is a folder of images, and the\n"
      "result is the loss and each class's accuracy over its test images.");
  options.add()("data", po::value(&given.data)->required()->value_name("PREFIX"),
                "a dataset, all of which is used");
  options.add()("sequence",
                po::value<Index>()->value_name("S")->notifier([&](Index s) { given.sequence = s; }),
                "by default the run's, or a Hugging Face model's context");
  options.add()("windows", po::value<Index>()->value_name("N")->notifier([&](Index n) { given.windows = n; }),
                "take only the first N");
  options.add()("precision", po::value(&precision)->value_name("P"),
                "fp32, bf16 or fp16; by default that of the run or of the stored weights");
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
  given.model = operands->front();
  given.precision = options.precision(precision);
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

void warn_of_omissions(const data::Dataset& dataset, Index sequence, const Log& log) {
  if (const auto defect = dataset.defect()) log.warning("{}", *defect);
  if (!dataset.has_mask()) return;
  const data::Packing packing = data::plan_packing(dataset.index(), {0, dataset.index().entries()}, sequence);
  if (packing.too_long == 0) return;
  log.warning("left out {} of {} examples for having over {} tokens; --sequence {} would hold them all",
              packing.too_long, packing.too_long + packing.examples, sequence + 1, packing.longest - 1);
}

std::unique_ptr<data::Samples> open_samples(const EvalOptions& given, const interchange::SavedModel& model,
                                            const model::Settings& settings, const Log& log) {
  const auto dataset = std::make_shared<const data::Dataset>(data::prefix_of(given.data));
  if (const auto& manifest = dataset->manifest()) {
    const auto tokenizer = text::tokenizer_from_json(manifest->tokenizer);
    if (const auto misfit = interchange::find_misfit(tokenizer.get(), model.tokenizer.get(), given.model))
      throw InputError(fmt::format("{} {}", given.data, *misfit));
  }
  warn_of_omissions(*dataset, settings.sequence, log);
  std::unique_ptr<data::Samples> samples =
      data::in_file_order(dataset, settings.sequence, settings.vocabulary);
  if (samples->count() == 0) {
    throw InputError(
        fmt::format("{} has {}, and no whole window for a sequence of {}; choose another --sequence",
                    given.data, counted(dataset->tokens(), "token"), settings.sequence));
  }
  return samples;
}

void report(const Log& log, const train::Evaluation& evaluation, const train::Loss& loss, double seconds,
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

void eval_text(const Invocation& invocation, const EvalOptions& given, const interchange::SavedModel& model) {
  const comm::Communicator& ranks = invocation.ranks;
  train::Evaluation evaluation = evaluation_of(given, model);
  evaluation.model = settings_for(given, model);
  std::unique_ptr<data::Samples> samples;
  ranks.agree("the others to open the data",
              [&] { samples = open_samples(given, model, evaluation.model, invocation.log); });

  const Index count = std::min(samples->count(), given.windows.value_or(samples->count()));
  evaluation.micro_batch = std::clamp<Index>(kMicroBatchTokens / evaluation.model.sequence, 1, count);
  evaluation.read_sample = std::bind_front(&data::Samples::read, samples.get());
  evaluation.groups = {{0, count}};
  const train::Machine machine(ranks, "auto", evaluation.precision);
  const Stopwatch stopwatch;
  const train::Loss loss = train::evaluate(ranks, machine, evaluation).front();
  if (loss.targets == 0) throw InputError(given.data + " has no response in these windows; use other data");
  check_finite(loss, evaluation.precision);
  report(invocation.log, evaluation, loss, stopwatch.seconds(), given.json);
}

}  // namespace

train::Evaluation evaluation_of(const EvalOptions& given, const interchange::SavedModel& model) {
  return {.model = model.settings(),
          .precision = given.precision.value_or(model.precision),
          .shard_weights = given.shard,
          .read_weights = std::bind_front(&interchange::SavedModel::read_held, &model)};
}

void check_finite(const train::Loss& loss, Precision precision) {
  if (std::isfinite(loss.sum)) return;
  throw std::runtime_error(fmt::format("the loss is {}; {}", loss.mean(),
                                       precision == Precision::fp16
                                           ? "try --precision bf16, which has more range"
                                           : "the weights are not finite, or far too large"));
}

void eval(const Invocation& invocation) {
  const std::optional<EvalOptions> given = parse(invocation);
  if (!given) return;
  const interchange::SavedModel model =
      interchange::open_model(invocation.ranks, given->model, invocation.log);
  (model.settings().takes_images() ? eval_images : eval_text)(invocation, *given, model);
}

}  // namespace lockstep::app
