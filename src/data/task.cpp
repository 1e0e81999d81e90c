#include "data/task.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <tuple>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "data/python_random.hpp"
#include "text/jinja/string.hpp"
#include "text/tokenizer.hpp"

namespace lockstep::data {
namespace {

using records::Benchmark;
using records::Question;

// Puts solved examples before each question in turn.
class Prompter {
 public:
  Prompter(const std::vector<Question>& examples, std::string path, bool are_the_questions, Index shots)
      : examples_(examples), path_(std::move(path)), are_the_questions_(are_the_questions), shots_(shots) {}

  std::string prompt(const Question& question) {
    std::string text;
    if (!question.subject.empty()) {
      text = fmt::format("The following are multiple choice questions (with answers) about {}.\n\n",
                         question.subject);
      std::ranges::replace(text, '_', ' ');
    }
    for (const Index number : choose(question)) {
      const Question& example = examples_[number];
      text += fmt::format("{} {}\n\n", example.context, example.choices[example.answer]);
    }
    return text + question.context;
  }

 private:
  static constexpr std::uint32_t kSeed = 1234;  // the harness's

  std::vector<Index> choose(const Question& question) {
    if (shots_ == 0) return {};
    const Index size = std::ssize(examples_);
    // The harness draws one to spare where it might meet the question itself, and supposes that of a
    // benchmark without a test split.
    const bool spares = are_the_questions_ || question.benchmark == Benchmark::hellaswag ||
                        question.benchmark == Benchmark::piqa;
    const auto is_unfit = [&](Index number) {
      const Question& example = examples_[number];
      return example.subject != question.subject ||
             (spares && example.context == question.context && example.choices == question.choices);
    };
    std::vector<Index> chosen;
    const bool draws = question.benchmark != Benchmark::mmlu;
    if (draws) chosen = random_.sample(size, std::min(shots_ + (spares ? 1 : 0), size));
    std::erase_if(chosen, is_unfit);
    if (std::ssize(chosen) < shots_) {
      std::vector<Index> fit;
      for (Index number = 0; number < size && (draws || std::ssize(fit) < shots_); ++number) {
        if (!is_unfit(number)) fit.push_back(number);
      }
      if (std::ssize(fit) < shots_) {
        throw InputError(fmt::format("{} has {}{} for {}; use fewer shots, or more examples", path_,
                                     counted(std::ssize(fit), "example"),
                                     question.subject.empty() ? "" : " of " + question.subject,
                                     question.place));
      }
      chosen = draws ? random_.sample(std::ssize(fit), shots_) : fit;
      if (draws) std::ranges::transform(chosen, chosen.begin(), [&](Index at) { return fit[at]; });
    }
    chosen.resize(shots_);
    return chosen;
  }

  const std::vector<Question>& examples_;
  std::string path_;
  bool are_the_questions_;
  Index shots_;
  PythonRandom random_{kSeed};
};

// A text that spells the begin-of-text token gets no second one.
std::vector<std::int32_t> ids_of_prompt(const text::Tokenizer& tokenizer, std::string_view text) {
  std::vector<std::int32_t> ids = tokenizer.encode_prompt(text);
  if (ids.size() > 1 && ids[1] == tokenizer.begin_of_text()) ids.erase(ids.begin());
  return ids;
}

// A choice's tokens are those that it adds to the prompt's, where white space belongs to the word after it.
void add_choices(const text::Tokenizer& tokenizer, const std::string& prompt, const Question& question,
                 std::vector<Passage>& passages) {
  std::vector<std::int32_t> ids =
      ids_of_prompt(tokenizer, text::jinja::strip(prompt, text::jinja::Ends::right));
  const std::size_t known = ids.size();
  if (ids.empty()) ids = {tokenizer.empty_text()};
  const auto context = std::make_shared<const std::vector<std::int32_t>>(std::move(ids));
  for (const std::string& choice : question.choices) {
    const std::vector<std::int32_t> whole = ids_of_prompt(tokenizer, fmt::format("{} {}", prompt, choice));
    if (whole.size() <= known)
      throw InputError(
          fmt::format("{}: a choice adds no token to its context; give it some text", question.place));
    passages.push_back({context, {whole.begin() + static_cast<Index>(known), whole.end()}});
  }
}

// Returns whether a context had to be cut.
bool fit_choices(std::span<Passage> choices, const Question& question, Index vocabulary, Index longest) {
  for (Passage& passage : choices) {
    if (std::ssize(passage.continuation) > longest) {
      throw InputError(fmt::format(
          "{}: a choice has {} tokens, and the sequence only {}; shorten it, or use a longer sequence",
          question.place, passage.continuation.size(), longest));
    }
    const std::int32_t id =
        std::max(std::ranges::max(*passage.context), std::ranges::max(passage.continuation));
    if (id >= vocabulary) {
      throw InputError(
          fmt::format("{}: the id {} is beyond the model's vocabulary of {}; remove that token's text",
                      question.place, id, vocabulary));
    }
    passage.cut = std::max<Index>(passage.length() - longest, 0);
  }
  return std::ranges::max(choices, {}, &Passage::cut).cut > 0;
}

}  // namespace

std::vector<Prediction> Task::predict(std::span<const double> log_probabilities) const {
  std::vector<Prediction> predictions;
  for (const Question& question : questions) {
    const std::span<const double> own = log_probabilities.first(question.choices.size());
    log_probabilities = log_probabilities.subspan(own.size());
    std::vector<double> by_length(own.begin(), own.end());
    for (std::size_t at = 0; at < own.size(); ++at)
      by_length[at] /= static_cast<double>(text::jinja::count_characters(question.choices[at]));
    // Equal choices tie, also where they fell into two samples, which round differently.
    const auto best = [&choices = question.choices](std::span<const double> values) {
      return std::ranges::find(choices, choices[std::ranges::max_element(values) - values.begin()]) -
             choices.begin();
    };
    predictions.push_back({best(own), best(by_length)});
  }
  return predictions;
}

TaskScore Task::score(std::span<const double> log_probabilities) const {
  const Index count = std::ssize(questions);
  if (!std::ranges::all_of(log_probabilities, [](double value) { return std::isfinite(value); }))
    return {name, count, NAN, NAN};
  double right = 0;
  double right_norm = 0;
  for (auto question = questions.begin(); const Prediction& prediction : predict(log_probabilities)) {
    right += prediction.choice == question->answer ? 1 : 0;
    right_norm += prediction.choice_norm == question++->answer ? 1 : 0;
  }
  return {name, count, right / static_cast<double>(count), right_norm / static_cast<double>(count)};
}

std::vector<Task> open_tasks(const TaskSettings& settings, const text::Tokenizer& tokenizer, Index vocabulary,
                             Index longest, const Log& log) {
  std::vector<Task> tasks;
  for (const std::string& path : settings.paths) {
    const std::string& source = settings.examples.empty() ? path : settings.examples[tasks.size()];
    Task& task = tasks.emplace_back(Task{path, records::read_questions(path)});
    std::error_code missing;
    const bool is_own = source == path || std::filesystem::equivalent(source, path, missing);
    const std::vector<Question> others = is_own ? std::vector<Question>() : records::read_questions(source);
    Prompter prompter(is_own ? task.questions : others, source, is_own, settings.shots);
    Index cut = 0;
    for (const Question& question : task.questions) {
      add_choices(tokenizer, prompter.prompt(question), question, task.passages);
      cut +=
          fit_choices(std::span(task.passages).last(question.choices.size()), question, vocabulary, longest)
              ? 1
              : 0;
    }
    if (cut == 0) continue;
    log.warning("{} of the {} questions of {} do not fit a sequence of {}, and lose their beginnings", cut,
                task.questions.size(), path, longest);
  }
  return tasks;
}

}  // namespace lockstep::data
