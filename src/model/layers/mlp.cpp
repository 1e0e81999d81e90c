#include "model/layers/mlp.hpp"

namespace lockstep::model {

Mlp::Mlp(const Builder& builder, const std::string& name)
    : hidden_(builder.settings.hidden),
      ffn_hidden_(builder.parallel.partition(builder.settings.ffn_hidden).of(builder.parallel.rank()).size()),
      multiply_adds_((builder.settings.gated() ? 3 : 2) * builder.settings.ffn_hidden * hidden_),
      activation_(builder.settings.activation),
      input_(builder, name),
      gate_(builder.settings.gated()
                ? std::optional(widening(builder, name + ".gate", builder.settings.ffn_hidden))
                : std::nullopt),
      up_(widening(builder, name + ".up", builder.settings.ffn_hidden)),
      down_(builder, name, "down", builder.parallel.partition(builder.settings.ffn_hidden),
            builder.settings.has_mlp_biases()) {
  builder.limit_tensor_ranks("model.ffn_hidden", builder.settings.ffn_hidden);
}

Mlp::Buffers Mlp::buffers(Arenas& memory) const {
  auto& [saved, scratch] = memory;
  return {saved.per_token(ffn_hidden_), gate_ ? saved.per_token(ffn_hidden_) : Tensor{},
          scratch.per_token(hidden_), scratch.per_token(ffn_hidden_), down_.buffers(memory)};
}

void Mlp::forward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor residual, Tensor y) const {
  const Buffers own = buffers(memory);
  const Tensor activated = is_wanted(y) || down_.saves() ? own.wide : Tensor{};
  const ops::Epilogue activate{.activated = activated, .activation = activation_, .gate = own.gate};
  const auto input = input_.forward(pass, x, own.narrow, own.ends);
  input.as_rows_arrive([&](Range rows) {
    if (gate_) gate_->forward(pass, input.whole, own.gate, {}, rows);
    up_.forward(pass, input.whole, own.up, activated.empty() ? ops::Epilogue{} : activate, rows);
  });
  down_.forward(pass, activated, residual, y, own.ends);
}

void Mlp::backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y, ConstTensor d_residual,
                   Tensor d_x) const {
  const Buffers own = buffers(memory);
  const auto d_down = down_.backward(pass, d_y, own.narrow, own.ends);
  const Tensor d_up = own.wide;
  d_down.as_rows_arrive([&](Range rows) {
    down_.linear().backward_input(
        pass, d_down.whole, d_up,
        {.activation_backward = own.up, .activation = activation_, .gate = own.gate}, rows);
  });
  // That epilogue has overwritten what was saved.
  const ConstTensor activated = own.up;
  const ConstTensor d_gate = own.gate;
  down_.linear().backward_weights(pass, activated, d_down.whole);

  const std::array<BranchInput::Reader, 2> readers{{{gate_ ? &*gate_ : nullptr, d_gate}, {&up_, d_up}}};
  input_.backward(pass, x, std::span(readers).last(gate_ ? 2 : 1), d_residual, d_x, own.narrow, own.ends);
}

}  // namespace lockstep::model
