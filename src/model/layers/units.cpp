#include "model/layers/units.hpp"

#include <algorithm>
#include <utility>

#include "ops/gpu.hpp"

namespace lockstep::model {

using ops::plain;
using ops::transposed;

namespace {

// With only as many tokens as a pass that decodes has.
Activations in_pass(const Activations& stream, const Pass& pass) {
  if (pass.decoding == nullptr) return stream;
  return {{1, pass.batch[Field::inputs].size, stream.batch.precision}, stream.width};
}

// Each chunk passes over the output matrix three times, so chunks should be long. At `hidden` tokens the
// logits are as large as the table itself.
Index tokens_per_chunk(const Builder& builder) {
  const Index tokens = builder.batch.tokens();
  // A GPU multiplies so fast that it takes longer chunks to hide those passes.
  const Index most =
      builder.layout.target == ops::Target::cpu ? std::clamp<Index>(builder.settings.hidden, 256, 512) : 4096;
  return ceil_div(tokens, ceil_div(tokens, most));
}

}  // namespace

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

Head::Head(const Builder& builder, Table tokens)
    : stream_{builder.batch, builder.settings.hidden},
      parallel_(builder.parallel),
      objective_(*builder.settings.family->objective),
      chunk_(tokens_per_chunk(builder)),
      group_(builder.model.parameters.begin_group()),
      norm_(builder, "final_norm"),
      divisor_(builder, "output", /*rate=*/0, builder.settings.sequence, 1 / builder.settings.logit_divisor),
      cap_(static_cast<float>(builder.settings.logit_cap)),
      table_(builder.settings.tied
                 ? tokens
                 : add_table(builder, "output.weight", builder.settings.vocabulary, /*is_divided=*/true)) {}

Head::Scratch Head::scratch(Arena& arena) const {
  return {arena.per_token(stream_.width), arena.tensor(chunk_, table_.rows.size()),
          arena.floats(ops::layer_norm_scratch(stream_.batch.tokens(), stream_.width)),
          arena.bytes(objective_.scratch_bytes(chunk_, parallel_.size())),
          arena.bytes(parallel_.scratch_bytes())};
}

Footprint Head::footprint() const {
  const Index bytes = measure(stream_.batch, [&](Arena& arena) { scratch(arena); });
  return {.forward_scratch = bytes, .backward_scratch = bytes, .decoding_scratch = stream_.bytes()};
}

template <class Use>
void Head::for_each_chunk(const Pass& pass, const Scratch& scratch, const Use& use) const {
  norm_.forward(pass, stream_.in(pass.input), scratch.normed);
  divisor_.forward(pass, scratch.normed);
  for (Index chunk = 0; chunk < ceil_div(scratch.normed.rows, chunk_); ++chunk) {
    const Range tokens = piece_of(scratch.normed.rows, chunk_, chunk);
    const Tensor logits = scratch.logits.slice_rows({0, tokens.size()});
    pass.kernels.matmul({.a = plain(scratch.normed.slice_rows(tokens)),
                         .b = transposed(pass.weights[table_.weight]),
                         .out = logits,
                         .epilogue = {.cap = cap_}});
    objective_.apply(pass, {logits, tokens, table_.rows.begin, parallel_, scratch.of_objective, cap_});
    use(tokens, logits);
  }
}

void Head::predict(const Pass& pass, Tensor logits) const {
  if (logits.empty()) return;
  const Tensor x = in_pass(stream_, pass).in(pass.input);
  const Tensor normed = stream_.in(pass.scratch).slice_rows({0, logits.rows});
  norm_.forward(pass, x.slice_rows({x.rows - logits.rows, x.rows}), normed);
  divisor_.forward(pass, normed);
  const Tensor mine = logits.slice_cols(table_.rows);
  pass.kernels.matmul({.a = plain(normed),
                       .b = transposed(pass.weights[table_.weight]),
                       .out = mine,
                       .epilogue = {.cap = cap_}});
  parallel_.gather_columns(pass, table_.partition, mine, logits, {});
}

void Head::forward(const Pass& pass) const {
  if (pass.decoding != nullptr) return predict(pass, pass.decoding->logits);
  Arena arena(stream_.batch, pass.scratch);
  for_each_chunk(pass, scratch(arena), [](Range /*tokens*/, ConstTensor /*d_logits*/) {});
}

void Head::backward(const Pass& pass) const {
  Arena arena(stream_.batch, pass.scratch);
  const Scratch buffers = scratch(arena);
  for_each_chunk(pass, buffers, [&](Range tokens, ConstTensor d_logits) {
    const Tensor normed = buffers.normed.slice_rows(tokens);
    pass.kernels.matmul({transposed(d_logits), plain(normed), pass.gradients[table_.weight],
                         /*accumulate=*/tokens.begin > 0});
    // These rows have served, and take their own gradient.
    pass.kernels.matmul({plain(d_logits), plain(pass.weights[table_.weight]), normed});
  });
  parallel_.all_reduce(pass, buffers.normed, buffers.messages);
  norm_.backward(pass, stream_.in(pass.input), divisor_.backward(pass, buffers.normed, buffers.normed), {},
                 stream_.in(pass.d_input), buffers.floats);
}

}  // namespace lockstep::model
