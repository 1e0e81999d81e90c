#include "records/questions.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <charconv>
#include <filesystem>
#include <sstream>

#include "core/error.hpp"
#include "core/file.hpp"
#include "core/quantity.hpp"
#include "records/columns.hpp"
#include "records/names.hpp"
#include "records/source.hpp"
#include "text/jinja/string.hpp"
#include "text/json.hpp"

namespace lockstep::records {
namespace {

using nlohmann::ordered_json;

constexpr std::string_view kOwnQuestion = R"({"context": "...", "choices": ["...", "..."], "answer": 0})";
constexpr auto kQuestionColumns = std::to_array<std::string_view>(
    {"context", "choices", "answer", "activity_label", "ctx_a", "ctx_b", "endings", "label", "question",
     "answerKey", "goal", "sol1", "sol2", "subject"});
const std::vector<std::string> kLetters = {"A", "B", "C", "D"};

bool has_member(const ordered_json& object, const std::string& key) {
  return object.contains(key) && !object[key].is_null();
}

Fields::Cell cell_of(ordered_json& object, const std::string& key) {
  if (!has_member(object, key)) throw InputError(fmt::format("{} is missing; add it", in_quotes(key)));
  return {object.find(key).key(), object[key]};
}

std::string text_of(ordered_json& object, const std::string& key) { return cell_of(object, key).text(); }

std::vector<std::string> texts_of(ordered_json& object, const std::string& key) {
  ordered_json& list = cell_of(object, key).structure(R"(["...", "..."])");
  if (!list.is_array())
    throw InputError(fmt::format("{} is no list; make it one of strings", in_quotes(key)));
  std::vector<std::string> texts;
  for (ordered_json& text : list) texts.push_back(Fields::Cell{key, text}.text());
  return texts;
}

// The answer is one of the `labels`, or else a choice's number.
Index answer_in(ordered_json& record, const std::string& key, const Question& question,
                const std::vector<std::string>& labels = {}) {
  const Index choices = std::ssize(question.choices);
  if (choices < 2) throw InputError(fmt::format("it has {}; give two or more", counted(choices, "choice")));
  const ordered_json& value = record[key];
  std::string word = value.is_string() ? value.get<std::string>() : value.dump();
  if (word.ends_with(".0")) word.resize(word.size() - 2);  // as pandas saves a column that once had a gap
  if (value.is_null() || word.empty() || word == "-1") {
    throw InputError(fmt::format("{} holds no answer; give one, or take a split whose answers are published",
                                 in_quotes(key)));
  }
  Index number = std::ranges::find(labels, word) - labels.begin();
  if (number < std::min(std::ssize(labels), choices)) return number;
  const char* const end = word.data() + word.size();
  const bool is_number = std::from_chars(word.data(), end, number) == std::from_chars_result{end, {}};
  if (question.benchmark != Benchmark::arc && is_number && number >= 0 && number < choices) return number;
  throw InputError(fmt::format("{} is {}; give {}", in_quotes(key), in_quotes(word),
                               labels.empty()
                                   ? fmt::format("the right choice's number, from 0 to {}", choices - 1)
                                   : fmt::format("one of {}", fmt::join(labels, ", "))));
}

Question own_question(ordered_json& record) {
  Question question{Benchmark::own, text_of(record, "context"), texts_of(record, "choices")};
  question.answer = answer_in(record, "answer", question);
  return question;
}

// The part of HellaSwag that is from wikiHow has marks such as [title] and [step].
std::string without_marks(std::string_view marked) {
  std::string plain(text::jinja::strip(marked));
  boost::replace_all(plain, " [title]", ". ");
  for (std::size_t open = plain.find('['); open != std::string::npos; open = plain.find('[', open)) {
    const std::size_t close = plain.find_first_of("]\n", open);
    if (close == std::string::npos) break;
    if (plain[close] == ']') {
      plain.erase(open, close + 1 - open);
    } else {
      open = close;
    }
  }
  return boost::replace_all_copy(plain, "  ", " ");
}

Question hellaswag_question(ordered_json& record) {
  const text::jinja::String last = text::jinja::capitalize(text::jinja::String(text_of(record, "ctx_b")));
  const std::string activity = text_of(record, "activity_label");
  Question question{Benchmark::hellaswag,
                    without_marks(fmt::format("{}: {} {}", activity, text_of(record, "ctx_a"), last.view()))};
  for (const std::string& ending : texts_of(record, "endings"))
    question.choices.push_back(without_marks(ending));
  question.answer = answer_in(record, "label", question);
  return question;
}

std::string as_question(std::string_view text) { return fmt::format("Question: {}\nAnswer:", text); }

// The original files have a list of choices within the question, and the hub's have two lists beside it.
Question arc_question(ordered_json& record) {
  Question question{Benchmark::arc};
  std::vector<std::string> labels;
  if (ordered_json& inner = record["question"]; inner.is_object()) {
    question.context = as_question(text_of(inner, "stem"));
    for (ordered_json& choice :
         cell_of(inner, "choices").structure(R"([{"text": "...", "label": "A"}, ...])")) {
      question.choices.push_back(text_of(choice, "text"));
      labels.push_back(text_of(choice, "label"));
    }
  } else {
    question.context = as_question(text_of(record, "question"));
    ordered_json& lists = cell_of(record, "choices").structure(R"({"text": [...], "label": [...]})");
    question.choices = texts_of(lists, "text");
    labels = texts_of(lists, "label");
  }
  if (labels.size() != question.choices.size())
    throw InputError("its choices need one label each; mend them");
  question.answer = answer_in(record, "answerKey", question, labels);
  return question;
}

Question piqa_question(ordered_json& record) {
  Question question{Benchmark::piqa,
                    as_question(text_of(record, "goal")),
                    {text_of(record, "sol1"), text_of(record, "sol2")}};
  question.answer = answer_in(record, "label", question);
  return question;
}

// The original files have the choices in four columns, and the subject in names such as astronomy_test.csv.
Question mmlu_question(ordered_json& record, std::string_view stem) {
  Question question{Benchmark::mmlu, std::string(text::jinja::strip(text_of(record, "question"))), kLetters};
  if (record.contains("A")) {
    for (const std::string& letter : kLetters) record["choices"].push_back(text_of(record, letter));
  }
  const std::vector<std::string> options = texts_of(record, "choices");
  if (options.size() != kLetters.size())
    throw InputError(fmt::format("MMLU's questions have four choices; write others as {}", kOwnQuestion));
  for (std::size_t at = 0; at < options.size(); ++at)
    question.context += fmt::format("\n{}. {}", kLetters[at], options[at]);
  question.context += "\nAnswer:";
  question.answer = answer_in(record, "answer", question, kLetters);
  if (has_member(record, "subject")) {
    question.subject = text_of(record, "subject");
  } else if (stem.ends_with("_test") || stem.ends_with("_val") || stem.ends_with("_dev")) {
    question.subject = stem.substr(0, stem.rfind('_'));
  }
  return question;
}

class QuestionFile {
 public:
  explicit QuestionFile(const std::string& path) : path_(path), stem_(parse_name(path).stem) {}

  void append_to(std::vector<Question>& questions) {
    const std::unique_ptr<Source> source = open_source(
        path_,
        {.is_used = [](std::string_view name) { return std::ranges::count(kQuestionColumns, name) > 0; },
         .headerless_columns = {"question", "A", "B", "C", "D", "answer"}});
    while (const std::optional<Batch> batch = source->next()) {
      if (source->container() == Container::text)
        throw InputError(fmt::format("{} is plain text; write each question as {}", path_, kOwnQuestion));
      const auto place = [&](Index row) { return place_of(path_, source->container(), row); };
      Index number = batch->first_row;
      if (!batch->problem.empty()) throw InputError(fmt::format("{}: {}", place(number), batch->problem));
      std::istringstream rows(batch->text);
      for (std::string row; std::getline(rows, row); ++number) {
        if (text::jinja::strip(row).empty()) continue;
        try {
          questions.emplace_back(question_of(row)).place = place(number);
        } catch (const InputError& error) {
          throw InputError(fmt::format("{}: {}", place(number), error.what()));
        }
      }
    }
    if (std::string label; labels_ && *labels_ >> label)
      throw InputError(
          fmt::format("{} has more labels than {} has questions; copy both again", labels_path(), path_));
  }

 private:
  Question question_of(const std::string& row) {
    ordered_json record;
    try {
      record = text::parse_record(row).value;
    } catch (const InputError& error) {
      throw InputError(fmt::format("{}; mend it", error.what()));
    }
    if (record.contains("endings")) return hellaswag_question(record);
    if (record.contains("sol1")) {
      if (!record.contains("label")) record["label"] = next_label();
      return piqa_question(record);
    }
    // Either wording would leave a part of it out.
    if (has_member(record, "context") && has_member(record, "question"))
      throw InputError(
          R"(it has both "context" and "question"; put all that precedes a choice in "context")");
    if (has_member(record, "context")) return own_question(record);
    if (has_member(record, "question"))
      return record.contains("answer") ? mmlu_question(record, stem_) : arc_question(record);
    throw InputError(
        fmt::format("it is no question of HellaSwag, ARC, PIQA or MMLU; write it as {}", kOwnQuestion));
  }

  // PIQA's original files have their answers beside them, a line for each.
  std::string labels_path() const {
    return std::filesystem::path(path_).replace_filename(stem_ + "-labels.lst");
  }
  std::string next_label() {
    if (!labels_ && std::filesystem::exists(labels_path())) labels_.emplace(read_file(labels_path()));
    if (std::string label; labels_ && *labels_ >> label) return label;
    throw InputError(
        fmt::format(R"(it has no "label", and none in {}; copy that file from PIQA)", labels_path()));
  }

  std::string path_, stem_;
  std::optional<std::istringstream> labels_;
};

}  // namespace

std::string_view name_of(Benchmark benchmark) {
  constexpr std::array kNames = {"Lockstep", "HellaSwag", "ARC", "PIQA", "MMLU"};
  return kNames[static_cast<int>(benchmark)];
}

std::vector<Question> read_questions(const std::string& path) {
  std::vector<Question> questions;
  for (const std::string& file : list_files({path}).files) {
    if (!file.ends_with("-labels.lst")) QuestionFile(file).append_to(questions);
  }
  if (questions.empty())
    throw InputError(fmt::format("{} has no question; write each as {}", path, kOwnQuestion));
  return questions;
}

}  // namespace lockstep::records
