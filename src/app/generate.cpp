#include <fmt/core.h>

#include <cstdio>
#include <functional>
#include <memory>

#include "app/commands.hpp"
#include "app/generate_chat.hpp"
#include "app/generate_options.hpp"
#include "app/generate_output.hpp"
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

void print_replies(const GenerateOptions& options, const interchange::SavedModel& model,
                   std::span<const infer::Request> requests, infer::Decoder& decoder, const Log& log) {
  const bool as_json = options.json || options.prompts;
  Index cut_short = 0;
  infer::Listener listener;
  if (!as_json) listener.on_text = print_result;
  listener.on_reply = [&](const infer::Request& request, const infer::Reply& reply) {
    if (reply.ending == infer::Ending::context) ++cut_short;
    if (as_json) print_result(infer::reply_line(request, reply) + '\n');
    // A terminal needs the line to end, but that is no part of the text.
    if (!as_json && !reply.text.empty() && !reply.text.ends_with('\n')) std::fputc('\n', stderr);
  };
  const infer::Rates rates = infer::generate(decoder, *model.tokenizer, requests, listener);
  if (cut_short > 0) {
    log.warning("{} reached the end of the model's context of {}", counted(cut_short, "text"),
                counted(model.settings().max_positions, "token"));
  }
  print_rates(rates);
}

using MakePlan = std::function<infer::Plan(const infer::Capacity&, std::optional<Index> available)>;

// What every rank has the memory for: fewer slots, or for a chat fewer positions.
infer::Capacity capacity_that_fits(const comm::Communicator& ranks, const plan::Machine& machine,
                                   infer::Capacity capacity, bool is_chat, const MakePlan& make_plan) {
  constexpr std::string_view kAwaited = "the others to check their memory";
  const plan::MemoryBudget budget = machine.memory_budget();
  ranks.agree(kAwaited, [&] {
    if (!budget.available) return;
    const Index available = *budget.available / std::ssize(budget.sharers);
    while (is_chat && capacity.positions >= 2 * capacity.tokens && make_plan(capacity, {}).bytes > available)
      capacity.positions /= 2;
    capacity = make_plan(capacity, available).capacity;
  });
  for (Index* size : {&capacity.slots, &capacity.positions}) *size = -ranks.max(-*size, kAwaited);
  return capacity;
}

// Each rank has a part of every layer. Only rank 0 reads the prompts, which may come from its standard input.
void answer(const comm::Communicator& ranks, ops::Target target, const GenerateOptions& options,
            const interchange::SavedModel& model, const Stopwatch& loading, const Log& log) {
  constexpr std::string_view kAwaitedPrompts = "rank 0 to read the prompts";
  std::vector<infer::Request> requests;
  std::optional<infer::Prompting> of_chat;
  if (options.has_prompts()) {
    ranks.on_root(kAwaitedPrompts, [&] { requests = requests_for(options, model); });
  } else {
    ranks.agree(kAwaitedPrompts, [&] { of_chat.emplace(prompting_for(options, model)); });
  }
  infer::Capacity wanted = of_chat ? infer::capacity_for_chat(model.settings())
                                   : infer::capacity_for(model.settings(), requests, options.batch);
  ranks.broadcast(std::as_writable_bytes(std::span(&wanted, 1)), 0, kAwaitedPrompts);

  const Precision precision = options.precision.value_or(model.precision);
  const plan::Machine machine(ranks, target, "auto", precision);
  const auto plan_for = [&](const comm::Topology& topology, const infer::Capacity& capacity,
                            std::optional<Index> available) {
    return infer::make_plan(model.settings(), precision, capacity, available, {ranks.rank(), topology},
                            target);
  };
  const auto shared_memory = [&](const comm::Topology& topology) {
    return comm::MessageMemory{
        .own = infer::Decoder::shared_bytes(plan_for(topology, wanted, {}).model, wanted)};
  };
  const comm::Topology topology = plan::share_if_room(
      ranks, target, shared_memory, [&](const std::string& note) { log.warning("{}", note); });
  const infer::Capacity capacity =
      capacity_that_fits(ranks, machine, wanted, of_chat.has_value(), std::bind_front(plan_for, topology));
  if (capacity.slots < wanted.slots) log.warning("there is memory for a batch of {} only", capacity.slots);
  if (capacity.positions < wanted.positions)
    log.warning("there is memory for a context of {} only", counted(capacity.positions, "token"));
  const infer::Plan plan = plan_for(topology, capacity, {});

  const comm::MessageMemory shared = shared_memory(topology);
  comm::Transport transport(ranks, topology, shared, machine.kernels());
  const infer::Team team{ranks, transport.collectives(ranks),
                         transport.allocate("infer::decoder", shared.own)};
  std::optional<infer::Weights> weights;
  ranks.agree("the others to read their weights", [&] {
    weights.emplace(plan.model.parameters, precision,
                    std::bind_front(&interchange::SavedModel::read_held, &model));
  });
  const auto make_decoder = [&](Index positions) {
    infer::Capacity own = capacity;
    own.positions = positions;
    return std::make_unique<infer::Decoder>(plan.model, machine.kernels(), weights.value().tensors(), own,
                                            &team);
  };
  if (ranks.is_root()) {
    fmt::print(stderr, "Loaded {} of {} weights in {}; {}{} in all, on {}{}.\n",
               format_bytes(plan.weight_bytes), name_of(precision), format_duration(loading.seconds()),
               of_chat ? "at most " : "", format_bytes(plan.bytes),
               ops::gpu() ? machine.device_name() : counted(ops::thread_count(), "thread"),
               ranks.size() > 1 ? fmt::format(" of the first of {} ranks", ranks.size()) : "");
  }
  if (of_chat) {
    of_chat->context = capacity.positions;
    return chat(ranks, options, model.settings(), std::move(*of_chat), make_decoder, log);
  }
  const std::unique_ptr<infer::Decoder> decoder = make_decoder(capacity.positions);
  if (!ranks.is_root()) return decoder->follow();
  print_replies(options, model, requests, *decoder, log);
  decoder->dismiss();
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
