#include "app/eval.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "app/options.hpp"
#include "core/error.hpp"

namespace lockstep::app {
namespace {

// An option that would have no effect is more likely a mistake.
void check_eval_options(const Options& options, const EvalOptions& given) {
  const data::TaskSettings& tasks = given.tasks;
  const auto refuse_if = [&](bool is_wrong, std::string_view problem) {
    if (is_wrong) options.refuse(problem);
  };
  refuse_if(given.sequence.value_or(1) < 1,
            fmt::format("--sequence {} is below 1", given.sequence.value_or(1)));
  refuse_if(given.windows.value_or(1) < 1, fmt::format("--windows {} is below 1", given.windows.value_or(1)));
  refuse_if(tasks.shots < 0, fmt::format("--shots {} is below 0", tasks.shots));
  refuse_if(!tasks.paths.empty() && !given.data.empty(), "give either --task or --data");
  refuse_if(tasks.paths.empty() && (tasks.shots > 0 || !given.per_question.empty()),
            "--shots and --per-question need a --task");
  refuse_if(!tasks.examples.empty() && (tasks.shots == 0 || tasks.examples.size() != tasks.paths.size()),
            "--examples needs --shots, and goes once with each --task");
  refuse_if(!given.per_document.empty() && given.data.empty(), "--per-document needs --data");
  refuse_if(given.overwrite && given.per_document.empty() && given.per_question.empty(),
            "--overwrite needs --per-document or --per-question");
  refuse_if((given.windows || given.long_examples) && !(tasks.paths.empty() && given.per_document.empty()),
            "--windows and --long-examples do not go with --task or --per-document, which leave nothing out");
  refuse_if((given.sequence || given.long_examples) && tasks.paths.empty() && given.data.empty(),
            "--sequence and --long-examples need --data, since a run's validation has the run's own");
}

std::optional<EvalOptions> parse(const Invocation& invocation) {
  namespace po = boost::program_options;
  EvalOptions given;
  Options options(
      "eval", "MODEL [--data PREFIX | --task FILE...] [OPTIONS]",
      "With --data, prints the mean loss and the perplexity over the data's consecutive whole windows of\n"
      "S + 1 tokens, which overlap by one. Of instruction data, only the responses count. For pairs, it\n"
      "prints the mean log-probability of each reply, and how often the chosen one is the likelier. For a\n"
      "convnet, PREFIX is a folder of images, and it prints each class's accuracy over its test images.\n"
      "With --task, scores multiple choice as lm-evaluation-harness does. With neither, repeats a run's\n"
      "validation. MODEL is a run directory, a checkpoint file, a Hugging Face directory or a directory\n"
      "of peft's adapters. Ranks share the work, and any number of them gives the same result.");
  const auto set_long_examples = [&](const std::string& word) {
    constexpr std::array kWords = {"few", "drop", "cut"};
    const auto* const found = std::ranges::find(kWords, word);
    if (found == kWords.end())
      options.refuse(fmt::format("--long-examples {} is not one of few, drop, cut", word));
    given.long_examples = static_cast<data::LongExamples>(found - kWords.begin());
  };
  // clang-format off
  options.add()
    ("data", po::value(&given.data)->value_name("PREFIX"), "a dataset, all of which is used")
    ("windows", optional_value(given.windows, "N"), "take only the first N")
    ("long-examples", po::value<std::string>()->value_name("WORD")->notifier(set_long_examples),
     "few: leave out the examples that do not fit, if they are 1% at most; drop: any number; cut: keep their beginnings. By default the run's, or few")
    ("per-document", po::value(&given.per_document)->value_name("FILE"),
     "score each document or example on its own, and write its loss as JSON Lines")
    ("task", po::value(&given.tasks.paths)->value_name("FILE"),
     R"(a file or directory of HellaSwag, ARC, PIQA or MMLU, or of records such as {"context": "...", "choices": ["...", "..."], "answer": 0}; may be repeated)")
    ("shots", po::value(&given.tasks.shots)->value_name("N"), "solved examples before each question; by default 0")
    ("examples", po::value(&given.tasks.examples)->value_name("FILE"),
     "where they are from, once for each task; by default its other questions")
    ("per-question", po::value(&given.per_question)->value_name("FILE"),
     "write each question's log-probabilities as JSON Lines")
    ("overwrite", po::bool_switch(&given.overwrite), "replace a file that is at the FILE of --per-document or --per-question")
    ("sequence", optional_value(given.sequence, "S"),
     "by default the model's whole context, but a run's own sequence for the mean over --data");
  // clang-format on
  options.add_precision(given.precision);
  options.add_weights(given.weights);
  options.add()("shard", po::bool_switch(&given.shard),
                "shard the weights even where each rank has room for all");
  options.add()("json", po::bool_switch(&given.json),
                "print one JSON object, or a line of JSON for each task");
  options.describe_gpu();
  const auto operands = options.parse(invocation);
  if (!operands) return std::nullopt;
  if (operands->size() != 1)
    options.refuse(given.tasks.paths.empty() ? "give one model"
                                             : "give one model, and --task before each task");
  check_eval_options(options, given);
  given.model = operands->front();
  return given;
}

void warn_of_quantised_run(const EvalOptions& given, const interchange::SavedModel& model, const Log& log) {
  const auto type = model.shape.others.find("model.frozen_weights");
  if (type == model.shape.others.end() || type->second == "stored") return;
  log.warning(
      "the run's own figures were on frozen weights in {}, and eval starts from the original base, so the "
      "two do not compare; to see what {} has learned, eval its model.from too",
      type->second, given.model);
}

}  // namespace

train::Evaluation evaluation_of(const EvalOptions& given, const interchange::SavedModel& model) {
  model::Settings settings = model.settings();
  settings.sequence = given.sequence.value_or(settings.sequence);
  if (given.sequence && settings.sequence > settings.max_positions) {
    throw InputError(fmt::format("--sequence {0} is beyond the context of {1}; use at most {2}",
                                 settings.sequence, given.model, settings.max_positions));
  }
  return {.model = settings,
          .precision = given.precision.value_or(model.precision),
          .shard_weights = given.shard,
          .read_weights = std::bind_front(&interchange::SavedModel::read_held, &model)};
}

std::string describe_types(const train::Evaluation& evaluation) {
  if (!evaluation.model.frozen_weights) return std::string(name_of(evaluation.precision));
  return fmt::format("{} with {} weights", name_of(evaluation.precision), weights_of(evaluation));
}

std::string_view weights_of(const train::Evaluation& evaluation) {
  return name_of(evaluation.model.frozen_weights.value_or(evaluation.precision));
}

void check_finite(double loss, Precision precision) {
  if (std::isfinite(loss)) return;
  throw std::runtime_error(fmt::format("the loss is {}; {}", loss,
                                       precision == Precision::fp16
                                           ? "try --precision bf16, which has more range"
                                           : "the weights are not finite, or far too large"));
}

void eval(const Invocation& invocation) {
  const std::optional<EvalOptions> given = parse(invocation);
  if (!given) return;
  interchange::SavedModel model = interchange::open_model(invocation.ranks, given->model);
  model.hold_weights_in(given->weights);
  warn_of_quantised_run(*given, model, invocation.log);
  if (model.settings().family->data == model::DataKind::images) return eval_images(invocation, *given, model);
  if (!given->tasks.paths.empty()) return eval_tasks(invocation, *given, model);
  (given->per_document.empty() ? eval_text : eval_documents)(invocation, *given, model);
}

}  // namespace lockstep::app
