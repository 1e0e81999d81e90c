#include "infer/plan.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "infer/weights.hpp"
#include "model/family.hpp"
#include "model/freezing.hpp"

namespace lockstep::infer {
namespace {

// A longer prompt goes in several passes. By this length, fetching the weights is a small part of one.
constexpr Index kTokensPerPass = 512;

const char* remedy_for_weights(Precision precision, std::optional<Precision> quantised) {
  if (quantised == Precision::q4_0) return "use ranks on more nodes or GPUs";
  if (quantised) return "use --weights q4_0, or ranks on more nodes or GPUs";
  if (precision == Precision::fp32)
    return "use --precision bf16, --weights q8_0, or ranks on more nodes or GPUs";
  return "use --weights q8_0, or ranks on more nodes or GPUs";
}

}  // namespace

void Demand::add(const Request& request, Index samples, Index context) {
  requests += samples;
  prompt_tokens += std::ssize(request.prompt);
  positions = std::max(positions, request.positions(context));
}

Capacity capacity_for(const model::Settings& settings, const Demand& demand, Index batch) {
  const Index slots = std::clamp<Index>(demand.requests, 1, batch);
  return {.tokens = std::max(std::min(demand.prompt_tokens, kTokensPerPass), slots),
          .slots = slots,
          .positions = demand.positions,
          .vocabulary = settings.vocabulary,
          .window = settings.window,
          .longest_short = settings.rotates_by_length() ? settings.rotary_original_positions : 0,
          .is_dynamic = settings.rotary_scaling == model::RotaryScaling::dynamic,
          .is_recurrent = settings.delta.is_used()};
}

Capacity capacity_for_chat(const model::Settings& settings) {
  return capacity_for(settings, {1, settings.max_positions, settings.max_positions}, /*batch=*/1);
}

Index most_ranks(const model::Settings& settings) {
  return model::make_model(settings, {.only_decodes = true}).tensor_limit.most;
}

Plan make_plan(model::Settings settings, Precision precision, const Capacity& capacity,
               std::optional<Index> available, const comm::ProcessGroup& team, ops::Target target) {
  settings.sequence = capacity.tokens;
  Plan plan{
      model::make_model(
          settings, {.precision = precision, .tensor_ranks = team, .only_decodes = true, .target = target}),
      capacity};
  for (model::ParameterId id = 0; id < plan.model.parameters.count(); ++id)
    plan.model.parameters[id].trained = false;
  model::quantise_frozen(plan.model.parameters, settings.frozen_weights);
  plan.weight_bytes = Weights::bytes(plan.model.parameters, precision);
  for (; plan.capacity.slots > 0; --plan.capacity.slots) {
    plan.bytes = plan.weight_bytes + Decoder::bytes(plan.model, plan.capacity);
    if (plan.bytes <= available.value_or(plan.bytes)) return plan;
  }
  const Index limit = available.value_or(0);
  const char* const remedy = plan.weight_bytes > limit
                                 ? remedy_for_weights(precision, settings.frozen_weights)
                                 : "lower --tokens, or shorten the prompt";
  throw InputError(
      fmt::format("the weights need {} and a sequence of {} needs {}, where {} is available{}; {}",
                  format_bytes(plan.weight_bytes), counted(capacity.positions, "token"),
                  format_bytes(plan.bytes - plan.weight_bytes), format_bytes(limit),
                  team.ranks() > 1 ? " to each rank" : "", remedy));
}

}  // namespace lockstep::infer
