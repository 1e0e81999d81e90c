#include "app/generate_options.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/split.hpp>

#include "app/options.hpp"
#include "core/error.hpp"
#include "infer/prompts.hpp"
#include "interchange/advice.hpp"

namespace lockstep::app {
namespace {

namespace po = boost::program_options;

constexpr Index kLargestBatch = 1024;
// Where neither --tokens nor the model limits a reply.
constexpr Index kUsualTokens = 256;

// A value that an option replaces need not be sound.
interchange::Advice advice_for(const GenerateOptions& options, const interchange::SavedModel& model) {
  std::set<std::string> ignored = options.ignored_keys;
  if (options.tokens) ignored.insert({"max_new_tokens", "max_length"});
  if (options.temperature) ignored.insert("temperature");
  if (options.top_k) ignored.insert("top_k");
  if (options.top_p) ignored.insert("top_p");
  if (options.repetition_penalty) ignored.insert("repetition_penalty");
  return interchange::read_advice(model.generation, model.settings().vocabulary, ignored);
}

std::vector<std::int32_t> stop_ids_for(const GenerateOptions& options, const interchange::SavedModel& model) {
  const Index vocabulary = model.settings().vocabulary;
  std::set<std::int32_t> ids;
  if (!options.ignore_eos && !options.ignored_keys.contains("eos_token_id")) {
    for (const std::int32_t id : model.tokenizer->stop_tokens()) ids.insert(id);
    ids.insert(model.generation.stop_ids.begin(), model.generation.stop_ids.end());
    std::erase_if(ids, [&](std::int32_t id) { return id >= vocabulary; });
  }
  for (const std::int32_t id : options.stop_ids) {
    if (id < 0 || id >= vocabulary)
      throw InputError(fmt::format("--stop-id is {}; use 0 to {}", id, vocabulary - 1));
    ids.insert(id);
  }
  return {ids.begin(), ids.end()};
}

}  // namespace

infer::Prompting prompting_for(const GenerateOptions& options, const interchange::SavedModel& model) {
  if (!model.tokenizer) {
    throw InputError(fmt::format(
        "{} has no tokenizer, so it cannot read or write text; copy a tokenizer.json into its Hugging Face "
        "directory, which `lockstep export` makes from a run",
        options.model));
  }
  if (options.chat && !model.tokenizer->has_chat_template()) {
    throw InputError(fmt::format("{} has no chat template; leave --chat and --system out", options.model));
  }
  const interchange::Advice advice = advice_for(options, model);
  const bool is_limited = advice.request.tokens > 0;
  const double sampling_temperature = options.temperature.value_or(advice.request.sampling.temperature);
  const bool samples = advice.samples || options.temperature || options.top_k || options.top_p;

  infer::Request request = advice.request;
  request.tokens = options.tokens.value_or(is_limited ? request.tokens : kUsualTokens);
  request.sampling.temperature = samples ? sampling_temperature : 0;
  request.sampling.top_k = options.top_k.value_or(request.sampling.top_k);
  request.sampling.top_p = options.top_p.value_or(request.sampling.top_p);
  request.sampling.seed = options.seed;
  request.repetition_penalty = options.repetition_penalty.value_or(request.repetition_penalty);
  request.stop_ids = stop_ids_for(options, model);
  request.stop_texts = options.stop_texts;
  try {
    infer::check_settings(request);
  } catch (const SettingError& error) {
    std::string option = error.key();
    std::ranges::replace(option, '_', '-');
    throw InputError(fmt::format("--{} {}", option, error.problem()));
  }
  return {.tokenizer = *model.tokenizer,
          .vocabulary = model.settings().vocabulary,
          .context = model.settings().max_positions,
          .chat = options.chat,
          .system = options.system,
          .defaults = std::move(request),
          .sampling_temperature = sampling_temperature,
          .max_length = is_limited ? 0 : advice.max_length,
          .ignored = options.ignored_keys};
}

std::optional<GenerateOptions> read_generate_options(const Invocation& invocation) {
  GenerateOptions given;
  Index seed = 0;
  std::vector<std::string> ignored;
  Options options(
      "generate", "MODEL (--prompt TEXT | --chat) [OPTIONS]",
      "Prints the continuation of a text on stdout, and the rates on stderr. MODEL is a run directory, a\n"
      "checkpoint file or a Hugging Face directory. Sampling follows its generation_config.json unless\n"
      "the options say otherwise, and is greedy if neither says anything.");
  auto add = options.add();
  add("prompt", optional_value(given.prompt, "TEXT"), "the text to continue");
  add("prompt-file", optional_value(given.prompt_file, "FILE"), "the same, from a file or /dev/stdin");
  add("prompts", optional_value(given.prompts, "FILE"),
      R"(JSON Lines, as in {"prompt": "..."}; prints a line of JSON for each, in their order)");
  add("chat", po::bool_switch(&given.chat),
      "a prompt is a user's message; print the assistant's reply. Without one, chat on the standard input");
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
  options.add_precision(given.precision);
  options.describe_gpu();

  const auto operands = options.parse(invocation);
  if (!operands) return std::nullopt;
  if (operands->size() != 1) {
    options.refuse(operands->empty() ? "no model given"
                                     : "give one model, and the text as --prompt 'TEXT IN QUOTES'");
  }
  given.chat = given.chat || given.system;
  const int sources =
      int{given.prompt.has_value()} + int{given.prompt_file.has_value()} + int{given.prompts.has_value()};
  if (sources > 1 || (sources == 0 && !given.chat))
    options.refuse("give one of --prompt, --prompt-file and --prompts, or --chat alone");
  if (seed < 0) options.refuse(fmt::format("--seed is {}; use 0 or more", seed));
  if (given.batch < 1 || given.batch > kLargestBatch) {
    options.refuse(fmt::format("--batch is {}; use 1 to {}", given.batch, kLargestBatch));
  }
  given.model = operands->front();
  given.seed = seed;
  for (const std::string& list : ignored) {
    std::set<std::string> keys;
    given.ignored_keys.merge(boost::split(keys, list, boost::is_any_of(",")));
  }
  return given;
}

std::vector<infer::Request> requests_for(const GenerateOptions& options,
                                         const interchange::SavedModel& model) {
  const infer::Prompting prompting = prompting_for(options, model);
  if (options.prompts) return infer::read_requests(prompting, *options.prompts);
  return {infer::request_for(
      prompting, options.prompt_file ? infer::read_prompt(*options.prompt_file) : options.prompt.value())};
}

}  // namespace lockstep::app
