// The keys of a mixture of experts.
#include <algorithm>

#include "core/error.hpp"
#include "input/sections.hpp"
#include "ops/routing.hpp"

namespace lockstep::input {
namespace {

Scope with_experts(const Targets& targets) {
  return {"models with experts", [&targets] { return targets.job.model.experts.count > 0; }, "model.experts"};
}

}  // namespace

std::vector<Key> expert_keys(Targets& targets) {
  using enum OnResume;
  model::Settings& model = targets.job.model;
  model::ExpertSettings& experts = model.experts;

  // clang-format off
  return only_for(with_experts(targets), {
    {"model.experts", count(experts.count, 0, ops::kMostExperts), is("0"), fixed,
     "The feed-forward layers of a block, among which a router chooses for each token; 0: one, without a router.",
     {}, texts(targets)},
    {"model.experts_per_token", count(experts.per_token, 1, ops::kMostExperts),
     follows("2", [&] { return std::min<Index>(experts.count, 2); }), guarded,
     "How many it chooses."},
    {"model.expert_hidden", count(experts.hidden, 1, kMostFfnHidden),
     follows("model.ffn_hidden", [&] { return model.ffn_hidden; }), fixed,
     "Width of an expert."},
    {"model.expert_layers", layer_pattern(experts.layers, model.layers), is("1"), fixed,
     "Which layers have experts: 0,1 is every second one. The others are dense, of width model.ffn_hidden."},
    {"model.router", choice(experts.scores, {"softmax", "sigmoid"}), is("softmax"), guarded,
     "What turns the router's logits into scores. The chosen experts' scores are their weights."},
    {"model.router_normalises", flag(experts.normalises),
     follows("true, unless a token has one expert", [&] { return experts.per_token > 1; }), guarded,
     "Whether a token's weights are divided by their sum."},
    {"model.router_bias", flag(experts.has_router_bias), is("false"), fixed,
     "Whether the router's logits have a learned bias."},
    {"model.balance_bias", flag(experts.has_balance_bias), is("false"), fixed,
     "Balances the load as DeepSeek-V3 does: each expert has a bias that counts for the choice, but not for the weight."},
  });
  // clang-format on
}

std::vector<Key> balance_keys(Targets& targets) {
  using enum OnResume;
  Job& job = targets.job;
  model::ExpertSettings& experts = job.model.experts;
  const auto usual_loss = [&] { return job.starts_from_weights() || experts.has_balance_bias ? 0 : 0.01; };

  // clang-format off
  return only_for(with_experts(targets), {
    {"train.balance_loss", real(experts.balance_loss, 0, 1e4),
     follows("0.01, or 0 with model.from's weights or model.balance_bias", usual_loss), guarded,
     "The factor on the loss that evens out the experts' load, as transformers' router_aux_loss_coef."},
    {"train.balance_over", choice(experts.balance_over, {"layer", "model"}), is("layer"), guarded,
     "Whether that loss counts each layer's load on its own, or pools all layers' as transformers does."},
    {"train.balance_rate", real(job.optimizer.balance_rate, 0, 1), is("0.001"), guarded,
     "By how much each step lowers the bias of an expert that had more tokens than the mean, and raises the others'.",
     {}, {"models with a balancing bias", [&] { return experts.has_balance_bias; }, "model.balance_bias"}},
    {"train.router_z_loss", real(experts.z_loss, 0, 1e4), is("0"), guarded,
     "The factor on the mean square of the routers' log-sum-exp, which keeps their logits small. 0.001 is usual."},
  });
  // clang-format on
}

void check_experts(const Job& job) {
  const model::ExpertSettings& experts = job.model.experts;
  if (experts.count == 0) return;
  if (experts.per_token > experts.count) {
    throw SettingError("model.experts_per_token",
                       fmt::format("is more than model.experts = {0}; use at most {0}", experts.count));
  }
  if (job.model.sparse_layers() == 0)
    throw SettingError("model.expert_layers", "gives no layer experts; use a 1, or model.experts = 0");
  if (experts.balance_over == model::BalanceOver::model && experts.balance_loss > 0 &&
      job.parallel.pipeline > 1) {
    throw SettingError(
        "train.balance_over",
        "needs all layers' loads, which no stage of a pipeline has; use layer, or parallel.pipeline = 1");
  }
  if (experts.has_balance_bias && job.optimizer.freeze_step)
    throw SettingError("model.balance_bias", "needs exact counts, which 1-bit Adam does not send; use adamw");
}

}  // namespace lockstep::input
