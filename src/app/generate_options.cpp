#include "app/generate_options.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/split.hpp>

#include "app/options.hpp"
#include "core/error.hpp"
#include "infer/prompts.hpp"
#include "input/text.hpp"
#include "input/values.hpp"
#include "interchange/advice.hpp"
#include "records/names.hpp"

namespace lockstep::app {
namespace {

namespace po = boost::program_options;

constexpr Index kLargestBatch = 1024;
constexpr Index kMostSamples = 1'000'000;
constexpr Index kMostLogprobs = 1024;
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

// One of ours that is misspelt or has no place in this line, or one that other programs read.
bool seems_a_setting(const std::string& key) {
  constexpr auto kOurs = std::to_array<std::string_view>(
      {"tokens", "temperature", "top_k", "top_p", "repetition_penalty", "seed", "stop"});
  constexpr auto kOthers = std::to_array<std::string_view>({"system",
                                                            "system_prompt",
                                                            "history",
                                                            "tools",
                                                            "documents",
                                                            "chat_template_kwargs",
                                                            "samples",
                                                            "logprobs",
                                                            "ignore_eos",
                                                            "stop_id",
                                                            "stop_ids",
                                                            "n",
                                                            "best_of",
                                                            "temp",
                                                            "max_tokens",
                                                            "max_completion_tokens",
                                                            "max_output_tokens",
                                                            "min_tokens",
                                                            "n_predict",
                                                            "stop_sequences",
                                                            "stop_token_ids",
                                                            "top_logprobs",
                                                            "logit_bias",
                                                            "presence_penalty",
                                                            "frequency_penalty",
                                                            "repeat_penalty",
                                                            "response_format",
                                                            "tool_choice",
                                                            "sampling_params",
                                                            "generation_config"});
  constexpr std::size_t kLongest = 64;
  if (key.size() > kLongest) return false;
  std::string name = input::folded(input::trim(key));
  std::ranges::replace(name, ' ', '_');
  const auto is_slip_for = [&](std::string_view ours) {
    const bool is_swap = std::ranges::is_permutation(name, ours);
    return input::edit_distance(name, ours) <= (is_swap || ours.size() > 10 ? 2U : 1U);
  };
  return std::ranges::count(kOthers, name) > 0 || interchange::is_generation_key(name) ||
         std::ranges::any_of(kOurs, is_slip_for);
}

records::Columns columns_for(const GenerateOptions& options) {
  using records::Field;
  records::Columns columns;
  for (const std::string& pairs : options.columns) columns.map(pairs);
  for (const std::string& column : columns.expected()) {
    const auto is_it = [&](Field field) {
      return columns.match(field, column) == records::Columns::Match::mapped;
    };
    if (std::ranges::any_of(std::array{Field::prompt, Field::messages, Field::role, Field::content}, is_it))
      continue;
    throw InputError(
        fmt::format("--columns: generate cannot read {} so; map only prompt, messages, role and content",
                    records::in_quotes(column)));
  }
  return columns;
}

std::set<std::string> keys_in(const std::vector<std::string>& lists) {
  std::set<std::string> all;
  for (const std::string& list : lists) {
    std::set<std::string> keys;
    all.merge(boost::split(keys, list, boost::is_any_of(",")));
  }
  return all;
}

void check_combination(const GenerateOptions& given, const Options& options) {
  const int sources =
      int{given.prompt.has_value()} + int{given.prompt_file.has_value()} + int{given.prompts.has_value()};
  if (sources > 1 || (sources == 0 && !given.chat))
    options.refuse("give one of --prompt, --prompt-file and --prompts, or --chat alone");
  for (const auto& [name, is_given] : {std::pair{"output", given.output.has_value()},
                                       {"keep-key", !given.kept_keys.empty()},
                                       {"columns", !given.columns.empty()},
                                       {"encoding", !given.encoding.empty()},
                                       {"tensor-parallel", given.tensor_parallel.has_value()}}) {
    if (is_given && !given.prompts) options.refuse(fmt::format("--{} needs --prompts", name));
  }
  if (given.samples && sources == 0) options.refuse("--samples needs a prompt, or --prompts");
  if (given.walltime && !given.output) options.refuse("--walltime needs --output, from which a job resumes");
  if (!given.output) return;
  const records::FileName name = records::parse_name(*given.output);
  using enum records::Container;
  if (given.output->empty() || name.is_compressed ||
      std::ranges::count(std::array{csv, tsv, parquet, arrow}, name.container) > 0)
    options.refuse(
        fmt::format("--output is `{}`; it gets plain JSON Lines, so name it NAME.jsonl", *given.output));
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
  const bool samples =
      advice.samples || options.temperature || options.top_k || options.top_p || options.samples > 1;

  infer::Request request = advice.request;
  request.tokens = options.tokens.value_or(is_limited ? request.tokens : kUsualTokens);
  request.sampling.temperature = samples ? sampling_temperature : 0;
  request.sampling.top_k = options.top_k.value_or(request.sampling.top_k);
  request.sampling.top_p = options.top_p.value_or(request.sampling.top_p);
  request.sampling.seed = options.seed;
  request.repetition_penalty = options.repetition_penalty.value_or(request.repetition_penalty);
  request.stop_ids = stop_ids_for(options, model);
  request.stop_texts = options.stop_texts;
  request.logprobs = options.logprobs;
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
          .samples = options.samples,
          .ignored = options.ignored_keys,
          .kept = options.kept_keys,
          .columns = columns_for(options),
          .seems_a_setting = seems_a_setting};
}

std::optional<GenerateOptions> read_generate_options(const Invocation& invocation) {
  GenerateOptions given;
  Index seed = 0;
  std::vector<std::string> ignored, kept;
  std::optional<std::string> walltime;
  Options options(
      "generate", "MODEL (--prompt TEXT | --prompts FILE | --chat) [OPTIONS]",
      "Prints the continuation of a text on stdout, and the rates on stderr. MODEL is a run directory, a\n"
      "checkpoint file or a Hugging Face directory. Sampling follows its generation_config.json unless\n"
      "the options say otherwise, and is greedy if neither says anything.");
  auto add = options.add();
  add("prompt", optional_value(given.prompt, "TEXT"), "the text to continue");
  add("prompt-file", optional_value(given.prompt_file, "FILE"), "the same, from a file or /dev/stdin");
  add("prompts", optional_value(given.prompts, "FILE"),
      R"(JSON Lines, as in {"prompt": "..."}, or Parquet or CSV; prints a line of JSON for each, in their order)");
  add("output", optional_value(given.output, "FILE"),
      "write those lines here; the job then pauses in time, and the same command resumes it");
  add("walltime", optional_value(walltime, "TIME"),
      "pause before this, as in 90m; by default what the scheduler says");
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
  add("samples", optional_value(given.samples, "N"), "replies to each prompt, as a line of JSON each");
  add("logprobs", optional_value(given.logprobs, "N"),
      "add each token's log-probability to the JSON, and those of the N likeliest in its place");
  add("stop", po::value(&given.stop_texts)->value_name("TEXT"), "end before this text; may be repeated");
  add("stop-id", po::value(&given.stop_ids)->value_name("ID"), "end before this token; may be repeated");
  add("ignore-eos", po::bool_switch(&given.ignore_eos), "go on after the model's own stop tokens");
  add("ignore-key", po::value(&ignored)->value_name("KEY,..."),
      "pass over these keys of generation_config.json and of --prompts");
  add("keep-key", po::value(&kept)->value_name("KEY,..."),
      "copy these keys of --prompts to the output, as happens to those that are no settings");
  add("columns", po::value(&given.columns)->value_name("FIELD=COLUMN,..."),
      "other names in --prompts, as in prompt=question");
  add("encoding", po::value(&given.encoding)->value_name("NAME"), "of --prompts, if it is not UTF-8");
  add("json", po::bool_switch(&given.json), "print a line of JSON, as --prompts does");
  add("batch", po::value(&given.batch)->default_value(16)->value_name("N"),
      "prompts at once; it changes the speed and the memory, never a result");
  add("tensor-parallel", optional_value(given.tensor_parallel, "N"),
      "ranks that split each layer, for --prompts; by default as few as can hold the model");
  options.add_precision(given.precision);
  options.add_weights(given.weights);
  options.describe_gpu();

  const auto operands = options.parse(invocation);
  if (!operands) return std::nullopt;
  if (operands->size() != 1) {
    options.refuse(operands->empty() ? "no model given"
                                     : "give one model, and the text as --prompt 'TEXT IN QUOTES'");
  }
  given.chat = given.chat || given.system;
  given.json = given.json || given.samples || given.logprobs;
  given.model = operands->front();
  given.seed = seed;
  given.ignored_keys = keys_in(ignored);
  given.kept_keys = keys_in(kept);
  try {
    if (walltime) given.walltime = input::parse_duration(*walltime);
  } catch (const input::BadValue& error) {
    throw InputError(fmt::format("--walltime {} {}", input::excerpt(walltime.value_or("")), error.what()));
  }
  check_combination(given, options);
  if (seed < 0) options.refuse(fmt::format("--seed is {}; use 0 or more", seed));
  const auto require = [&](const char* name, Index value, Index least, Index most) {
    if (value < least || value > most)
      options.refuse(fmt::format("--{} is {}; use {} to {}", name, value, least, most));
  };
  require("batch", given.batch, 1, kLargestBatch);
  require("samples", given.samples.value_or(1), 1, kMostSamples);
  require("logprobs", given.logprobs.value_or(0), 0, kMostLogprobs);
  return given;
}

}  // namespace lockstep::app
