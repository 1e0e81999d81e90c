#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "app/commands.hpp"
#include "app/generate_options.hpp"
#include "core/error.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"
#include "infer/batcher.hpp"
#include "infer/plan.hpp"
#include "infer/prompts.hpp"
#include "infer/weights.hpp"
#include "interchange/saved_model.hpp"
#include "ops/gpu.hpp"
#include "train/machine.hpp"

namespace lockstep::app {
namespace {

// What the command line leaves open is as the model's authors want it.
infer::Request defaults_for(const GenerateOptions& options, const interchange::SavedModel& model) {
  const interchange::Generation& advised = model.generation;
  infer::Request request{.tokens = options.tokens, .stop_texts = options.stop_texts};
  infer::Sampling& sampling = request.sampling;
  const bool samples = advised.samples || options.top_k || options.top_p;
  sampling.temperature = options.temperature.value_or(samples ? advised.temperature.value_or(1) : 0);
  sampling.top_k = options.top_k.value_or(advised.top_k.value_or(0));
  sampling.top_p = options.top_p.value_or(advised.top_p.value_or(1));
  sampling.repetition_penalty = options.repetition_penalty.value_or(advised.repetition_penalty.value_or(1));
  sampling.seed = options.seed;
  try {
    infer::check_settings(request);
  } catch (const SettingError& error) {
    std::string option = error.key();
    std::ranges::replace(option, '_', '-');
    throw InputError(fmt::format("--{} {}", option, error.problem()));
  }

  if (!options.ignore_eos) {
    request.stop_ids = model.tokenizer->stop_tokens();
    request.stop_ids.insert(request.stop_ids.end(), advised.stop_ids.begin(), advised.stop_ids.end());
  }
  for (const std::int32_t id : options.stop_ids) {
    if (id < 0 || id >= model.settings().vocabulary) {
      throw InputError(fmt::format("--stop-id is {}; use 0 to {}", id, model.settings().vocabulary - 1));
    }
    request.stop_ids.push_back(id);
  }
  return request;
}

std::vector<infer::Request> requests_for(const GenerateOptions& options, const interchange::SavedModel& model,
                                         const Log& log) {
  if (!model.tokenizer) {
    throw InputError(fmt::format(
        "{} has no tokenizer, so it cannot read or write text; copy a tokenizer.json into its Hugging Face "
        "directory, which `lockstep export` makes from a run",
        options.model));
  }
  if (options.chat && !model.tokenizer->has_chat_template()) {
    throw InputError(fmt::format("{} has no chat template; leave --chat and --system out", options.model));
  }
  const infer::Prompting prompting{.tokenizer = *model.tokenizer,
                                   .vocabulary = model.settings().vocabulary,
                                   .context = model.settings().max_positions,
                                   .chat = options.chat,
                                   .system = options.system,
                                   .defaults = defaults_for(options, model)};
  if (options.prompts) return infer::read_requests(prompting, *options.prompts, log);
  return {infer::request_for(
      prompting, options.prompt_file ? infer::read_prompt(*options.prompt_file) : options.prompt.value())};
}

// Unlike a log, this is the result: failing to write it fails the command.
void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write the output");
  }
}

std::string describe(const infer::Rate& rate) {
  if (rate.tokens == 0) return "0 tokens";
  return fmt::format("{} at {:.1f} tokens/s", counted(rate.tokens, "token"), rate.tokens / rate.seconds);
}

void answer(const GenerateOptions& options, const Log& log) {
  const Stopwatch loading;
  const comm::Communicator alone = comm::Communicator::self();
  const interchange::SavedModel model = interchange::open_model(alone, options.model, log);
  const std::vector<infer::Request> requests = requests_for(options, model, log);
  const Precision precision = options.precision.value_or(model.precision);
  const train::Machine machine(alone, "auto", precision);
  const infer::Plan plan =
      infer::make_plan(model.settings(), precision, requests, options.batch, machine.room().available);
  if (plan.capacity.slots < std::min(options.batch, std::ssize(requests))) {
    log.warning("there is memory for a batch of {} only", plan.capacity.slots);
  }

  const infer::Weights weights(plan.model.parameters, precision,
                               [&](const model::Parameter& parameter, Range elements, std::byte* to) {
                                 model.read(parameter.name, elements, precision, to);
                               });
  infer::Decoder decoder(plan.model, machine.kernels(), weights.tensors(), plan.capacity);
  fmt::print(stderr, "Loaded {} of {} weights in {}; {} in all, on {}.\n", format_bytes(plan.weight_bytes),
             name_of(precision), format_duration(loading.seconds()), format_bytes(plan.bytes),
             ops::gpu() ? machine.device_name() : counted(ops::thread_count(), "thread"));

  const bool as_json = options.json || options.prompts;
  Index cut_short = 0;
  infer::Listener listener;
  if (!as_json) listener.on_text = print;
  listener.on_reply = [&](const infer::Request& request, const infer::Reply& reply) {
    if (reply.ending == infer::Ending::context) ++cut_short;
    if (as_json) print(infer::reply_line(request, reply) + '\n');
    // A terminal needs the line to end, but that is no part of the text.
    if (!as_json && !reply.text.empty() && !reply.text.ends_with('\n')) std::fputc('\n', stderr);
  };
  const infer::Rates rates = infer::generate(decoder, *model.tokenizer, requests, listener);
  if (cut_short > 0) {
    log.warning("{} reached the end of the model's context of {}", counted(cut_short, "text"),
                counted(model.settings().max_positions, "token"));
  }
  fmt::print(stderr, "Prompt: {}. Decode: {}.\n", describe(rates.prompt), describe(rates.decode));
}

}  // namespace

void generate(const Invocation& invocation) {
  const std::optional<GenerateOptions> options = read_generate_options(invocation);
  if (!options) return;
  const comm::Communicator& ranks = invocation.ranks;
  if (ranks.size() > 1) invocation.log.warning("only rank 0 generates; start one rank with all the cores");
  ranks.agree("rank 0 to generate", [&] {
    if (ranks.is_root()) answer(*options, invocation.log);
  });
}

}  // namespace lockstep::app
