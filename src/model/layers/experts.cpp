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
    : division_{builder.layout.expert_rank, builder.layout.expert_ranks, builder.settings.experts.count,
                builder.batch.samples},
      parallel_(builder.parallel),
      inner_(parallel_.partition(builder.settings.experts.hidden)),
      hidden_(parallel_.partition(builder.settings.hidden)),
      multiply_adds_(multiply_adds_of_experts(builder.settings)),
      activation_(builder.settings.activation),
      input_(builder, name),
      router_(builder, name + ".router", layer),
      add_(builder, name) {
  const ExpertSettings& experts = builder.settings.experts;
  ParameterList& parameters = builder.model.parameters;
  if (division_.ranks > 1) parameters.begin_expert_parallel_group();
  std::map<std::string, ParameterId> first_named;
  for (Index number = 0; number < experts.count; ++number) {
    const std::string prefix = name + ".experts." + std::to_string(number);
    const ParameterId begin = parameters.count();
    add_expert(builder, prefix);
    for (ParameterId id = begin; id < parameters.count(); ++id) {
      const ParameterId first =
          first_named.emplace(parameters[id].name.substr(prefix.size()), id).first->second;
      parameters[id].expert = {number, first, 1.0 * experts.per_token / experts.count};
      if (number < division_.held().begin || number >= division_.held().end)
        parameters[id].held = Selection::none();
    }
  }
  // For the branches that may follow.
  if (division_.ranks > 1) parameters.begin_group();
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
  const Index rows = router_.most_rows(batch.tokens(), division_.experts);
  const Index arriving = division_.ranks * router_.most_rows(batch.tokens(), division_.held().size());
  const Index inner = inner_.of(parallel_.rank()).size();
  const Index packed = std::max(rows * inner_.width, batch.tokens() * hidden_.width);
  const Tensor x = scratch.tensor(rows, hidden_.width);
  const Tensor out = saved.tensor(rows, hidden_.width);
  const Tensor inbox = division_.ranks > 1 ? scratch.tensor(arriving, hidden_.width) : x;
  return {scratch.per_token(hidden_.width),
          x,
          out,
          {inbox, division_.ranks > 1 ? inbox : out, saved.tensor(arriving, inner),
           gate_.empty() ? Tensor{} : saved.tensor(arriving, inner), scratch.tensor(arriving, inner),
           parallel_.terms(scratch, arriving, hidden_.width)},
          gathers() ? scratch.tensor(rows, inner_.width) : Tensor{},
          scratch.bytes(gathers() ? packed * bytes_per_element(batch.precision) : 0),
          router_.buffers(memory),
          add_.buffers(memory)};
}

void Experts::widen(const Pass& pass, const ExpertRows& rows, const Inbox& inbox) const {
  if (!gate_.empty()) gate_.forward(pass, rows, inbox.x, inbox.gate);
  up_.forward(pass, rows, inbox.x, inbox.up,
              {.activated = inbox.wide, .activation = activation_, .gate = inbox.gate});
}

void Experts::experts_forward(const TokenExchange& exchange, const Buffers& own) const {
  const auto multiply = [&](const Pass& pass, const ExpertRows& rows) {
    widen(pass, rows, own.inbox);
    parallel_.add_up(pass, own.inbox.out, rows.all(), own.inbox.terms,
                     [&](Tensor term) { down_.forward(pass, rows, own.inbox.wide, term); });
  };
  exchange.dispatch(own.x, own.inbox.x, std::cref(multiply));
  exchange.combine(own.inbox.out, own.out);
}

// Each of the saved buffers is overwritten by what the next product needs.
void Experts::experts_backward(const TokenExchange& exchange, const Buffers& own) const {
  const Inbox& inbox = own.inbox;
  const auto multiply = [&](const Pass& pass, const ExpertRows& rows) {
    const Tensor d_up = inbox.wide;
    const GroupedLinear::Reader of_down{&down_, inbox.out};
    GroupedLinear::backward_input(
        pass, rows, {&of_down, 1}, d_up,
        {.activation_backward = inbox.up, .activation = activation_, .gate = inbox.gate});
    const ConstTensor activated = inbox.up;
    const ConstTensor d_gate = inbox.gate;
    down_.backward_weights(pass, rows, activated, inbox.out);
    const std::array<GroupedLinear::Reader, 2> readers{{{&up_, d_up}, {&gate_, d_gate}}};
    parallel_.add_up(pass, inbox.out, rows.all(), inbox.terms, [&](Tensor term) {
      GroupedLinear::backward_input(pass, rows, std::span(readers).first(gate_.empty() ? 1 : 2), term);
    });
  };
  exchange.dispatch(own.out, inbox.out, std::cref(multiply));
  exchange.combine(inbox.out, own.out);
}

void Experts::experts_backward_weights(const TokenExchange& exchange, const Buffers& own) const {
  const auto multiply = [&](const Pass& pass, const ExpertRows& rows) {
    if (!gate_.empty()) gate_.backward_weights(pass, rows, own.inbox.x, /*d_y=*/own.inbox.gate);
    up_.backward_weights(pass, rows, own.inbox.x, /*d_y=*/own.inbox.wide);
  };
  exchange.dispatch(own.x, own.inbox.x, std::cref(multiply));
}

void Experts::decode_together(const Pass& pass, const ExpertRows& rows, const Buffers& own,
                              Tensor sum) const {
  const Range mine = hidden_.of(parallel_.rank());
  widen(pass, rows, own.inbox);
  parallel_.gather_columns(pass, inner_, own.inbox.wide.slice_rows(rows.all()),
                           own.gathered.slice_rows(rows.all()), own.packed);
  down_.forward(pass, rows, own.gathered, own.out.slice_cols(mine));
  pass.kernels.combine_forward(own.router.routing.dispatch, own.out.slice_cols(mine), sum.slice_cols(mine));
  parallel_.gather_columns(pass, hidden_, sum.slice_cols(mine), sum, own.packed);
}

// A recomputation wants `out` too, for the gradient of the router's weights.
void Experts::forward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor residual, Tensor y) const {
  const Buffers own = buffers(memory);
  const ops::Dispatch& dispatch = own.router.routing.dispatch;
  const ConstTensor input = input_.forward(pass, x, own.spare, own.ends).wait();
  const ExpertRows rows = router_.forward(pass, input, own.router);
  gather_rows(pass, dispatch, input, own.x.slice_rows(rows.all()));
  const Tensor sum = add_.has_norm() ? own.ends.product : y;
  const auto combine = [&](Range mine, Range tokens) {
    pass.kernels.combine_forward({dispatch.row_of.slice_rows(tokens), dispatch.weights.slice_rows(tokens)},
                                 own.out, sum.slice_rows(mine));
  };
  if (gathers()) {
    decode_together(pass, rows, own, sum);
  } else {
    experts_forward({pass, division_, rows}, own);
    if (is_wanted(sum)) add_.stream().for_own_rows(input.rows, combine);
  }
  if (is_wanted(y)) add_.forward(pass, residual, y, own.ends);
}

void Experts::backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y,
                       ConstTensor d_residual, Tensor d_x) const {
  const Buffers own = buffers(memory);
  const ops::Dispatch& dispatch = own.router.routing.dispatch;
  const auto d_sum = add_.backward(pass, d_y, own.spare, own.ends);
  const ExpertRows rows = router_.choose_again(pass, own.router);
  const TokenExchange exchange(pass, division_, rows);
  pass.kernels.combine_backward(dispatch, d_sum.wait(), own.out.slice_rows(rows.all()),
                                own.router.d_log_weights);
  router_.backward(pass, own.router);
  experts_backward(exchange, own);

  const auto backward_weights = [&](ConstTensor input) {
    router_.linear().backward_weights(pass, input, own.router.d_logits);
    gather_rows(pass, dispatch, input, own.x.slice_rows(rows.all()));
    experts_backward_weights(exchange, own);
  };
  const auto backward_input = [&](Tensor d_input, Range tokens) {
    pass.kernels.combine_forward({dispatch.row_of.slice_rows(tokens)}, own.out, d_input);
    const Linear::Reader router{&router_.linear(), own.router.d_logits.slice_rows(tokens)};
    Linear::backward_input(pass, {&router, 1}, {.out = d_input, .accumulate = true});
  };
  input_.backward(pass, x, BranchInput::Readers{std::cref(backward_weights), std::cref(backward_input)},
                  d_residual, d_x, own.spare, own.ends);
}

void Experts::serve(const Pass& pass, Arenas memory, bool backward) const {
  const Buffers own = buffers(memory);
  const ExpertRows none{};
  const TokenExchange exchange(pass, division_, none);
  if (!backward) return experts_forward(exchange, own);
  experts_backward(exchange, own);
  experts_backward_weights(exchange, own);
}

}  // namespace lockstep::model
