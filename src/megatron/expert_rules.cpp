#include <algorithm>
#include <string>

#include "megatron/rules.hpp"

namespace lockstep::megatron {
namespace {

// Upstream's layers are counted from 1, and those that the interval divides have experts.
std::string every_nth_layer(Index interval) {
  std::string pattern;
  for (Index layer = 1; layer < interval; ++layer) pattern += "0,";
  return pattern + '1';
}

bool is_for_experts(const Item& item) {
  return item.row->treatment.kind == Treatment::Kind::honoured &&
         (item.name == "--topk" || item.name == "--expert-interval" || item.name == "--mlp-type" ||
          item.name.find("-moe-") != std::string::npos);
}

void note_other_routing(const Given& given, Index per_token, Draft& draft) {
  if (!given.is_on("--disable-moe-token-dropping"))
    draft.note("the experts drop no token, as with --disable-moe-token-dropping upstream");
  if (per_token != 2) return;
  if (!given.is_on("--disable-moe-top2-2nd-expert-sampling"))
    draft.note(
        "a token's second expert is not drawn, as with --disable-moe-top2-2nd-expert-sampling upstream");
  draft.note("the balance loss counts both of a token's experts, and upstream's only the first");
}

}  // namespace

void Rules::translate_experts() {
  const Item* experts = given.find("--num-experts");
  if (experts != nullptr &&
      std::ranges::count(experts->values, experts->values.front()) < std::ssize(experts->values))
    experts->refuse("is not supported: all layers with experts have equally many; give one number");
  if (experts == nullptr || experts->values.front() == "1") {
    for (const Item& item : given.items()) {
      if (is_for_experts(item)) draft.note("{} has no effect: --num-experts is 1", item.name);
    }
    return;
  }
  for (const Item& item : given.items()) {
    if (is_for_experts(item) && item.row->options.find('*') != std::string::npos)
      item.refuse(
          "is none of Megatron-DeepSpeed's flags for experts; remove it, or see `lockstep pretrain_gpt "
          "--help`");
  }
  if (const Item* type = given.find("--mlp-type"); type != nullptr && type->text() != "standard")
    type->refuse("is not supported: no dense layer runs beside the experts; use standard");
  draft.set("model.experts", experts->values.front(), *experts);
  draft.pass_on(given.find("--topk"), "model.experts_per_token");
  draft.pass_on(given.find("--moe-expert-parallel-size"), "parallel.expert");
  constexpr Index kMostInterval = 1024;
  if (const Item* interval = given.find("--expert-interval"))
    draft.set("model.expert_layers", every_nth_layer(interval->count_within(1, kMostInterval)), *interval);
  if (!draft.has("model.layers")) return;
  draft.otherwise("model.experts_per_token", 1);
  draft.otherwise("model.expert_layers", every_nth_layer(2));

  // Upstream adds up the layers' losses, each of which is 1 at balance.
  const model::Settings& model = draft.job().model;
  const double scale =
      static_cast<double>(model.sparse_layers()) / static_cast<double>(model.experts.per_token);
  if (const Item* factor = given.find("--moe-loss-coeff"))
    draft.set("train.balance_loss", factor->real() * scale, *factor);
  draft.otherwise("train.balance_loss", 0.1 * scale);
  note_other_routing(given, model.experts.per_token, draft);
}

}  // namespace lockstep::megatron
