#include "model/layers/router.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep::model {
namespace {

// Decoding reads no idle expert. A GPU's library makes a plan for each shape of product, so there should be
// few.
Index grain_of_rows(const Layout& layout) {
  if (layout.only_decodes) return 0;
  return layout.target == ops::Target::cpu ? 1 : 64;
}

// It is small, and a slight error in it changes the choices: no adapter, and never quantised.
Linear router_linear(Builder builder, const std::string& name) {
  const Settings& settings = builder.settings;
  builder.is_in_block = false;
  const ParameterId weight = builder.model.parameters.count();
  Linear linear(builder, name, settings.hidden, settings.experts.count, static_cast<float>(settings.init_std),
                settings.experts.has_router_bias);
  builder.model.parameters[weight].coarsest.reset();
  return linear;
}

template <class T>
Matrix<T> matrix_of(Vector<T> values, Index cols) {
  return {values.data, values.size / cols, cols, cols};
}

}  // namespace

Router::Router(const Builder& builder, const std::string& name, Index layer)
    : settings_(builder.settings.experts),
      layer_(layer),
      grain_(grain_of_rows(builder.layout)),
      share_of_losses_(1 / static_cast<float>(builder.settings.sparse_layers())),
      linear_(router_linear(builder, name)) {
  if (!settings_.has_balance_bias) return;
  balance_ = builder.model.parameters.add(name + ".balance", {settings_.count}, {});
  builder.model.parameters[*balance_].optimizer_group = OptimizerGroup::balance;
}

Index Router::most_rows(Index tokens, Index experts) const {
  return std::min(tokens * settings_.per_token + experts * grain_, tokens * experts);
}

Router::Buffers Router::buffers(Arenas& memory) const {
  auto& [saved, scratch] = memory;
  const Index tokens = saved.shape().tokens();
  const Index chunks = ceil_div(tokens, ops::Routing::kChunk);
  const Index experts = settings_.count;
  const Index choices = settings_.per_token;
  const Tensor logits =
      dense_tensor(row_of(saved.floats(tokens * experts)).data, Precision::fp32, tokens, experts);
  return {logits,
          scratch.per_token(experts),
          matrix_of(scratch.floats(tokens * choices), choices),
          {.logits = logits.as<float>(),
           .sigmoid = settings_.scores == RouterScores::sigmoid,
           .normalises = settings_.normalises,
           .sequence = saved.shape().sequence,
           .grain = grain_,
           .dispatch = {matrix_of(scratch.integers(tokens * choices), choices),
                        matrix_of(scratch.floats(tokens * choices), choices),
                        scratch.integers(most_rows(tokens, experts))},
           .ends = scratch.integers(saved.shape().samples),
           .chosen = matrix_of(scratch.integers(tokens * choices), choices),
           .shares = matrix_of(scratch.floats(tokens * (experts + 1)), experts + 1),
           .counts = matrix_of(scratch.integers((chunks + 1) * experts), experts),
           .sums = matrix_of(scratch.floats(chunks * (experts + 2)), experts + 2)}};
}

ops::Routing Router::routing(const Pass& pass, const Buffers& own) const {
  ops::Routing routing = own.routing;
  routing.bias = if_present(pass.weights, balance_);
  // Where samples branch, a target's place says nothing about its token's.
  if (!pass.batch.by_target) routing.target_of_token = pass.batch[Field::target_of_token];
  return routing;
}

ExpertRows Router::choose(const Pass& pass, const Buffers& own, Vector<float> load) const {
  ops::Routing operands = routing(pass, own);
  operands.load = load;
  std::array<std::int32_t, ops::kMostExperts> counts;
  pass.kernels.route(operands, counts.data());
  ExpertRows rows;
  for (Index expert = 0; expert < settings_.count; ++expert)
    rows.add(expert, ops::rows_of_expert(counts[expert], grain_, own.logits.rows));
  return rows;
}

ExpertRows Router::forward(const Pass& pass, ConstTensor x, const Buffers& own) const {
  linear_.forward(pass, x, own.logits);
  const Matrix<float> loads = pass.batch.loads;
  return choose(pass, own, loads.empty() ? Vector<float>{} : Vector<float>{loads.row(layer_), loads.cols});
}

void Router::backward(const Pass& pass, const Buffers& own) const {
  const MicroBatch& batch = pass.batch;
  const bool pools = settings_.balance_over == BalanceOver::model || batch.loads.empty();
  // A micro-batch's losses count as often as its targets do.
  const float d_losses = share_of_losses_ * batch.loss_gradient * static_cast<float>(batch.terms());
  // A power of two, so that counts add up exactly. It follows the loss scale, and stays within fp16.
  const float count_scale =
      math::exp2(std::logb(batch.loss_gradient / static_cast<float>(settings_.count)) - 6);
  pass.kernels.route_backward(routing(pass, own),
                              {.d_log_weights = own.d_log_weights,
                               .loads = pools ? batch.loads : batch.loads.slice_rows({layer_, layer_ + 1}),
                               .own_load = pools ? layer_ : 0,
                               .d_balance_loss = d_losses * static_cast<float>(settings_.balance_loss),
                               .d_z_loss = d_losses * static_cast<float>(settings_.z_loss),
                               .d_logits = own.d_logits,
                               .d_bias = if_present(pass.gradients, balance_),
                               .count_scale = count_scale});
}

}  // namespace lockstep::model
