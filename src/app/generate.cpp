#include <fmt/core.h>

#include <cstdio>
#include <map>

#include "app/commands.hpp"
#include "app/generate_chat.hpp"
#include "app/generate_file.hpp"
#include "app/generate_output.hpp"
#include "app/generate_replica.hpp"
#include "core/error.hpp"
#include "core/quantity.hpp"
#include "infer/reply_line.hpp"

namespace lockstep::app {
namespace {

void print_replies(const GenerateJob& job, const infer::Prompting& prompting, infer::Request request,
                   infer::Decoder& decoder) {
  const bool as_json = job.options.json;
  const Index samples = prompting.samples.value_or(1);
  infer::Tally tally;
  infer::Batcher batcher(decoder, prompting.tokenizer, tally.rates, as_json ? nullptr : print_result);
  std::map<Index, std::string> lines;  // that wait for those before them
  for (Index printed = 0; printed < samples;) {
    for (; request.sample < samples && batcher.unfinished() < decoder.capacity().slots; ++request.sample)
      batcher.add(request.sample, request);
    for (const auto& [sample, asked, reply] : batcher.step()) {
      if (reply.ending == infer::Ending::context) ++tally.cut_short;
      lines[sample] = as_json ? infer::reply_line(prompting, asked, reply) : "";
      // A terminal needs the line to end, but that is no part of the text.
      if (!as_json && !reply.text.empty() && !reply.text.ends_with('\n')) std::fputc('\n', stderr);
    }
    for (; const auto line = lines.extract(printed); ++printed) print_result(line.mapped());
  }
  print_tally(tally, prompting.context, job.log);
}

// Only rank 0 reads the prompt, which may come from its standard input.
void answer_prompt(const GenerateJob& job, const infer::Prompting& prompting) {
  constexpr std::string_view kAwaited = "rank 0 to read the prompt";
  const GenerateOptions& options = job.options;
  infer::Request request;
  infer::Demand demand;
  job.ranks.on_root(kAwaited, [&] {
    request = infer::request_for(
        prompting, options.prompt_file ? infer::read_prompt(*options.prompt_file) : options.prompt.value());
    demand.add(request, prompting.samples.value_or(1), prompting.context);
  });
  job.ranks.broadcast(std::as_writable_bytes(std::span(&demand, 1)), 0, kAwaited);
  const Replica replica(job, /*teams=*/1, infer::capacity_for(job.model.settings(), demand, options.batch));
  const std::unique_ptr<infer::Decoder> decoder = replica.make_decoder(replica.capacity().positions);
  if (!job.ranks.is_root()) return decoder->follow();
  print_replies(job, prompting, std::move(request), *decoder);
  decoder->dismiss();
}

void answer(const comm::Communicator& ranks, const Invocation& invocation, const GenerateOptions& options,
            const interchange::SavedModel& model, const Stopwatch& loading) {
  std::optional<infer::Prompting> prompting;
  ranks.agree("the others to read their options", [&] { prompting.emplace(prompting_for(options, model)); });
  const Precision precision = options.precision.value_or(model.precision);
  const plan::Machine machine(ranks, invocation.target, "auto", precision);
  const GenerateJob job{ranks, invocation.log, options, model, precision, machine, loading};
  if (options.prompts) return answer_file(job, std::move(prompting.value()));
  if (options.has_prompts()) return answer_prompt(job, prompting.value());
  chat(job, std::move(prompting.value()));
}

}  // namespace

void generate(const Invocation& invocation) {
  const std::optional<GenerateOptions> options = read_generate_options(invocation);
  if (!options) return;
  const comm::Communicator& ranks = invocation.ranks;
  const Stopwatch loading;
  interchange::SavedModel model = interchange::open_model(ranks, options->model);
  model.hold_weights_in(options->weights);
  if (model.settings().family->data == model::DataKind::images) {
    throw InputError(
        fmt::format("{} classifies images, and writes no text; `lockstep eval` runs it", options->model));
  }
  const Index most = infer::most_ranks(model.settings());
  if (options->prompts || ranks.size() <= most) return answer(ranks, invocation, *options, model, loading);

  invocation.log.warning(
      "this model splits among {} at most, so only rank 0 generates; start fewer ranks, with more threads "
      "each",
      counted(most, "rank"));
  ranks.on_root("rank 0 to generate",
                [&] { answer(comm::Communicator::self(), invocation, *options, model, loading); });
}

}  // namespace lockstep::app
