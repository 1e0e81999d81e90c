// The parts of `lockstep eval` that score texts one by one: the choices of tasks, and documents.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ostream>

#include "app/eval.hpp"
#include "app/eval_rows.hpp"
#include "core/error.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"
#include "data/task.hpp"
#include "data/tokens/dataset.hpp"

namespace lockstep::app {
namespace {

using nlohmann::ordered_json;

// A sample has room for the longest passage and this many tokens, so that little of it is padding.
constexpr Index kSpareTokens = 1024;
// Documents are packed and scored about this many tokens at a time.
constexpr Index kDocumentTokens = Index{1} << 22;

Index sample_length(Index longest, Index tokens) {
  return round_up(std::min(longest + kSpareTokens, tokens), 64);
}

std::string line_of(const ordered_json& object) {
  return object.dump(-1, ' ', false, ordered_json::error_handler_t::replace);
}

// Not a run's sequence, so that it sees as much of a text as the model that it started from.
train::Evaluation with_whole_context(const EvalOptions& given, const interchange::SavedModel& model) {
  train::Evaluation evaluation = evaluation_of(given, model);
  evaluation.model.sequence = given.sequence.value_or(evaluation.model.max_positions);
  return evaluation;
}

Index count_cut_questions(const data::Task& task) {
  Index count = 0;
  auto first = task.passages.begin();
  for (const records::Question& question : task.questions) {
    const auto end = first + std::ssize(question.choices);
    if (std::any_of(first, end, [](const data::Passage& choice) { return choice.cut > 0; })) ++count;
    first = end;
  }
  return count;
}

// After the warning about questions that were cut.
void suggest_sequence(const std::vector<data::Task>& tasks, const model::Settings& model, const Log& log) {
  Index needed = 0;
  for (const data::Task& task : tasks) {
    for (const data::Passage& passage : task.passages)
      needed = std::max(needed, passage.length() + passage.cut);
  }
  const Index best = std::min(needed, model.max_positions);
  if (best > model.sequence)
    log.warning("--sequence {} would cut {}", best, best == needed ? "no question" : "less of them");
}

// A row is joined to its record by its number alone.
void check_numbering(const data::Dataset& dataset, const std::string& name, const Log& log) {
  const std::optional<data::Manifest>& manifest = dataset.manifest();
  const std::optional<Index> left_out = manifest ? manifest->left_out : std::nullopt;
  if (!left_out) {
    log.warning(
        "{} does not say whether records were left out of it; before you join the rows to its source, check "
        "that this has {}",
        name, counted(dataset.index().documents(), "record"));
  } else if (*left_out > 0) {
    throw InputError(
        fmt::format("{} lacks {} of its source, so the rows of --per-document would not match the records; "
                    "prepare it with --keep-empty and without --skip-bad, and remove any blank rows of CSV",
                    name, counted(*left_out, "empty or bad record")));
  }
}

void write_questions(std::ostream& file, const data::Task& task, std::span<const double> log_probabilities) {
  const std::vector<data::Prediction> predictions = task.predict(log_probabilities);
  auto first = log_probabilities.begin();
  for (std::size_t number = 0; number < task.questions.size(); ++number) {
    const records::Question& question = task.questions[number];
    const auto end = first + std::ssize(question.choices);
    ordered_json row = {{"task", task.name},
                        {"question", number},
                        {"logprobs", std::vector(std::exchange(first, end), end)},
                        {"answer", question.answer},
                        {"choice", predictions[number].choice},
                        {"choice_norm", predictions[number].choice_norm}};
    if (!question.subject.empty()) row["subject"] = question.subject;
    file << line_of(row) << '\n';
  }
}

void report_task(const Log& log, const EvalOptions& given, const data::Task& task,
                 const data::TaskScore& score, const train::Evaluation& evaluation, double seconds) {
  const std::string_view format = name_of(task.questions.front().benchmark);
  if (given.json) {
    return log.line("{}", line_of({{"task", score.name},
                                   {"accuracy", score.accuracy},
                                   {"accuracy_stderr", score.standard_error(score.accuracy)},
                                   {"accuracy_norm", score.accuracy_norm},
                                   {"accuracy_norm_stderr", score.standard_error(score.accuracy_norm)},
                                   {"questions", score.questions},
                                   {"questions_cut", count_cut_questions(task)},
                                   {"shots", given.tasks.shots},
                                   {"format", format},
                                   {"precision", name_of(evaluation.precision)},
                                   {"weights", weights_of(evaluation)}}));
  }
  log.line("{}: {} in {}'s format, {}-shot, in {}, in {}", score.name, counted(score.questions, "question"),
           format, given.tasks.shots, describe_types(evaluation), format_duration(seconds));
  for (const auto& [name, share] :
       {std::pair{"accuracy", score.accuracy}, {"accuracy_norm", score.accuracy_norm}}) {
    log.line("  {:15}{:.4f}{}", name, share,
             score.questions > 1 ? fmt::format(" +- {:.4f}", score.standard_error(share)) : "");
  }
}

Range tokens_of_document(const data::IndexFile& index, Index document) {
  return index.tokens_of({index.boundary(document), index.boundary(document + 1)});
}

// Consecutive documents, cut into windows of at most sequence + 1 tokens that overlap by one.
struct Documents {
  Range numbers;
  std::vector<data::Passage> windows;
  std::vector<Index> ends;  // of each document's windows

  Documents(const data::Dataset& dataset, Index first, const model::Settings& model) : numbers{first, first} {
    for (Index read = 0; numbers.end < dataset.index().documents() && read < kDocumentTokens; ++numbers.end) {
      const Range tokens = tokens_of_document(dataset.index(), numbers.end);
      for (Index begin = tokens.begin; begin + 1 < tokens.end; begin += model.sequence)
        add_window(dataset, {begin, std::min(begin + model.sequence + 1, tokens.end)}, model.vocabulary);
      ends.push_back(std::ssize(windows));
      read += tokens.size();
    }
  }

  void add_window(const data::Dataset& dataset, Range tokens, Index vocabulary) {
    std::vector<std::int32_t> ids(tokens.size());
    dataset.read(tokens.begin, ids, vocabulary);
    data::Passage window{std::make_shared<const std::vector<std::int32_t>>(1, ids.front()),
                         {ids.begin() + 1, ids.end()}};
    for (Index at = tokens.begin + 1; dataset.has_mask() && at < tokens.end; ++at)
      window.is_scored.push_back(dataset.is_predicted(at));
    if (window.targets() > 0) windows.push_back(std::move(window));
  }

  std::vector<engine::Loss> losses(std::span<const double> log_probabilities) const {
    std::vector<engine::Loss> each(ends.size());
    for (Index document = 0, window = 0; document < std::ssize(ends); ++document) {
      for (; window < ends[document]; ++window)
        each[document] += {{-log_probabilities[window]}, windows[window].targets()};
    }
    return each;
  }
};

}  // namespace

void eval_tasks(const Invocation& invocation, const EvalOptions& given,
                const interchange::SavedModel& model) {
  const comm::Communicator& ranks = invocation.ranks;
  if (!model.tokenizer) {
    throw InputError(fmt::format(
        "{} has no tokenizer, and a task is text; export it, and add the tokenizer's files", given.model));
  }
  std::vector<std::string> inputs = given.tasks.paths;
  inputs.insert(inputs.end(), given.tasks.examples.begin(), given.tasks.examples.end());
  RowFile rows(ranks, given.per_question, given.overwrite, inputs);

  train::Evaluation evaluation = with_whole_context(given, model);
  // The harness cuts at max_position_embeddings, which is where this scaling only begins.
  if (!given.sequence && evaluation.model.rotary_scaling == model::RotaryScaling::dynamic)
    evaluation.model.sequence = evaluation.model.rotary_original_positions;
  std::vector<data::Task> tasks;
  ranks.agree("the others to read the tasks", [&] {
    tasks = data::open_tasks(given.tasks, *model.tokenizer, evaluation.model.vocabulary,
                             evaluation.model.sequence, invocation.log);
  });
  suggest_sequence(tasks, evaluation.model, invocation.log);

  Index longest = 0;
  Index tokens = 0;
  for (const data::Task& task : tasks) {
    for (const data::Passage& passage : task.passages) {
      longest = std::max(longest, passage.length());
      tokens += passage.length();
    }
  }
  evaluation.model.sequence = sample_length(longest, tokens);
  const plan::Machine machine(ranks, invocation.target, "auto", evaluation.precision);
  train::Evaluator evaluator(ranks, machine, evaluation);
  for (const data::Task& task : tasks) {
    const Stopwatch stopwatch;
    const std::vector<double> log_probabilities = evaluator.engine().log_probabilities(task.passages);
    const data::TaskScore score = task.score(log_probabilities);
    check_finite(score.accuracy, evaluation.precision);
    rows.write([&](std::ostream& file) { write_questions(file, task, log_probabilities); });
    report_task(invocation.log, given, task, score, evaluation, stopwatch.seconds());
  }
  rows.publish();
}

void eval_documents(const Invocation& invocation, const EvalOptions& given,
                    const interchange::SavedModel& model) {
  const comm::Communicator& ranks = invocation.ranks;
  std::vector<std::string> inputs;
  inputs.reserve(data::kDatasetExtensions.size());
  for (const std::string_view extension : data::kDatasetExtensions)
    inputs.push_back(data::prefix_of(given.data).append(extension));
  RowFile rows(ranks, given.per_document, given.overwrite, inputs);

  train::Evaluation evaluation = with_whole_context(given, model);
  const model::Settings settings = evaluation.model;
  std::shared_ptr<const data::Dataset> dataset;
  Index longest = 0;
  ranks.agree("the others to open the data", [&] {
    dataset = open_dataset(given, model, invocation.log);
    check_numbering(*dataset, given.data, invocation.log);
    dataset->index().verify();
    for (Index document = 0; document < dataset->index().documents(); ++document)
      longest = std::max(longest, tokens_of_document(dataset->index(), document).size() - 1);
    if (longest == 0) throw InputError(given.data + " has no document of two tokens or more; use other data");
  });

  evaluation.model.sequence = sample_length(std::min(longest, settings.sequence), dataset->tokens());
  const plan::Machine machine(ranks, invocation.target, "auto", evaluation.precision);
  const Stopwatch stopwatch;
  train::Evaluator evaluator(ranks, machine, evaluation);
  engine::Loss total;
  for (Index next = 0; next < dataset->index().documents();) {
    std::optional<Documents> documents;
    ranks.agree("the others to read the documents", [&] { documents.emplace(*dataset, next, settings); });
    const std::vector<engine::Loss> losses =
        documents->losses(evaluator.engine().log_probabilities(documents->windows));
    for (const engine::Loss& loss : losses) total += loss;
    check_finite(total.sums[0], evaluation.precision);
    rows.write([&](std::ostream& file) {
      for (Index number = next; const engine::Loss& loss : losses)
        file << line_of({{"document", number++}, {"loss", loss.mean()}, {"tokens", loss.targets}}) << '\n';
    });
    next = documents->numbers.end;
  }
  if (total.targets == 0) throw InputError(given.data + " has no response to predict; use other data");
  rows.publish();
  evaluation.model = settings;
  report_loss(invocation.log, given, evaluation, total, dataset->index().documents(), stopwatch.seconds());
}

}  // namespace lockstep::app
