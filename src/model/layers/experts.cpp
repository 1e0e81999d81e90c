#include "model/layers/experts.hpp"

#include <algorithm>
#include <functional>
#include <map>

namespace lockstep::model {
namespace {

Index multiply_adds_of_experts(const Settings& settings) {
  const ExpertSettings& experts = settings.experts;
  return (experts.count + experts.per_token * (settings.gated() ? 3 : 2) * experts.hidden) * settings.hidden;
}

// A token's copy for each of its experts.
void gather_rows(const Pass& pass, const ops::Dispatch& dispatch, ConstTensor x, Tensor rows) {
  pass.kernels.embed_forward({dispatch.token_of, x}, {}, rows);
}

}  // namespace

Experts::Experts(const Builder& builder, const std::string& name, Index layer)
    : parallel_(builder.parallel),
      inner_(parallel_.partition(builder.settings.experts.hidden)),
      hidden_(parallel_.partition(builder.settings.hidden)),
      multiply_adds_(multiply_adds_of_experts(builder.settings)),
      activation_(builder.settings.activation),
      input_(builder, name),
      router_(builder, name + ".router", layer),
      add_(builder, name) {
  const ExpertSettings& experts = builder.settings.experts;
  ParameterList& parameters = builder.model.parameters;
  std::map<std::string, ParameterId> first_named;
  for (Index number = 0; number < experts.count; ++number) {
    const std::string prefix = name + ".experts." + std::to_string(number);
    const ParameterId begin = parameters.count();
    add_expert(builder, prefix);
    for (ParameterId id = begin; id < parameters.count(); ++id) {
      const ParameterId first =
          first_named.emplace(parameters[id].name.substr(prefix.size()), id).first->second;
      parameters[id].expert = {number, first, 1.0 * experts.per_token / experts.count};
    }
  }
  builder.limit_tensor_ranks("model.expert_hidden", experts.hidden);
}

void Experts::add_expert(const Builder& builder, const std::string& name) {
  if (builder.settings.gated()) gate_.add(widening(builder, name + ".gate", inner_.width));
  up_.add(widening(builder, name + ".up", inner_.width));
  down_.add(narrowing(builder, name + ".down", inner_, builder.settings.has_mlp_biases()));
}

Experts::Buffers Experts::buffers(Arenas& memory) const {
  auto& [saved, scratch] = memory;
  const BatchShape& batch = saved.shape();
  const Index rows = router_.most_rows(batch.tokens());
  const Index inner = inner_.of(parallel_.rank()).size();
  const Index packed = std::max(rows * inner_.width, batch.tokens() * hidden_.width);
  return {scratch.per_token(hidden_.width),
          saved.tensor(rows, inner),
          gate_.empty() ? Tensor{} : saved.tensor(rows, inner),
          saved.tensor(rows, hidden_.width),
          scratch.tensor(rows, hidden_.width),
          scratch.tensor(rows, inner),
          gathers() ? scratch.tensor(rows, inner_.width) : Tensor{},
          scratch.bytes(gathers() ? packed * bytes_per_element(batch.precision) : 0),
          router_.buffers(memory),
          add_.buffers(memory)};
}

// A recomputation wants `out` too, for the gradient of the weights.
void Experts::narrow_and_combine(const Pass& pass, const ExpertRows& rows, const Buffers& own,
                                 Tensor sum) const {
  const ops::Dispatch& dispatch = own.router.routing.dispatch;
  if (gathers()) {
    const Range mine = hidden_.of(parallel_.rank());
    parallel_.gather_columns(pass, inner_, own.wide.slice_rows(rows.all()),
                             own.gathered.slice_rows(rows.all()), own.packed);
    down_.forward(pass, rows, own.gathered, own.out.slice_cols(mine));
    pass.kernels.combine_forward(dispatch, own.out.slice_cols(mine), sum.slice_cols(mine));
    return parallel_.gather_columns(pass, hidden_, sum.slice_cols(mine), sum, own.packed);
  }
  down_.forward(pass, rows, own.wide, own.out, {}, /*adds_bias=*/parallel_.is_first());
  if (!is_wanted(sum)) return;
  const auto form_term = [&](Tensor term, Range tokens) {
    pass.kernels.combine_forward({dispatch.row_of.slice_rows(tokens), dispatch.weights.slice_rows(tokens)},
                                 own.out, term.slice_rows(tokens));
  };
  add_.stream().reduce_scatter(pass, own.ends.whole, sum, own.ends.stream.inboxes, form_term).wait();
}

void Experts::forward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor residual, Tensor y) const {
  const Buffers own = buffers(memory);
  const ConstTensor input = input_.forward(pass, x, own.spare, own.ends).wait();
  const ExpertRows rows = router_.forward(pass, input, own.router);
  gather_rows(pass, own.router.routing.dispatch, input, own.x.slice_rows(rows.all()));
  if (!gate_.empty()) gate_.forward(pass, rows, own.x, own.gate);
  up_.forward(pass, rows, own.x, own.up,
              {.activated = own.wide, .activation = activation_, .gate = own.gate});
  narrow_and_combine(pass, rows, own, add_.has_norm() ? own.ends.product : y);
  if (is_wanted(y)) add_.forward(pass, residual, y, own.ends);
}

// Each of the saved buffers is overwritten by what the next product needs.
void Experts::backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y,
                       ConstTensor d_residual, Tensor d_x) const {
  const Buffers own = buffers(memory);
  const ops::Dispatch& dispatch = own.router.routing.dispatch;
  const auto d_sum = add_.backward(pass, d_y, own.spare, own.ends);
  const ExpertRows rows = router_.choose_again(pass, own.router);
  const Tensor d_out = own.out.slice_rows(rows.all());
  pass.kernels.combine_backward(dispatch, d_sum.wait(), d_out, own.router.d_log_weights);
  router_.backward(pass, own.router);

  const Tensor d_up = own.wide;
  down_.backward_input(pass, rows, d_out, d_up, /*accumulate=*/false,
                       {.activation_backward = own.up, .activation = activation_, .gate = own.gate});
  const ConstTensor activated = own.up;
  const ConstTensor d_gate = own.gate;
  down_.backward_weights(pass, rows, activated, d_out);
  const Tensor d_rows = own.out;
  up_.backward_input(pass, rows, d_up, d_rows, /*accumulate=*/false);
  if (!gate_.empty()) gate_.backward_input(pass, rows, d_gate, d_rows, /*accumulate=*/true);

  const auto backward_weights = [&](ConstTensor input) {
    router_.linear().backward_weights(pass, input, own.router.d_logits);
    gather_rows(pass, dispatch, input, own.x.slice_rows(rows.all()));
    if (!gate_.empty()) gate_.backward_weights(pass, rows, own.x, d_gate);
    up_.backward_weights(pass, rows, own.x, d_up);
  };
  const auto backward_input = [&](Tensor d_input, Range tokens) {
    pass.kernels.combine_forward({dispatch.row_of.slice_rows(tokens)}, d_rows, d_input.slice_rows(tokens));
    router_.linear().add_backward_input(pass, own.router.d_logits, d_input, tokens);
  };
  input_.backward(pass, x, BranchInput::Readers{std::cref(backward_weights), std::cref(backward_input)},
                  d_residual, d_x, own.spare, own.ends);
}

}  // namespace lockstep::model
