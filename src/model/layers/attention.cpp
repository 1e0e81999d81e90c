#include "model/layers/attention.hpp"

#include <algorithm>
#include <cmath>

#include "ops/device.hpp"

namespace lockstep::model {
namespace {

Range columns_of(Range heads, Index head_size) { return {heads.begin * head_size, heads.end * head_size}; }

LinearShard qkv_outputs(const Settings& settings, const TensorParallel& parallel) {
  const Partition of_queries = parallel.partition_heads(settings);
  // In decoding, two ranks may hold the same of these.
  const auto kv_after = [&](Index before) {
    Share share = parallel.share({settings.kv_width(), parallel.size(), settings.head_size});
    const Range cols = columns_of(parallel.heads(settings).kv, settings.head_size);
    share.held = {before + cols.begin, before + cols.end};
    return share;
  };
  const auto [queries, keys, values] = settings.qkv_rows();
  LinearShard shard{.outputs = {parallel.share(of_queries, settings.gate_width()), kv_after(keys.begin),
                                kv_after(values.begin)}};
  if (settings.attention_gate) shard.outputs.insert(shard.outputs.begin(), parallel.share(of_queries));
  return shard;
}

// Those of the weights, and two products with the keys that a query sees.
Index multiply_adds_of_attention(const Settings& settings) {
  return (settings.qkv_rows().back().end + settings.query_width()) * settings.hidden +
         std::llround(2 * settings.scoring().mean_keys(settings.sequence)) * settings.query_width();
}

Tensor first_cols(Tensor tensor, Index cols) { return tensor.slice_cols({0, cols}); }

void copy_prefix(const ops::CachedAttention& attention, const PrefixCopy& copy) {
  // A snapshot has the keys and values of its slot.
  const Index from = copy.from % attention.shape.slots;
  const Index to = copy.to % attention.shape.slots;
  if (from == to) return;
  for (const Index side : {0, 1}) {
    const auto prefix_of = [&](Index slot) {
      const Tensor part = attention.cache.slice_rows({side, side + 1})
                              .slice_cols(attention.shape.prefix(slot, copy.positions));
      return Memory{part.data, part.cols * bytes_per_element(part.precision)};
    };
    ops::copy(prefix_of(from), prefix_of(to));
  }
}

}  // namespace

Attention::Attention(const Builder& builder, const std::string& name)
    : hidden_(builder.settings.hidden),
      heads_(builder.parallel.heads(builder.settings)),
      absent_heads_(builder.settings.heads - heads_.queries.size()),
      head_size_(builder.settings.head_size),
      is_gated_(builder.settings.attention_gate),
      batch_(builder.batch),
      scoring_(builder.settings.scoring()),
      multiply_adds_(multiply_adds_of_attention(builder.settings)),
      input_(builder, name),
      qkv_(builder, name + ".qkv", hidden_, builder.settings.qkv_rows().back().end,
           static_cast<float>(builder.settings.init_std), builder.settings.has_qkv_bias(),
           qkv_outputs(builder.settings, builder.parallel)),
      rotary_(builder.settings),
      out_(builder, name, "out", builder.parallel.partition_heads(builder.settings),
           builder.settings.has_attention_out_bias()),
      probability_dropout_(builder, name + ".probabilities", builder.settings.attention_dropout,
                           builder.settings.heads * batch_.sequence) {
  std::vector<Index> maps(is_gated_ ? 2 : 1, builder.settings.query_width());
  maps.insert(maps.end(), 2, builder.settings.kv_width());
  qkv_.stack(builder, std::move(maps));
  if (builder.settings.qk_norm != QkNorm::none)
    norms_ = {{builder, name + ".q_norm", 1}, {builder, name + ".k_norm", heads_.group}};
  if (builder.settings.attention_sinks) {
    const Partition columns = builder.parallel.partition_heads(builder.settings);
    const Partition heads{builder.settings.heads, columns.ranks, columns.grain / head_size_};
    sinks_ = add_elementwise(builder, name + ".sinks", {heads.width}, {},
                             {.outputs = {builder.parallel.share(heads)}});
  }
  builder.limit_tensor_ranks("model.heads", builder.settings.heads);
  if (builder.parallel.only_decodes()) {
    builder.limit_tensor_ranks("model.hidden", hidden_);
  } else {
    builder.limit_tensor_ranks("model.kv_heads", builder.settings.kv_heads);
  }
}

// Heads of a size of their own may be wider or narrower than the stream, and each buffer holds both in turn.
Attention::Buffers Attention::buffers(Arenas& memory) const {
  auto& [saved, scratch] = memory;
  const BatchShape& batch = saved.shape();
  const Tensor projected = saved.per_token(qkv_cols().end);
  const Tensor wide = scratch.per_token(std::max(hidden_, projected.cols));
  const auto queries_and_keys = [&](Tensor all) {
    return norms_ ? scratch.per_token(key_cols().end)
                  : first_cols(all.slice_cols(qkv_cols()), key_cols().end);
  };
  return {projected,
          projected.slice_cols(qkv_cols()),
          saved.per_token(query_width()),
          saved.floats(batch.tokens() * heads_.queries.size()),
          scratch.per_token(std::max(hidden_, query_width())),
          wide,
          is_gated_ ? scratch.per_token(query_width()) : Tensor{},
          queries_and_keys(projected),
          queries_and_keys(wide),
          scratch.bytes(norms_ ? norms_->queries.bytes(batch) : 0),
          scratch.floats(ops::attention_scratch(batch.tokens(), heads_.queries.size(), heads_.kv.size(),
                                                head_size_, batch.precision)),
          out_.buffers(memory)};
}

template <class TensorType>
ops::Qkv<TensorType> Attention::separate(TensorType qk, TensorType qkv) const {
  return {qk.slice_cols(query_cols()), qk.slice_cols(key_cols()),
          qkv.slice_cols({key_cols().end, qkv_width()})};
}

void Attention::normalise_and_rotate(const Pass& pass, const Buffers& own) const {
  if (norms_) {
    norms_->queries.forward(pass, own.qkv.slice_cols(query_cols()), own.qk.slice_cols(query_cols()),
                            own.of_norms);
    norms_->keys.forward(pass, own.qkv.slice_cols(key_cols()), own.qk.slice_cols(key_cols()), own.of_norms);
  }
  rotary_.forward(pass, own.qk);
}

ops::Attention Attention::attention(const Pass& pass, const Buffers& own) const {
  ops::Dropout dropout = probability_dropout_.mask(pass);
  dropout.first_row += heads_.queries.begin * batch_.sequence;
  ops::Scoring scoring = scoring_;
  if (const Index window = pass.batch.window; window > 0 && (scoring.window == 0 || window < scoring.window))
    scoring.window = window;
  return {.in = separate<ConstTensor>(own.qk, own.qkv),
          .sequence = batch_.sequence,
          .heads = heads_.queries.size(),
          .dropout = dropout,
          .out = own.mixed,
          .log_sum = own.log_sum,
          .first_visible = pass.batch[Field::first_visible],
          .absent_heads = absent_heads_,
          .scoring = scoring,
          .branches = {pass.batch[Field::visible_until], pass.batch[Field::positions]}};
}

ConstTensor Attention::apply_gates(const Pass& pass, const Buffers& own) const {
  if (!is_gated_) return own.mixed;
  pass.kernels.gate_forward(ops::Gating::sigmoid, first_cols(own.projected, gate_width()), own.mixed,
                            own.gated);
  return own.gated;
}

// With a window the cache is a ring, which holds what the tokens of one pass can see.
Index Attention::cached_positions(Index capacity) const {
  if (scoring_.window == 0) return capacity;
  return std::min(capacity, round_up(scoring_.window + batch_.tokens(), ops::kCacheBlock));
}

ops::CachedAttention Attention::cached_attention(const Pass& pass, const Buffers& own, Range kv,
                                                 Range queries) const {
  const Decoding& decoding = *pass.decoding;
  const Precision precision = own.qkv.precision;
  const ops::CacheShape shape{decoding.slot_count, kv.size(), cached_positions(decoding.capacity),
                              head_size_};
  const Index bytes_per_head = 2 * shape.elements() / kv.size() * bytes_per_element(precision);
  const auto [q, k, v] = separate<ConstTensor>(own.qk, own.qkv);
  const Range q_cols = columns_of(queries, head_size_);
  const Range kv_cols = columns_of(kv, head_size_);
  return {
      .in = {q.slice_cols(q_cols), k.slice_cols(kv_cols), v.slice_cols(kv_cols)},
      .slots = decoding.slots,
      .positions = pass.batch[Field::positions],
      .shape = shape,
      .cache = dense_tensor(decoding.cache.data + kv.begin * bytes_per_head, precision, 2, shape.elements()),
      .out = own.mixed.slice_cols(q_cols),
      .scoring = scoring_,
      .sinks = sinks_ ? pass.weights[*sinks_].slice_cols(queries) : Tensor{}};
}

// The kernel wants groups of one size, so a group of which this rank has only some queries goes alone.
void Attention::attend_to_cache(const Pass& pass, const Buffers& own) const {
  const auto [queries, kv, group] = heads_;
  for (Index first = queries.begin; first < queries.end;) {
    const bool whole_groups = first % group == 0 && first + group <= queries.end;
    const Index end =
        whole_groups ? queries.end / group * group : std::min(round_up(first + 1, group), queries.end);
    const ops::CachedAttention attention =
        cached_attention(pass, own, {first / group - kv.begin, ceil_div(end, group) - kv.begin},
                         {first - queries.begin, end - queries.begin});
    for (const PrefixCopy& copy : pass.decoding->copies) copy_prefix(attention, copy);
    pass.kernels.cached_attention(attention);
    first = end;
  }
}

void Attention::forward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor residual,
                        Tensor y) const {
  const Buffers own = buffers(memory);
  const auto input = input_.forward(pass, x, first_cols(own.narrow, hidden_), own.ends);
  input.as_rows_arrive([&](Range rows) { qkv_.forward(pass, input.whole, own.projected, {}, rows); });
  normalise_and_rotate(pass, own);
  if (pass.decoding != nullptr) {
    attend_to_cache(pass, own);
  } else {
    pass.kernels.attention_forward(attention(pass, own));
    if (sinks_) pass.kernels.add_sinks(attention(pass, own), pass.weights[*sinks_]);
  }
  out_.forward(pass, apply_gates(pass, own), residual, y, own.ends);
}

void Attention::backward(const Pass& pass, Arenas memory, ConstTensor x, ConstTensor d_y,
                         ConstTensor d_residual, Tensor d_x) const {
  const Buffers own = buffers(memory);
  const auto d_out = out_.backward(pass, d_y, first_cols(own.wide, hidden_), own.ends);
  const Tensor d_mixed = first_cols(own.narrow, query_width());
  d_out.as_rows_arrive(
      [&](Range rows) { out_.linear().backward_input(pass, d_out.whole, d_mixed, {}, rows); });
  out_.linear().backward_weights(pass, apply_gates(pass, own), d_out.whole);

  if (is_gated_) {
    pass.kernels.gate_backward(ops::Gating::sigmoid, first_cols(own.projected, gate_width()), own.mixed,
                               d_mixed, first_cols(own.wide, gate_width()));
  }
  if (const Tensor d_sinks = if_present(pass.gradients, sinks_); !d_sinks.empty())
    pass.kernels.sinks_backward(attention(pass, own), pass.weights[*sinks_], d_mixed, d_sinks, own.floats);
  const Tensor d_qkv = own.wide.slice_cols(qkv_cols());
  if (norms_) normalise_and_rotate(pass, own);
  pass.kernels.attention_backward(attention(pass, own), d_mixed, separate(own.d_qk, d_qkv), own.floats);
  rotary_.backward(pass, own.d_qk);
  if (norms_) {
    for (const auto& [norm, cols] : {std::pair{&norms_->queries, query_cols()}, {&norms_->keys, key_cols()}})
      norm->backward(pass, own.qkv.slice_cols(cols), own.d_qk.slice_cols(cols), d_qkv.slice_cols(cols),
                     own.of_norms);
  }

  const BranchInput::Reader reader{&qkv_, first_cols(own.wide, own.projected.cols)};
  input_.backward(pass, x, {&reader, 1}, d_residual, d_x, first_cols(own.narrow, hidden_), own.ends);
}

}  // namespace lockstep::model
