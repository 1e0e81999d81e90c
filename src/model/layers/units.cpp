#include "model/layers/units.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "model/layers/repeated_branch.hpp"

namespace lockstep::model {
namespace {

std::vector<GroupId> groups_from(const Builder& builder, GroupId first) {
  std::vector<GroupId> groups(builder.model.parameters.group_count() - first);
  std::iota(groups.begin(), groups.end(), first);
  return groups;
}

Tensor tied_rows_of(const Pass& pass, const Table& table) {
  return dense_tensor(pass.tied_rows.data, Precision::fp32, pass.batch[Field::inputs].size,
                      pass.gradients[table.weight].cols);
}

// The tokens' rows of the gradient become `scale` times those. Any others become zeros, unless they `stay`.
void replace_tied_rows(const Pass& pass, const Table& table, float scale, bool others_stay) {
  pass.kernels.embed_backward(
      {.ids = pass.batch[Field::inputs], .first_id = table.rows.begin, .scale = scale, .replaces = true},
      tied_rows_of(pass, table), pass.gradients[table.weight], others_stay);
}

}  // namespace

void hand_over_tied_rows(const Pass& pass, const Table& table) {
  pass.kernels.embed_forward({pass.batch[Field::inputs], pass.gradients[table.weight], table.rows.begin}, {},
                             tied_rows_of(pass, table));
  replace_tied_rows(pass, table, /*scale=*/0, /*others_stay=*/true);
}

Table add_table(const Builder& builder, const std::string& name, Index rows, bool is_divided) {
  const Settings& settings = builder.settings;
  const Partition partition = builder.parallel.partition(rows);
  const Share share = is_divided ? builder.parallel.share(partition) : Share{{0, rows}};
  if (is_divided) builder.limit_tensor_ranks("model.vocabulary", rows);
  Parameter table =
      sharded_parameter(name, {rows, settings.hidden}, {.deviation = static_cast<float>(settings.init_std)},
                        is_divided ? LinearShard{.outputs = {share}} : LinearShard{});
  // All of a block's term is then at one end of a pipeline, so the ends' bounds add up to those without one.
  if (is_divided && settings.tied && builder.layout.target == ops::Target::cpu)
    table.block = std::gcd(table.block, settings.hidden);
  ParameterList& parameters = builder.model.parameters;
  return {parameters.begin_group(GradientType::fp32), parameters.add(std::move(table)), partition,
          share.held};
}

Embedding::Embedding(const Builder& builder, Table tokens)
    : stream_(builder),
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
  const BatchShape& batch = stream_.batch();
  const Index bytes = measure(batch, [&](Arena& counter) { scratch(counter); });
  return {
      .output = stream_.bytes(),
      .forward_scratch = bytes,
      .backward_scratch = std::max(bytes, dropout_.is_active() ? stream_.bytes() : 0),
      .decoding_scratch =
          parallel_.scratch_bytes(stream_.bytes() / bytes_per_element(batch.precision), batch.precision),
      .tied_rows = measure(batch, [&](Arena& counter) { counter.floats(batch.tokens() * stream_.width()); })};
}

ops::Lookup Embedding::lookup(ops::TokenIds ids, ConstTensor table) const {
  return {ids, table, tokens_.rows.begin, scale_, padding_id_};
}

void Embedding::forward(const Pass& pass) const {
  Arena arena(stream_.batch(), pass.scratch);
  const Scratch own = scratch(arena);
  const Tensor x = stream_.in(pass, pass.output);
  const Tensor positions = positions_ && parallel_.is_first() ? pass.weights[positions_->weight] : Tensor{};
  const auto look_up = [&](Tensor term, Range rows) {
    pass.kernels.embed_forward(lookup(pass.batch[Field::inputs].slice(rows), pass.weights[tokens_.weight]),
                               {pass.batch[Field::positions].slice(rows), positions}, term.slice_rows(rows));
  };
  stream_.reduce_scatter(pass, own.whole, x, own.stream.inboxes, look_up).wait();
  if (parallel_.only_decodes()) parallel_.all_reduce(pass, x, pass.scratch);
  if (const ops::Dropout mask = dropout_.mask(pass); mask.active()) stream_.dropout(pass, mask, x, {}, x);
}

void Embedding::backward(const Pass& pass) const {
  Arena arena(stream_.batch(), pass.scratch);
  const Scratch own = scratch(arena);
  ConstTensor d_mine = stream_.in(pass, pass.d_output);
  if (dropout_.is_active()) {
    const Tensor d_kept = stream_.either(own.stream.sent, stream_.in(pass, pass.scratch));
    stream_.dropout(pass, dropout_.mask(pass), std::exchange(d_mine, d_kept), {}, d_kept);
  }
  const ConstTensor d_x = stream_.all_gather(pass, d_mine, own.whole).wait();
  const bool takes_over = !pass.tied_rows.empty();
  if (takes_over) replace_tied_rows(pass, tokens_, /*scale=*/1, /*others_stay=*/false);
  if (const Tensor d_tokens = pass.gradients[tokens_.weight]; !d_tokens.empty())
    pass.kernels.embed_backward(lookup(pass.batch[Field::inputs], {}), d_x, d_tokens,
                                pass.adds_to_tied || takes_over);
  if (positions_ && !pass.gradients[positions_->weight].empty())
    pass.kernels.embed_backward({pass.batch[Field::positions]}, d_x, pass.gradients[positions_->weight],
                                false);
}

Block::Block(const Builder& builder, GroupId group, Branches branches)
    : stream_(builder),
      groups_(groups_from(builder, group)),
      is_parallel_(builder.settings.parallel_residual),
      branches_(std::move(branches)) {
  const auto take = [&](Index bytes) { return Range{footprint_.saved, footprint_.saved += bytes}; };
  Index scratch = 0;
  for (auto& branch : branches_) {
    if (stream_.is_divided() && !branch->is_tensor_parallel())
      branch = std::make_unique<RepeatedBranch>(stream_, std::move(branch));
    Arenas counters{Arena(stream_.batch()), Arena(stream_.batch())};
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
  Index bytes = 0;
  for (const auto& branch : branches_) bytes += branch->cache_bytes(positions);
  return bytes;
}

Memory Block::residual_of(const Pass& pass, Index branch) const {
  if (branch == std::ssize(branches_)) return pass.output;
  return branch == 0 ? pass.input : pass.saved.slice(places_[branch].residual);
}

Arenas Block::memory_of(const Pass& pass, Index branch) const {
  const BatchShape batch = stream_.batch(pass);
  return {Arena(batch, pass.saved.slice(places_[branch].saved)), Arena(batch, pass.scratch)};
}

void Block::forward(const Pass& pass) const {
  // Each branch's cache follows that of the one before.
  Pass own = for_branches(pass);
  Decoding decoding{};
  if (pass.decoding != nullptr) own.decoding = &(decoding = *pass.decoding);
  for (Index at = 0; at < std::ssize(branches_); ++at) {
    branches_[at]->forward(own, memory_of(pass, at), stream_.in(pass, input_of(pass, at)),
                           stream_.in(pass, residual_of(pass, at)),
                           stream_.in(pass, residual_of(pass, at + 1)));
    decoding.cache = decoding.cache.slice(
        {branches_[at]->cache_bytes(decoding.capacity) * decoding.slot_count, decoding.cache.size});
  }
}

void Block::backward(const Pass& pass) const {
  const ConstTensor d_output = stream_.in(pass, pass.d_output);
  const Tensor d_x = stream_.in(pass, pass.d_input);
  ConstTensor d_stream = d_output;
  for (Index at = std::ssize(branches_) - 1; at >= 0; --at) {
    branches_[at]->backward(for_branches(pass), memory_of(pass, at), stream_.in(pass, input_of(pass, at)),
                            is_parallel_ ? d_output : d_stream, d_stream, d_x);
    d_stream = d_x;
  }
}

void Block::serve(const Pass& pass, bool backward) const {
  const Index count = std::ssize(branches_);
  for (Index step = 0; step < count; ++step) {
    const Index at = backward ? count - 1 - step : step;
    branches_[at]->serve(for_branches(pass), memory_of(pass, at), backward);
  }
}

}  // namespace lockstep::model
