#include "model/layers/delta_net.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "ops/device.hpp"

namespace lockstep::model {
namespace {

// The paper's starting values are uniform: the rate from 1 to 16, and the logarithm of the step from that of
// 0.001 to that of 0.1. These are the logarithms' means and deviations.
constexpr Initial kInitialLogRate{1.96F, 0.67F};
constexpr Initial kInitialStep{-4.6F, 1.33F};

ops::DeltaShape shape_of_heads(const DeltaSettings& delta, Index key_heads) {
  return {key_heads, key_heads * (delta.value_heads / delta.key_heads), delta.key_size, delta.value_size};
}

ops::DeltaShape whole_shape(const Settings& settings) {
  return shape_of_heads(settings.delta, settings.delta.key_heads);
}

// Of some rows that the key heads divide evenly.
Partition by_key_heads(const Builder& builder, Index rows) {
  return {rows, builder.parallel.size(), rows / builder.settings.delta.key_heads};
}

// This rank's rows of a tensor that has these parts, one below the other.
LinearShard rows_of_heads(const Builder& builder, const std::vector<Index>& parts) {
  LinearShard shard;
  for (Index before = 0; const Index rows : parts) {
    shard.outputs.push_back(builder.parallel.share(by_key_heads(builder, rows), before));
    before += rows;
  }
  return shard;
}

std::vector<Index> qkv_parts(const Settings& settings) {
  const ops::DeltaShape shape = whole_shape(settings);
  return {shape.key_width(), shape.key_width(), shape.value_width()};
}

Linear projection(const Builder& builder, const std::string& name, const std::vector<Index>& parts) {
  const Linear linear{builder,
                      name,
                      builder.settings.hidden,
                      std::accumulate(parts.begin(), parts.end(), Index{0}),
                      static_cast<float>(builder.settings.init_std),
                      /*biased=*/false,
                      rows_of_heads(builder, parts)};
  linear.stack(builder, parts);
  return linear;
}

ParameterId add_convolution(const Builder& builder, const std::string& name) {
  const Index taps = builder.settings.delta.convolution;
  return add_elementwise(builder, name + ".weight", {whole_shape(builder.settings).qkv_width(), 1, taps},
                         {.deviation = 1 / std::sqrt(3.0F * taps)},
                         rows_of_heads(builder, qkv_parts(builder.settings)));
}

ParameterId add_for_each_value_head(const Builder& builder, const std::string& name, Initial initial) {
  const Index heads = builder.settings.delta.value_heads;
  return add_elementwise(builder, name, {heads}, initial, rows_of_heads(builder, {heads}));
}

// Whatever the model's other norms are.
Norm plain_rms_norm(Builder builder, const std::string& name) {
  builder.settings.norm = NormKind::rms;
  return {builder, name, builder.settings.delta.value_size};
}

// Those of the weights, and the three products with the state that a token would need on its own.
Index multiply_adds_of_delta_net(const Settings& settings) {
  const ops::DeltaShape shape = whole_shape(settings);
  return (shape.qkv_width() + 2 * shape.value_width() + 2 * shape.value_heads) * settings.hidden +
         shape.qkv_width() * settings.delta.convolution + 3 * shape.key_size * shape.value_width();
}

ops::Lineage lineage_of(const Pass& pass, Index sequence) {
  return {sequence, pass.batch[Field::first_visible], pass.batch[Field::visible_until]};
}

}  // namespace

DeltaNet::DeltaNet(const Builder& builder, const std::string& name)
    : parallel_(builder.parallel),
      hidden_(builder.settings.hidden),
      sequence_(builder.batch.sequence),
      taps_(builder.settings.delta.convolution),
      shape_(shape_of_heads(
          builder.settings.delta,
          by_key_heads(builder, builder.settings.delta.key_heads).of(builder.parallel.rank()).size())),
      trains_(!builder.parallel.only_decodes()),
      // A CPU's tuned kernels have memory of their own.
      teams_(builder.layout.target == ops::Target::gpu ? 256 : 4),
      multiply_adds_(multiply_adds_of_delta_net(builder.settings)),
      input_(builder, name),
      qkv_(projection(builder, name + ".qkv", qkv_parts(builder.settings))),
      gate_(projection(builder, name + ".gate", {whole_shape(builder.settings).value_width()})),
      beta_(projection(builder, name + ".beta", {builder.settings.delta.value_heads})),
      decay_(projection(builder, name + ".decay", {builder.settings.delta.value_heads})),
      convolution_(add_convolution(builder, name + ".convolution")),
      a_log_(add_for_each_value_head(builder, name + ".a_log", kInitialLogRate)),
      dt_bias_(add_for_each_value_head(builder, name + ".dt_bias", kInitialStep)),
      norm_(plain_rms_norm(builder, name + ".norm")),
      out_(builder, name, "out", by_key_heads(builder, whole_shape(builder.settings).value_width()),
           /*biased=*/false) {
  builder.limit_tensor_ranks("model.delta_key_heads", builder.settings.delta.key_heads);
  if (!trains_) builder.limit_tensor_ranks("model.hidden", hidden_);
}

DeltaNet::Buffers DeltaNet::buffers(Arenas& memory) const {
  auto& [saved, scratch] = memory;
  const BatchShape& batch = saved.shape();
  const Index width = shape_.value_width();
  const Index backward_floats =
      std::max({shape_.backward_scratch(batch.samples, batch.sequence),
                ops::ShortConvolution::backward_scratch(batch.tokens(), shape_.qkv_width(), taps_),
                ops::layer_norm_scratch(batch.tokens(), shape_.value_size, shape_.value_heads) +
                    Norm::table_floats(parallel_.parts(), shape_.value_size)});
  return {saved.per_token(shape_.qkv_width()),
          saved.per_token(width),
          saved.per_token(shape_.value_heads),
          saved.per_token(shape_.value_heads),
          saved.per_token(width),
          saved.floats(trains_ ? shape_.states(batch.samples, batch.sequence) : 0),
          scratch.per_token(hidden_),
          scratch.per_token(shape_.qkv_width()),
          scratch.per_token(width),
          trains_ ? scratch.per_token(width) : Tensor{},
          scratch.floats(trains_ ? backward_floats : 0),
          scratch.floats(teams_ * shape_.team_workspace()),
          out_.buffers(memory)};
}

// In whole cache lines, so that each slot's state begins on one.
Index DeltaNet::ring_floats() const {
  return round_up(ops::ShortConvolution::state(shape_.qkv_width(), taps_), 32);
}

ops::ShortConvolution DeltaNet::convolution(const Pass& pass, const Buffers& own) const {
  return {own.qkv, pass.weights[convolution_], lineage_of(pass, sequence_)};
}

ops::DeltaRule DeltaNet::rule(const Pass& pass, const Buffers& own) const {
  return {.shape = shape_,
          .in = {own.wide, own.beta, own.decay, pass.weights[a_log_], pass.weights[dt_bias_]},
          .lineage = lineage_of(pass, sequence_),
          .out = own.mixed,
          .states = own.states,
          .workspace = own.workspace};
}

// The cache has a row for each slot, and then one for each slot's snapshot.
void DeltaNet::continue_sequences(const Pass& pass, const Buffers& own) const {
  const Decoding& decoding = *pass.decoding;
  const Index row_bytes = state_floats() * Index{sizeof(float)};
  const auto row = [&](Index number) {
    return decoding.cache.slice({number * row_bytes, (number + 1) * row_bytes});
  };
  for (const PrefixCopy& copy : decoding.copies) ops::copy(row(copy.from), row(copy.to));
  const Matrix<float> slots{vector_of<float>(decoding.cache).data, decoding.slot_count, state_floats(),
                            state_floats()};
  const auto with_state = [&](Range cols) {
    return ops::Continuation{decoding.slots, pass.batch[Field::positions], slots.slice_cols(cols)};
  };
  pass.kernels.cached_short_convolution(convolution(pass, own), with_state({shape_.state(), slots.cols}),
                                        own.wide);
  pass.kernels.cached_delta_rule(rule(pass, own), with_state({0, shape_.state()}));
}

ConstTensor DeltaNet::normalise_and_gate(const Pass& pass, const Buffers& own) const {
  const Tensor gated = own.wide.slice_cols({0, shape_.value_width()});
  norm_.forward(pass, own.mixed, own.normed);
  pass.kernels.gate_forward(ops::Gating::silu, own.gate, own.normed, gated);
  return gated;
}

void DeltaNet::forward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor residual, Tensor y) const {
  const Buffers own = buffers(memory);
  const auto input = input_.forward(pass, x, own.narrow, own.ends);
  input.as_rows_arrive([&](Range rows) {
    qkv_.forward(pass, input.whole, own.qkv, {}, rows);
    gate_.forward(pass, input.whole, own.gate, {}, rows);
    beta_.forward(pass, input.whole, own.beta, {}, rows);
    decay_.forward(pass, input.whole, own.decay, {}, rows);
  });
  if (pass.decoding != nullptr) {
    continue_sequences(pass, own);
  } else {
    pass.kernels.short_convolution_forward(convolution(pass, own), own.wide);
    pass.kernels.delta_rule_forward(rule(pass, own));
  }
  if (is_wanted(y) || out_.saves()) out_.forward(pass, normalise_and_gate(pass, own), residual, y, own.ends);
}

void DeltaNet::backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y,
                        ConstTensor d_residual, Tensor d_x) const {
  const Buffers own = buffers(memory);
  const auto d_out = out_.backward(pass, d_y, own.narrow, own.ends);
  const ConstTensor gated = normalise_and_gate(pass, own);
  d_out.as_rows_arrive(
      [&](Range rows) { out_.linear().backward_input(pass, d_out.whole, own.d_gated, {}, rows); });
  out_.linear().backward_weights(pass, gated, d_out.whole);
  pass.kernels.gate_backward(ops::Gating::silu, own.gate, own.normed, own.d_gated, own.gate);
  const Tensor d_mixed = own.normed;
  norm_.backward_of_heads(pass, parallel_, own.mixed, own.d_gated, d_mixed, own.floats);

  pass.kernels.short_convolution_forward(convolution(pass, own), own.wide);
  pass.kernels.delta_rule_backward(
      rule(pass, own), d_mixed,
      {own.wide, own.beta, own.decay, pass.gradients[a_log_], pass.gradients[dt_bias_]}, own.floats);
  pass.kernels.short_convolution_backward(convolution(pass, own), own.wide, own.qkv,
                                          pass.gradients[convolution_], own.floats);

  const std::array<BranchInput::Reader, 4> readers{
      {{&qkv_, own.qkv}, {&gate_, own.gate}, {&beta_, own.beta}, {&decay_, own.decay}}};
  input_.backward(pass, x, readers, d_residual, d_x, own.narrow, own.ends);
}

}  // namespace lockstep::model
