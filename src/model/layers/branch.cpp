#include "model/layers/branch.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/error.hpp"

namespace lockstep::model {
namespace {

// Smaller than the others', so that the residual stream's variance does not grow with the number of branches.
float outer_deviation(const Settings& settings) {
  return static_cast<float>(settings.init_std / std::sqrt(2.0 * settings.layers));
}

LinearShard row_shard(const Partition& inner, Index hidden, const TensorParallel& parallel) {
  if (parallel.size() == 1) return {};
  if (parallel.only_decodes()) return {.outputs = {parallel.share(hidden)}};
  return {.inputs = inner.of(parallel.rank())};
}

void check_whole_blocks(const Partition& inner, const TensorParallel& parallel) {
  for (int rank = 0; rank < parallel.size() && inner.width % kQuantisedBlock == 0; ++rank) {
    if (inner.of(rank).size() % kQuantisedBlock == 0) continue;
    throw SettingError(
        "parallel.tensor",
        fmt::format("cuts rows of {} numbers inside one of model.frozen_weights's blocks of {}; "
                    "use fewer tensor ranks",
                    inner.width, kQuantisedBlock));
  }
}

}  // namespace

BranchInput::BranchInput(const Builder& builder, const std::string& branch) : parallel_(builder.parallel) {
  if (builder.settings.norm_placement != NormPlacement::post) norm_.emplace(builder, branch + "_norm");
}

ConstTensor BranchInput::forward(const Pass& pass, ConstTensor x, Tensor buffer) const {
  if (!norm_) return x;
  norm_->forward(pass, x, buffer);
  return buffer;
}

void BranchInput::backward(const Pass& pass, ConstTensor x, Tensor d_input, ConstTensor d_residual,
                           Tensor d_x, Vector<float> floats, Memory messages) const {
  parallel_.all_reduce(pass, d_input, messages);
  if (norm_) return norm_->backward(pass, x, d_input, d_residual, d_x, floats);
  pass.kernels.dropout({}, d_input, d_residual, d_x);
}

BranchOutput::BranchOutput(const Builder& builder, const std::string& branch, const std::string& product,
                           const Partition& inner, bool biased)
    : parallel_(builder.parallel),
      inner_(inner),
      outputs_(parallel_.partition(builder.settings.hidden)),
      linear_(builder, branch + '.' + product, inner.width, outputs_.width, outer_deviation(builder.settings),
              biased, row_shard(inner, outputs_.width, parallel_)),
      dropout_(builder, branch, builder.settings.dropout, builder.settings.sequence,
               builder.settings.residual_multiplier) {
  if (builder.settings.frozen_weights && !parallel_.only_decodes()) check_whole_blocks(inner, parallel_);
  if (builder.settings.norm_placement != NormPlacement::pre) norm_.emplace(builder, branch + "_post_norm");
}

BranchOutput::Gathering BranchOutput::gathering(Arena& arena) const {
  const BatchShape& shape = arena.shape();
  return {arena.per_token(inner_.width), arena.bytes(shape.tokens() * std::max(inner_.width, outputs_.width) *
                                                     bytes_per_element(shape.precision))};
}

BranchOutput::Buffers BranchOutput::buffers(Arenas& memory) const {
  auto& [saved, scratch] = memory;
  const Index hidden = outputs_.width;
  return {norm_ ? saved.per_token(hidden) : Tensor{}, norm_ ? scratch.per_token(hidden) : Tensor{},
          scratch.floats(ops::layer_norm_scratch(scratch.shape().tokens(), hidden)),
          scratch.bytes(gathers() ? measure(scratch.shape(), [&](Arena& counter) { gathering(counter); })
                                  : parallel_.scratch_bytes())};
}

void BranchOutput::multiply(const Pass& pass, ConstTensor inner, ops::Epilogue epilogue, Tensor y,
                            Memory messages) const {
  if (gathers()) {
    Arena arena({1, y.rows, y.precision}, messages);
    const Gathering room = gathering(arena);
    const Range mine = outputs_.of(parallel_.rank());
    if (!epilogue.residual.empty()) epilogue.residual = epilogue.residual.slice_cols(mine);
    parallel_.gather_columns(pass, inner_, inner, room.inner, room.packed);
    linear_.forward(pass, room.inner, y.slice_cols(mine), epilogue);
    return parallel_.gather_columns(pass, outputs_, y.slice_cols(mine), y, room.packed);
  }
  // Each rank has one term of y. Dropout is linear, so all apply the same mask.
  if (parallel_.is_first()) {
    linear_.forward(pass, inner, y, epilogue);
  } else {
    linear_.forward_without_bias(pass, inner, y);
    if (epilogue.dropout.active()) pass.kernels.dropout(epilogue.dropout, y, {}, y);
  }
  parallel_.all_reduce(pass, y, messages);
}

void BranchOutput::forward(const Pass& pass, ConstTensor inner, ConstTensor residual, Tensor y,
                           const Buffers& own) const {
  if (norm_) multiply(pass, inner, {}, own.product, own.messages);
  if (y.empty()) return;
  if (!norm_)
    return multiply(pass, inner, {.residual = residual, .dropout = dropout_.mask(pass)}, y, own.messages);
  norm_->forward(pass, own.product, y);
  pass.kernels.dropout(dropout_.mask(pass), y, residual, y);
}

ConstTensor BranchOutput::backward(const Pass& pass, ConstTensor d_y, Tensor spare,
                                   const Buffers& own) const {
  const ConstTensor d_kept = dropout_.backward(pass, d_y, spare);
  if (!norm_) return d_kept;
  norm_->backward(pass, own.product, d_kept, {}, own.d_product, own.floats);
  return own.d_product;
}

}  // namespace lockstep::model
