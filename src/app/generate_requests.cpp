#include "app/generate_requests.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/error.hpp"
#include "infer/prompts.hpp"
#include "interchange/advice.hpp"

namespace lockstep::app {
namespace {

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

infer::Prompting prompting_for(const GenerateOptions& options, const interchange::SavedModel& model) {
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

}  // namespace

std::vector<infer::Request> requests_for(const GenerateOptions& options,
                                         const interchange::SavedModel& model) {
  if (!model.tokenizer) {
    throw InputError(fmt::format(
        "{} has no tokenizer, so it cannot read or write text; copy a tokenizer.json into its Hugging Face "
        "directory, which `lockstep export` makes from a run",
        options.model));
  }
  if (options.chat && !model.tokenizer->has_chat_template()) {
    throw InputError(fmt::format("{} has no chat template; leave --chat and --system out", options.model));
  }
  const infer::Prompting prompting = prompting_for(options, model);
  if (options.prompts) return infer::read_requests(prompting, *options.prompts);
  return {infer::request_for(
      prompting, options.prompt_file ? infer::read_prompt(*options.prompt_file) : options.prompt.value())};
}

}  // namespace lockstep::app
