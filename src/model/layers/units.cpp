#include "model/layers/units.hpp"

#include <algorithm>
#include <utility>

namespace lockstep::model {

Activations in_pass(const Activations& stream, const Pass& pass) {
  if (pass.decoding == nullptr) return stream;
  return {{1, pass.batch[Field::inputs].size, stream.batch.precision}, stream.width};
}

Table add_table(const Builder& builder, const std::string& name, Index rows, bool is_divided) {
  const Index hidden = builder.settings.hidden;
  const Range share = is_divided ? builder.parallel.share(rows) : Range{0, rows};
  if (is_divided) builder.limit_tensor_ranks("model.vocabulary", rows);
  ParameterList& parameters = builder.model.parameters;
  return {
      parameters.begin_group(GradientType::fp32),
      parameters.add({.name = name,
                      .shape = {rows, hidden},
                      .initial = {.deviation = static_cast<float>(builder.settings.init_std)},
                      .held = share.size() == rows ? Selection() : Selection({share}, {0, hidden}, hidden),
                      .axis = is_divided ? Axis::tensor : Axis::none}),
      builder.parallel.partition(rows), share};
}

Embedding::Embedding(const Builder& builder, Table tokens)
    : stream_{builder.batch, builder.settings.hidden},
      parallel_(builder.parallel),
      tokens_(tokens),
      // Rounded, as it was when Gemma was trained.
      scale_(with_storage_type(builder.batch.precision,
                               [&]<class Real>(Real /*zero*/) -> float {
                                 return Real(static_cast<float>(builder.settings.embedding_scale()));
                               })),
      padding_id_(builder.settings.padding_id),
      dropout_(builder, "embedding", builder.settings.dropout, builder.settings.sequence) {
  if (builder.settings.positions == Positions::learned)
    positions_ =
        add_table(builder, "embedding.positions", builder.settings.max_positions, /*is_divided=*/false);
}

std::vector<GroupId> Embedding::groups() const {
  if (!positions_) return {tokens_.group};
  return {tokens_.group, positions_->group};
}

Footprint Embedding::footprint() const {
  return {.output = stream_.bytes(),
          .forward_scratch = parallel_.scratch_bytes(),
          .backward_scratch = dropout_.is_active() ? stream_.bytes() : 0,
          .decoding_scratch = parallel_.scratch_bytes()};
}

ops::Lookup Embedding::lookup(const Pass& pass, ConstTensor table) const {
  return {pass.batch[Field::inputs], table, tokens_.rows.begin, scale_, padding_id_};
}

void Embedding::forward(const Pass& pass) const {
  const Tensor x = in_pass(stream_, pass).in(pass.output);
  const Tensor positions = positions_ && parallel_.is_first() ? pass.weights[positions_->weight] : Tensor{};
  pass.kernels.embed_forward(lookup(pass, pass.weights[tokens_.weight]),
                             {pass.batch[Field::positions], positions}, x);
  parallel_.all_reduce(pass, x, pass.scratch);
  dropout_.forward(pass, x);
}

void Embedding::backward(const Pass& pass) const {
  const ConstTensor d_x = dropout_.backward(pass, stream_.in(pass.d_output), stream_.in(pass.scratch));
  if (const Tensor d_tokens = pass.gradients[tokens_.weight]; !d_tokens.empty())
    pass.kernels.embed_backward(lookup(pass, {}), d_x, d_tokens, pass.adds_to_tied);
  if (positions_ && !pass.gradients[positions_->weight].empty())
    pass.kernels.embed_backward({pass.batch[Field::positions]}, d_x, pass.gradients[positions_->weight],
                                false);
}

Block::Block(const Builder& builder, GroupId group, Branches branches)
    : stream_{builder.batch, builder.settings.hidden},
      group_(group),
      is_parallel_(builder.settings.parallel_residual),
      branches_(std::move(branches)) {
  const auto take = [&](Index bytes) { return Range{footprint_.saved, footprint_.saved += bytes}; };
  Index scratch = 0;
  for (const auto& branch : branches_) {
    Arenas counters{Arena(stream_.batch), Arena(stream_.batch)};
    branch->reserve(counters);
    places_.push_back({take(places_.empty() ? 0 : stream_.bytes()), take(counters.saved.used())});
    scratch = std::max(scratch, counters.scratch.used());
    flops_ += 6.0 * branch->multiply_adds();
  }
  adapter_scratch_ = {scratch, scratch + builder.model.adapter_scratch};
  footprint_.output = stream_.bytes();
  footprint_.forward_scratch = footprint_.backward_scratch = footprint_.decoding_scratch =
      adapter_scratch_.end;
}

Pass Block::for_branches(Pass pass) const {
  pass.adapter_scratch = pass.scratch.slice(adapter_scratch_);
  return pass;
}

Index Block::cache_bytes(Index positions) const {
  Index elements = 0;
  for (const auto& branch : branches_) elements += branch->cached_elements(positions);
  return elements * bytes_per_element(stream_.batch.precision);
}

Memory Block::residual_of(const Pass& pass, Index branch) const {
  if (branch == std::ssize(branches_)) return pass.output;
  return branch == 0 ? pass.input : pass.saved.slice(places_[branch].residual);
}

Arenas Block::memory_of(const Pass& pass, Index branch) const {
  const BatchShape batch = in_pass(stream_, pass).batch;
  return {Arena(batch, pass.saved.slice(places_[branch].saved)), Arena(batch, pass.scratch)};
}

void Block::forward(const Pass& pass) const {
  const Activations stream = in_pass(stream_, pass);
  // Each branch's cache follows that of the one before.
  Pass own = for_branches(pass);
  Decoding decoding{};
  if (pass.decoding != nullptr) own.decoding = &(decoding = *pass.decoding);
  const Index element_bytes = decoding.slot_count * bytes_per_element(stream.batch.precision);
  for (Index at = 0; at < std::ssize(branches_); ++at) {
    branches_[at]->forward(own, memory_of(pass, at), stream.in(input_of(pass, at)),
                           stream.in(residual_of(pass, at)), stream.in(residual_of(pass, at + 1)));
    decoding.cache = decoding.cache.slice(
        {branches_[at]->cached_elements(decoding.capacity) * element_bytes, decoding.cache.size});
  }
}

void Block::backward(const Pass& pass) const {
  const ConstTensor d_output = stream_.in(pass.d_output);
  const Tensor d_x = stream_.in(pass.d_input);
  ConstTensor d_stream = d_output;
  for (Index at = std::ssize(branches_) - 1; at >= 0; --at) {
    branches_[at]->backward(for_branches(pass), memory_of(pass, at), stream_.in(input_of(pass, at)),
                            is_parallel_ ? d_output : d_stream, d_stream, d_x);
    d_stream = d_x;
  }
}

}  // namespace lockstep::model
