#pragma once

#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "core/log.hpp"
#include "data/passages.hpp"
#include "data/settings.hpp"
#include "records/questions.hpp"

namespace lockstep::text {
class Tokenizer;
}

// Multiple choice, as lm-evaluation-harness scores it. See docs/evaluation.md.
namespace lockstep::data {

// The likeliest choice of a question: as it is, and for each of its characters.
struct Prediction {
  Index choice, choice_norm;
};

struct TaskScore {
  std::string name;
  Index questions = 0;
  double accuracy = 0, accuracy_norm = 0;  // NaN unless all log-probabilities are finite

  // NaN for one question.
  double standard_error(double share) const {
    return std::sqrt(share * (1 - share) / static_cast<double>(questions - 1));
  }
};

struct Task {
  std::string name;
  std::vector<records::Question> questions;
  std::vector<Passage> passages;  // for each choice of each question

  // These take the log-probabilities of all the passages.
  std::vector<Prediction> predict(std::span<const double> log_probabilities) const;
  TaskScore score(std::span<const double> log_probabilities) const;
};

// Each is named by its path. A context loses its start where the model would be given over `longest` tokens.
// Throws InputError.
std::vector<Task> open_tasks(const TaskSettings& settings, const text::Tokenizer& tokenizer, Index vocabulary,
                             Index longest, const Log& log);

}  // namespace lockstep::data
