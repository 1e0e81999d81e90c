#include "model/layers/head.hpp"

#include <algorithm>

namespace lockstep::model {

using ops::plain;
using ops::transposed;

namespace {

// Of equal pieces of at most `most`.
Index even_length(Index rows, Index most) { return ceil_div(rows, ceil_div(rows, most)); }

// Each chunk passes over the output matrix three times, so chunks should be long. At `hidden` tokens the
// logits are as large as the table itself.
Index longest_chunk(const Builder& builder) {
  // A GPU multiplies so fast that it takes longer chunks to hide those passes.
  const Index most =
      builder.layout.target == ops::Target::cpu ? std::clamp<Index>(builder.settings.hidden, 256, 512) : 4096;
  return even_length(builder.batch.tokens(), most);
}

// A GPU's library makes a plan for each shape of product, so there should be few.
constexpr Index kGpuGrain = 128;

}  // namespace

Head::Head(const Builder& builder, Table tokens)
    : stream_(builder),
      parallel_(builder.parallel),
      objective_(builder.layout.objective != nullptr ? *builder.layout.objective
                                                     : *builder.settings.family->objective),
      longest_chunk_(longest_chunk(builder)),
      grain_(builder.layout.target == ops::Target::cpu ? 1 : kGpuGrain),
      group_(builder.model.parameters.begin_group()),
      norm_(builder, "final_norm"),
      divisor_(builder, "output", /*rate=*/0, builder.settings.sequence, 1 / builder.settings.logit_divisor),
      cap_(static_cast<float>(builder.settings.logit_cap)),
      table_(builder.settings.tied
                 ? tokens
                 : add_table(builder, "output.weight", builder.settings.vocabulary, /*is_divided=*/true)) {
  // Its errors reach the logits unaveraged.
  builder.model.parameters[table_.weight].coarsest = Precision::q8_0;
}

Head::Scratch Head::scratch(Arena& arena) const {
  const Index tokens = stream_.batch().tokens();
  const Tensor x = arena.per_token(stream_.width());
  const Tensor d_x = arena.per_token(stream_.width());
  return {x,
          d_x,
          stream_.term_precision() == d_x.precision
              ? d_x
              : arena.tensor(tokens, d_x.cols, stream_.term_precision()),
          arena.tensor(longest_chunk_, table_.rows.size()),
          arena.floats(objective_.weigh ? tokens : 0),
          arena.floats(objective_.weigh ? tokens : 0),
          arena.floats(stream_.norm_floats()),
          arena.bytes(objective_.scratch_bytes(longest_chunk_, parallel_.parts())),
          stream_.buffers(arena)};
}

Footprint Head::footprint() const {
  const Index bytes = measure(stream_.batch(), [&](Arena& arena) { scratch(arena); });
  return {.forward_scratch = bytes, .backward_scratch = bytes, .decoding_scratch = stream_.bytes()};
}

void Head::project(const Pass& pass, ConstTensor x, Tensor logits) const {
  pass.kernels.matmul({.a = plain(x),
                       .b = transposed(pass.weights[table_.weight]),
                       .out = logits,
                       .epilogue = {.cap = cap_},
                       .may_round = pass.decoding == nullptr});
}

void Head::predict(const Pass& pass, Tensor logits) const {
  if (logits.empty()) return;
  const Tensor x = stream_.in(pass, pass.input);
  const Tensor normed = stream_.in(pass, pass.scratch).slice_rows({0, logits.rows});
  norm_.forward(pass, x.slice_rows({x.rows - logits.rows, x.rows}), normed);
  divisor_.forward(pass, normed);
  const Tensor mine = logits.slice_cols(table_.rows);
  project(pass, normed, mine);
  parallel_.gather_columns(pass, table_.partition, mine, logits, {});
}

// The host has counted them, so no shape waits for the device. Rows that fill the grain are zeros without a
// target, and one of those gives a micro-batch without any its gradient of zero.
Head::Chunks Head::gather_targets(const Pass& pass, const Scratch& scratch) const {
  const ops::TokenIds tokens = pass.batch[Field::token_of_target];
  const Tensor normed = tokens.empty() ? scratch.x : scratch.d_x;
  const Tensor mine = stream_.either(scratch.stream.sent, normed);
  norm_.forward(pass, stream_.in(pass, pass.input), mine);
  divisor_.forward(pass, mine);
  stream_.all_gather(pass, mine, normed).wait();
  if (tokens.empty()) return {scratch.x.rows, longest_chunk_};
  const Index rows = std::min(round_up(std::max<Index>(pass.batch.counted, 1), grain_), tokens.size);
  pass.kernels.embed_forward({tokens, normed}, {}, scratch.x.slice_rows({0, rows}));
  return {rows, std::min(round_up(even_length(rows, longest_chunk_), grain_), longest_chunk_)};
}

ConstTensor Head::score(const Pass& pass, const Scratch& scratch, Range rows) const {
  const Tensor logits = scratch.logits.slice_rows({0, rows.size()});
  project(pass, scratch.x.slice_rows(rows), logits);
  const Vector<float> losses = weighs(pass) ? scratch.losses : pass.batch.metric(0);
  objective_.apply(pass, {logits, rows, losses.slice(rows), table_.rows.begin, parallel_, parts(),
                          scratch.of_objective, cap_, objective_.z_loss});
  return logits;
}

void Head::forward(const Pass& pass) const {
  if (pass.decoding != nullptr) return predict(pass, pass.decoding->logits);
  Arena arena(stream_.batch(), pass.scratch);
  const Scratch buffers = scratch(arena);
  const Chunks chunks = gather_targets(pass, buffers);
  for (Index chunk = 0; chunk < chunks.count(); ++chunk) score(pass, buffers, chunks[chunk]);
  if (weighs(pass)) objective_.weigh(pass, buffers.losses, buffers.weights);
}

void Head::backward_table(const Pass& pass, ConstTensor x, ConstTensor d_logits, bool accumulate) const {
  pass.kernels.matmul({.a = transposed(d_logits),
                       .b = plain(x),
                       .out = pass.gradients[table_.weight],
                       .accumulate = accumulate,
                       .may_round = true});
}

// The table's gradient adds the rows up, and so needs the logits again, but for the last chunk's, which are
// still there.
void Head::backward_table_with_weights(const Pass& pass, const Scratch& scratch, const Chunks& chunks) const {
  objective_.weigh(pass, scratch.losses, scratch.weights);
  if (pass.gradients[table_.weight].empty()) return;
  for (Index chunk = chunks.count() - 1; chunk >= 0; --chunk) {
    const Range rows = chunks[chunk];
    const bool is_last = rows.end == chunks.rows;
    if (!is_last) score(pass, scratch, rows);
    pass.kernels.scale_rows(scratch.weights.slice(rows), scratch.x.slice_rows(rows));
    backward_table(pass, scratch.x.slice_rows(rows), scratch.logits.slice_rows({0, rows.size()}), !is_last);
  }
}

// A token's gradient can take its target's weight afterwards.
void Head::apply_weights(const Pass& pass, const Scratch& scratch, Tensor d_normed) const {
  const auto column = [](Vector<float> values) {
    return dense_tensor(row_of(values).data, Precision::fp32, values.size, 1);
  };
  const ops::TokenIds targets = pass.batch[Field::target_of_token];
  const Vector<float> by_token = targets.empty() ? scratch.weights : scratch.losses;
  if (!targets.empty()) pass.kernels.embed_forward({targets, column(scratch.weights)}, {}, column(by_token));
  stream_.for_own_rows(by_token.size, [&](Range mine, Range tokens) {
    pass.kernels.scale_rows(by_token.slice(tokens), d_normed.slice_rows(mine));
  });
}

void Head::backward(const Pass& pass) const {
  Arena arena(stream_.batch(), pass.scratch);
  const Scratch buffers = scratch(arena);
  const Chunks chunks = gather_targets(pass, buffers);
  for (Index chunk = 0; chunk < chunks.count(); ++chunk) {
    const Range rows = chunks[chunk];
    const ConstTensor d_logits = score(pass, buffers, rows);
    if (!objective_.weigh) backward_table(pass, buffers.x.slice_rows(rows), d_logits, chunk > 0);
    pass.kernels.matmul({.a = plain(d_logits),
                         .b = plain(pass.weights[table_.weight]),
                         .out = buffers.d_term.slice_rows(rows),
                         .parts = parts(),
                         .may_round = true});
  }
  if (objective_.weigh) backward_table_with_weights(pass, buffers, chunks);
  if (!pass.tied_rows.empty()) hand_over_tied_rows(pass, table_);

  // Back to the tokens' own rows, with zeros for those without a target.
  const ops::TokenIds targets = pass.batch[Field::target_of_token];
  const Tensor by_token = targets.empty() ? buffers.d_x : buffers.x;
  const auto spread = [&](Tensor term, Range rows) {
    if (!targets.empty())
      return pass.kernels.embed_forward({targets.slice(rows), buffers.d_term}, {}, term.slice_rows(rows));
    if (term.data != buffers.d_term.data)
      pass.kernels.convert(buffers.d_term.slice_rows(rows), term.slice_rows(rows));
  };
  const Tensor d_normed = stream_.either(buffers.stream.received, by_token);
  stream_.reduce_scatter(pass, by_token, d_normed, buffers.stream.inboxes, spread).wait();
  if (objective_.weigh) apply_weights(pass, buffers, d_normed);
  stream_.norm_backward(pass, norm_, stream_.in(pass, pass.input),
                        divisor_.backward(pass, d_normed, d_normed), {}, stream_.in(pass, pass.d_input),
                        buffers.of_norm);
}

}  // namespace lockstep::model
