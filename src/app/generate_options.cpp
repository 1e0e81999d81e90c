#include "app/generate_options.hpp"

#include <fmt/core.h>

#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/split.hpp>

#include "app/options.hpp"

namespace lockstep::app {
namespace {

namespace po = boost::program_options;

constexpr Index kLargestBatch = 1024;

template <class T>
po::typed_value<T>* optional_value(std::optional<T>& target, const char* name) {
  return po::value<T>()->value_name(name)->notifier([&target](const T& value) { target = value; });
}

}  // namespace

std::optional<GenerateOptions> read_generate_options(const Invocation& invocation) {
  GenerateOptions given;
  std::string precision;
  Index seed = 0;
  std::vector<std::string> ignored;
  Options options(
      "generate", "MODEL --prompt TEXT [OPTIONS]",
      "Prints the continuation of a text on stdout, and the rates on stderr. MODEL is a run directory, a\n"
      "checkpoint file or a Hugging Face directory. Sampling follows its generation_config.json unless\n"
      "the options say otherwise, and is greedy if neither says anything.");
  auto add = options.add();
  add("prompt", optional_value(given.prompt, "TEXT"), "the text to continue");
  add("prompt-file", optional_value(given.prompt_file, "FILE"), "the same, from a file or /dev/stdin");
  add("prompts", optional_value(given.prompts, "FILE"),
      R"(JSON Lines, as in {"prompt": "..."}; prints a line of JSON for each, in their order)");
  add("chat", po::bool_switch(&given.chat), "a prompt is a user's message; print the assistant's reply");
  add("system", optional_value(given.system, "TEXT"), "the system prompt; implies --chat");
  add("tokens", optional_value(given.tokens, "N"),
      "the most tokens to add; by default the model's limit, or else 256");
  add("temperature", optional_value(given.temperature, "T"), "divides the logits; 0 is greedy");
  add("top-k", optional_value(given.top_k, "K"), "draw among the K likeliest tokens; 0: all");
  add("top-p", optional_value(given.top_p, "P"), "draw among the fewest that have probability P together");
  add("repetition-penalty", optional_value(given.repetition_penalty, "R"),
      "above 1, makes tokens that have occurred less likely");
  add("seed", po::value(&seed)->default_value(1234)->value_name("N"), "for the draws");
  add("stop", po::value(&given.stop_texts)->value_name("TEXT"), "end before this text; may be repeated");
  add("stop-id", po::value(&given.stop_ids)->value_name("ID"), "end before this token; may be repeated");
  add("ignore-eos", po::bool_switch(&given.ignore_eos), "go on after the model's own stop tokens");
  add("ignore-key", po::value(&ignored)->value_name("KEY,..."),
      "pass over these keys of generation_config.json and of --prompts");
  add("json", po::bool_switch(&given.json), "print a line of JSON, as --prompts does");
  add("batch", po::value(&given.batch)->default_value(16)->value_name("N"),
      "prompts at once; it changes the speed and the memory, never a result");
  add("precision", po::value(&precision)->value_name("P"),
      "fp32, bf16 or fp16; by default that of the run or of the stored weights");
  options.describe_gpu();

  const auto operands = options.parse(invocation);
  if (!operands) return std::nullopt;
  if (operands->size() != 1) {
    options.refuse(operands->empty() ? "no model given"
                                     : "give one model, and the text as --prompt 'TEXT IN QUOTES'");
  }
  if (int{given.prompt.has_value()} + int{given.prompt_file.has_value()} + int{given.prompts.has_value()} !=
      1) {
    options.refuse("give one of --prompt, --prompt-file and --prompts");
  }
  if (seed < 0) options.refuse(fmt::format("--seed is {}; use 0 or more", seed));
  if (given.batch < 1 || given.batch > kLargestBatch) {
    options.refuse(fmt::format("--batch is {}; use 1 to {}", given.batch, kLargestBatch));
  }
  given.model = operands->front();
  given.chat = given.chat || given.system;
  given.seed = seed;
  for (const std::string& list : ignored) {
    std::set<std::string> keys;
    given.ignored_keys.merge(boost::split(keys, list, boost::is_any_of(",")));
  }
  given.precision = options.precision(precision);
  return given;
}

}  // namespace lockstep::app
