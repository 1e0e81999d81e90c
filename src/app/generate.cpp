#include <fmt/core.h>

#include <cerrno>
#include <cstdio>
#include <functional>
#include <system_error>

#include "app/commands.hpp"
#include "app/generate_options.hpp"
#include "comm/transport.hpp"
#include "core/error.hpp"
#include "core/quantity.hpp"
#include "core/stopwatch.hpp"
#include "infer/batcher.hpp"
#include "infer/plan.hpp"
#include "infer/prompts.hpp"
#include "infer/weights.hpp"
#include "interchange/saved_model.hpp"
#include "ops/gpu.hpp"
#include "plan/fit.hpp"
#include "plan/machine.hpp"

namespace lockstep::app {
namespace {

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

void print_replies(const GenerateOptions& options, const interchange::SavedModel& model,
                   std::span<const infer::Request> requests, infer::Decoder& decoder, const Log& log) {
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

// The most slots that every rank has the memory for.
Index slots_that_fit(const comm::Communicator& ranks, const plan::Machine& machine,
                     const std::function<infer::Plan(std::optional<Index> available)>& plan_within) {
  constexpr std::string_view kAwaited = "the others to check their memory";
  const plan::MemoryBudget budget = machine.memory_budget();
  Index slots = 0;
  ranks.agree(kAwaited, [&] {
    slots = plan_within(budget.available ? std::optional(*budget.available / budget.sharers.size())
                                         : std::nullopt)
                .capacity.slots;
  });
  return -ranks.max(-slots, kAwaited);
}

// Each rank has a part of every layer. Only rank 0 reads the prompts, which may come from its standard input.
void answer(const comm::Communicator& ranks, ops::Target target, const GenerateOptions& options,
            const interchange::SavedModel& model, const Stopwatch& loading, const Log& log) {
  constexpr std::string_view kAwaitedPrompts = "rank 0 to read the prompts";
  std::vector<infer::Request> requests;
  ranks.on_root(kAwaitedPrompts, [&] { requests = requests_for(options, model); });
  infer::Capacity capacity = infer::capacity_for(model.settings(), requests, options.batch);
  ranks.broadcast(std::as_writable_bytes(std::span(&capacity, 1)), 0, kAwaitedPrompts);

  const Precision precision = options.precision.value_or(model.precision);
  const plan::Machine machine(ranks, target, "auto", precision);
  const auto plan_for = [&](const comm::Topology& topology, std::optional<Index> available) {
    return infer::make_plan(model.settings(), precision, capacity, available, {ranks.rank(), topology},
                            target);
  };
  const auto shared_memory = [&](const comm::Topology& topology) {
    return comm::MessageMemory{.own = infer::Decoder::shared_bytes(plan_for(topology, {}).model, capacity)};
  };
  const comm::Topology topology = plan::share_if_room(
      ranks, target, shared_memory, [&](const std::string& note) { log.warning("{}", note); });
  const Index slots = slots_that_fit(ranks, machine, std::bind_front(plan_for, topology));
  if (slots < capacity.slots) log.warning("there is memory for a batch of {} only", slots);
  capacity.slots = slots;
  const infer::Plan plan = plan_for(topology, {});

  const comm::MessageMemory shared = shared_memory(topology);
  comm::Transport transport(ranks, topology, shared, machine.kernels());
  const infer::Team team{ranks, transport.collectives(ranks),
                         transport.allocate("infer::decoder", shared.own)};
  std::optional<infer::Weights> weights;
  ranks.agree("the others to read their weights", [&] {
    weights.emplace(plan.model.parameters, precision,
                    [&](const model::Parameter& parameter, Range elements, std::byte* to) {
                      model.read_held(parameter, elements, precision, to);
                    });
  });
  infer::Decoder decoder(plan.model, machine.kernels(), weights.value().tensors(), capacity, &team);
  if (!ranks.is_root()) return decoder.follow();

  fmt::print(stderr, "Loaded {} of {} weights in {}; {} in all, on {}{}.\n", format_bytes(plan.weight_bytes),
             name_of(precision), format_duration(loading.seconds()), format_bytes(plan.bytes),
             ops::gpu() ? machine.device_name() : counted(ops::thread_count(), "thread"),
             ranks.size() > 1 ? fmt::format(" of the first of {} ranks", ranks.size()) : "");
  print_replies(options, model, requests, decoder, log);
  decoder.dismiss();
}

}  // namespace

void generate(const Invocation& invocation) {
  const std::optional<GenerateOptions> options = read_generate_options(invocation);
  if (!options) return;
  const comm::Communicator& ranks = invocation.ranks;
  const Log& log = invocation.log;
  const Stopwatch loading;
  const interchange::SavedModel model = interchange::open_model(ranks, options->model);
  if (model.settings().family->data == model::DataKind::images) {
    throw InputError(
        fmt::format("{} classifies images, and writes no text; `lockstep eval` runs it", options->model));
  }
  const Index most = infer::most_ranks(model.settings());
  if (ranks.size() <= most) return answer(ranks, invocation.target, *options, model, loading, log);

  log.warning(
      "this model splits among {} at most, so only rank 0 generates; start fewer ranks, with more threads "
      "each",
      counted(most, "rank"));
  ranks.on_root("rank 0 to generate", [&] {
    answer(comm::Communicator::self(), invocation.target, *options, model, loading, log);
  });
}

}  // namespace lockstep::app
