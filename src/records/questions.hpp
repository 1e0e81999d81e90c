#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"

// Multiple-choice questions, worded as lm-evaluation-harness words them. See docs/evaluation.md.
namespace lockstep::records {

enum class Benchmark { own, hellaswag, arc, piqa, mmlu };

std::string_view name_of(Benchmark benchmark);  // "HellaSwag"

struct Question {
  Benchmark benchmark{};
  std::string context;
  std::vector<std::string> choices;
  Index answer = 0;
  std::string subject;  // only MMLU has any
  std::string place;    // for a message
};

// Of a file or a directory; there is at least one. Throws InputError.
std::vector<Question> read_questions(const std::string& path);

}  // namespace lockstep::records
