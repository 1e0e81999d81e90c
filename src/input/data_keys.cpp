#include <algorithm>

#include "core/error.hpp"
#include "input/sections.hpp"
#include "input/text.hpp"
#include "input/values.hpp"

namespace lockstep::input {
namespace {

// Cuts at blanks, except those after a backslash.
std::vector<std::string> blend_words(std::string_view text) {
  std::vector<std::string> words;
  const char* escape_end = nullptr;  // of the word before, if that ends in `\ `
  for (const std::string_view word : split_words(text)) {
    if (escape_end != nullptr && *escape_end == ' ' && word.data() == escape_end + 1) {
      words.back().back() = ' ';
      words.back() += word;
    } else {
      words.emplace_back(word);
    }
    escape_end = word.ends_with('\\') ? word.data() + word.size() : nullptr;
  }
  return words;
}

bool is_blend(const std::vector<std::string>& words) {
  for (std::size_t at = 0; at < words.size(); at += 2) {
    if (!is_number(words[at])) return false;
  }
  return !words.empty() && words.size() % 2 == 0;
}

data::Source parse_source(std::string_view text) {
  const std::vector<std::string> words = blend_words(text);
  if (!is_blend(words)) return parse_path(text);
  if (std::ssize(words) > 2 * data::kMostParts)
    throw BadValue(fmt::format("blends more than {} datasets; join some of them", data::kMostParts));

  data::Source source;
  for (std::size_t at = 0; at < words.size(); at += 2) {
    const double weight = parse_real(words[at]);
    if (weight < 0 || weight > 1e30)
      throw BadValue(fmt::format("has the weight {}; use weights from 0 to 1e30", weight));
    source.weights.push_back(weight);
    source.prefixes.push_back(parse_path(words[at + 1]));
    if (source.prefixes.back().ends_with('\\'))
      throw BadValue("has a prefix that ends in a backslash; write a blank in a prefix as `\\ `");
    source.text += fmt::format("{}{} ", at == 0 ? "" : " ", weight);
    for (const char letter : source.prefixes.back())
      source.text += letter == ' ' ? "\\ " : std::string{letter};
  }
  if (std::ranges::max(source.weights) == 0) throw BadValue("has only weights of 0; give a dataset more");
  return source;
}

}  // namespace

Field data_source(data::Source& target) {
  return {"a prefix, or a blend",
          [&target](std::string_view text) {
            target = parse_source(text);
            return target.text;
          },
          /*is_path=*/true};
}

std::vector<Key> data_keys(Targets& targets) {
  using enum OnResume;
  data::Settings& data = targets.job.data;

  // clang-format off
  return {
    {"data.path", data_source(data.path), required(), free,
     "The dataset's prefix, as in PREFIX.bin and PREFIX.idx; or weights and prefixes: 0.7 web 0.3 code. For "
     "a convnet, the folder of its images.",
     {{"data.train_path"}, unset()}},
  };
  // clang-format on
}

std::vector<Key> text_keys(Targets& targets) {
  using enum OnResume;
  data::Settings& data = targets.job.data;
  data::DocumentRules& documents = data.documents;

  // clang-format off
  return only_for(texts(targets), {
    {"data.split", split(data.split), is("949,50,1"), guarded,
     "Shares of data.path for training, validation and test; missing ones are 0."},
    {"data.train_path", data_source(data.split_paths[0]), unset(), free,
     "Data that is all for training, instead of data.path."},
    {"data.valid_path", data_source(data.split_paths[1]), unset(), free,
     "Data that is all for validation, beside data.train_path."},
    {"data.test_path", data_source(data.split_paths[2]), unset(), free,
     "Data that is all for a test after the last step, beside data.train_path."},
    {"data.order", choice(data.order, {"stream", "megatron"}), is("stream"), guarded,
     "The order of samples: stream needs no index, and megatron is Megatron-DeepSpeed's, bit for bit."},
    {"data.order_samples", count(data.order_samples, 1, kMostRunTokens), unset("the run's samples"), free,
     "The training samples that a new run's megatron order is made for."},
    {"data.long_examples", choice(data.long_examples, {"few", "drop", "cut"}), is("few"), guarded,
     "Instruction examples that no sample holds: few leaves them out, and refuses more than 1% of a dataset; drop leaves out any number; cut keeps their beginnings."},
    {"data.tokenizer", path(data.tokenizer), unset(), free,
     "The tokenizer of a dataset without PREFIX.json; model.vocabulary alone will do too."},
    {"data.mask_eod_loss", flag(documents.mask_loss), is("false"), guarded,
     "Do not count what is predicted from an end-of-document token."},
    {"data.reset_positions", flag(documents.reset_positions), is("false"), guarded,
     "Positions restart at 0 after each end-of-document token."},
    {"data.reset_attention", flag(documents.reset_attention), is("false"), guarded,
     "Tokens after an end-of-document token see neither it nor anything before it."},
    {"data.end_of_document", count(documents.end_id, 0, std::numeric_limits<std::int32_t>::max()),
     unset("the tokenizer's"), guarded,
     "The id that ends a document, for the three keys above."},
    {"data.tasks", paths(data.tasks.paths), is("none"), free,
     "Files or directories of multiple-choice questions, scored at each validation. NAME=FILE names one."},
    {"data.task_shots", count(data.tasks.shots, 0, 1000), is("0"), free,
     "Solved examples before each of their questions."},
    {"data.task_examples", paths(data.tasks.examples), is("none"), free,
     "Where those are from, for each task; with none, from its other questions."},
  });
  // clang-format on
}

void check_data(const Job& job) {
  const data::Settings& data = job.data;
  if (!data.path.empty() && !(data.split_paths[1].empty() && data.split_paths[2].empty())) {
    throw SettingError(data.split_paths[1].empty() ? "data.test_path" : "data.valid_path",
                       "does not go with data.path, which data.split divides; name the training data in "
                       "data.train_path instead");
  }
  const data::TaskSettings& tasks = data.tasks;
  if (!tasks.paths.empty() && job.train.eval_every == 0)
    throw SettingError("data.tasks", "would never be scored, with train.eval_every = 0; raise that");
  if (!tasks.paths.empty() && !tasks.examples.empty() &&
      (tasks.shots == 0 || tasks.examples.size() != tasks.paths.size()))
    throw SettingError("data.task_examples",
                       "needs data.task_shots, and a path for each of data.tasks; give them, or none");
  if (data.order == data::Order::megatron && job.train.seed > std::numeric_limits<std::uint32_t>::max())
    throw SettingError("train.seed", "is too large for data.order = megatron; use at most 4294967295");
}

}  // namespace lockstep::input
