#include "model/layers/branch.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.hpp"

namespace lockstep::model {
namespace {

// Smaller than the others', so that the residual stream's variance does not grow with the number of branches.
float outer_deviation(const Settings& settings) {
  return static_cast<float>(settings.init_std / std::sqrt(2.0 * settings.layers));
}

LinearShard row_shard(const Partition& inner, Index hidden, const TensorParallel& parallel) {
  if (parallel.only_decodes()) return {.outputs = {parallel.share(parallel.partition(hidden))}};
  return {.inputs = parallel.share(inner)};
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

Linear widening(const Builder& builder, const std::string& name, Index inner) {
  const Settings& settings = builder.settings;
  const TensorParallel& parallel = builder.parallel;
  return {builder,
          name,
          settings.hidden,
          inner,
          static_cast<float>(settings.init_std),
          settings.has_mlp_biases(),
          {.outputs = {parallel.share(parallel.partition(inner))}}};
}

Linear narrowing(const Builder& builder, const std::string& name, const Partition& inner, bool biased) {
  const Settings& settings = builder.settings;
  if (settings.frozen_weights && !builder.parallel.only_decodes())
    check_whole_blocks(inner, builder.parallel);
  return {builder,
          name,
          inner.width,
          settings.hidden,
          outer_deviation(settings),
          biased,
          row_shard(inner, settings.hidden, builder.parallel)};
}

BranchInput::BranchInput(const Builder& builder, const std::string& branch) : stream_(builder) {
  if (builder.settings.norm_placement != NormPlacement::post) norm_.emplace(builder, branch + "_norm");
}

ResidualStream::AllGather BranchInput::forward(const Pass& pass, ConstTensor x, Tensor spare,
                                               const EndBuffers& own) const {
  if (!norm_) return stream_.all_gather(pass, x, spare);
  const Tensor normed = stream_.either(own.stream.sent, spare);
  norm_->forward(pass, x, normed);
  return stream_.all_gather(pass, normed, spare);
}

// The input is gathered beside the product for its gradient, and that is scattered beside those for the
// weights'. Without messages the order is the other one, in which both can use `spare`.
void BranchInput::backward(const Pass& pass, ConstTensor x, std::span<const Reader> readers,
                           ConstTensor d_residual, Tensor d_x, Tensor spare, const EndBuffers& own) const {
  const auto input = forward(pass, x, stream_.either(own.whole, spare), own);
  const auto backward_weights = [&] {
    const ConstTensor whole = input.wait();
    for (const auto& [linear, d_y] : readers) linear->backward_weights(pass, whole, d_y);
  };
  if (!stream_.is_divided()) backward_weights();
  const auto d_input = stream_.reduce_scatter(
      pass, spare, stream_.either(own.stream.received, spare), own.stream.inboxes,
      [&](Tensor term, Range rows) { Linear::backward_input(pass, readers, {.out = term}, rows); });
  if (stream_.is_divided()) backward_weights();
  through_norm(pass, x, d_input.wait(), d_residual, d_x, own);
}

void BranchInput::backward(const Pass& pass, ConstTensor x, const Readers& readers, ConstTensor d_residual,
                           Tensor d_x, Tensor spare, const EndBuffers& own) const {
  readers.backward_weights(forward(pass, x, spare, own).wait());
  const Tensor d_input = stream_.either(own.stream.received, spare);
  stream_.for_own_rows(spare.rows, [&](Range mine, Range tokens) {
    readers.backward_input(d_input.slice_rows(mine), tokens);
  });
  through_norm(pass, x, d_input, d_residual, d_x, own);
}

void BranchInput::through_norm(const Pass& pass, ConstTensor x, ConstTensor d_input, ConstTensor d_residual,
                               Tensor d_x, const EndBuffers& own) const {
  norm_ ? stream_.norm_backward(pass, *norm_, x, d_input, d_residual, d_x, own.floats)
        : stream_.dropout(pass, {}, d_input, d_residual, d_x);
}

ResidualAdd::ResidualAdd(const Builder& builder, const std::string& branch)
    : stream_(builder),
      dropout_(builder, branch, builder.settings.dropout, builder.settings.sequence,
               builder.settings.residual_multiplier) {
  if (builder.settings.norm_placement != NormPlacement::pre) norm_.emplace(builder, branch + "_post_norm");
}

EndBuffers ResidualAdd::buffers(Arenas& memory) const {
  auto& [saved, scratch] = memory;
  return {norm_ ? stream_.take(saved) : Tensor{}, norm_ ? stream_.take(scratch) : Tensor{},
          stream_.take_whole(scratch), stream_.buffers(scratch), scratch.floats(stream_.norm_floats())};
}

void ResidualAdd::forward(const Pass& pass, ConstTensor residual, Tensor y, const EndBuffers& own) const {
  if (norm_) norm_->forward(pass, own.product, y);
  stream_.dropout(pass, mask(pass), y, residual, y);
}

ResidualStream::AllGather ResidualAdd::backward(const Pass& pass, ConstTensor d_y, Tensor spare,
                                                const EndBuffers& own) const {
  if (dropout_.is_active()) {
    const Tensor d_kept = stream_.either(own.stream.sent, spare);
    stream_.dropout(pass, mask(pass), std::exchange(d_y, d_kept), {}, d_kept);
  }
  if (norm_)
    stream_.norm_backward(pass, *norm_, own.product, std::exchange(d_y, own.d_product), {}, own.d_product,
                          own.floats);
  return stream_.all_gather(pass, d_y, spare);
}

BranchOutput::BranchOutput(const Builder& builder, const std::string& branch, const std::string& product,
                           const Partition& inner, bool biased)
    : parallel_(builder.parallel),
      inner_(inner),
      outputs_(parallel_.partition(builder.settings.hidden)),
      linear_(narrowing(builder, branch + '.' + product, inner, biased)),
      add_(builder, branch) {}

BranchOutput::Gathering BranchOutput::gathering(Arena& arena) const {
  const BatchShape& shape = arena.shape();
  return {arena.per_token(inner_.width), arena.bytes(shape.tokens() * std::max(inner_.width, outputs_.width) *
                                                     bytes_per_element(shape.precision))};
}

EndBuffers BranchOutput::buffers(Arenas& memory) const {
  EndBuffers own = add_.buffers(memory);
  Arena& scratch = memory.scratch;
  if (gathers())
    own.gathering = scratch.bytes(measure(scratch.shape(), [&](Arena& counter) { gathering(counter); }));
  return own;
}

void BranchOutput::multiply(const Pass& pass, ConstTensor inner, ops::Epilogue epilogue, Tensor y,
                            const EndBuffers& own) const {
  const ResidualStream& stream = add_.stream();
  if (gathers()) {
    Arena arena(stream.batch().with_tokens(y.rows), own.gathering);
    const Gathering room = gathering(arena);
    const Range mine = outputs_.of(parallel_.rank());
    if (!epilogue.residual.empty()) epilogue.residual = epilogue.residual.slice_cols(mine);
    parallel_.gather_columns(pass, inner_, inner, room.inner, room.packed);
    linear_.forward(pass, room.inner, y.slice_cols(mine), epilogue);
    return parallel_.gather_columns(pass, outputs_, y.slice_cols(mine), y, room.packed);
  }
  if (!stream.is_divided()) return linear_.forward(pass, inner, y, epilogue);
  const auto sum =
      stream.reduce_scatter(pass, own.whole, y, own.stream.inboxes,
                            [&](Tensor term, Range rows) { linear_.forward(pass, inner, term, {}, rows); });
  if (epilogue.residual.empty()) return static_cast<void>(sum.wait());
  stream.dropout(pass, epilogue.dropout, sum.wait_for_sums(), epilogue.residual, y);
}

void BranchOutput::forward(const Pass& pass, ConstTensor inner, ConstTensor residual, Tensor y,
                           const EndBuffers& own) const {
  if (add_.has_norm()) multiply(pass, inner, {}, own.product, own);
  if (!is_wanted(y)) return;
  add_.has_norm() ? add_.forward(pass, residual, y, own)
                  : multiply(pass, inner, {.residual = residual, .dropout = add_.mask(pass)}, y, own);
}

}  // namespace lockstep::model
