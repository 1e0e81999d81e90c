#include "model/units.hpp"

#include <algorithm>

#include "ops/gpu.hpp"

namespace lockstep::model {

using ops::plain;
using ops::transposed;

Table add_table(ParameterList& parameters, const std::string& name, Index rows, const Settings& settings,
                const Split& split) {
  const Range share = split.share(rows);
  const Index hidden = settings.hidden;
  return {parameters.begin_group(GradientType::fp32),
          parameters.add({.name = name,
                          .shape = {rows, hidden},
                          .initial = {.deviation = static_cast<float>(settings.init_std)},
                          .held = split.is_whole() ? Selection() : Selection({share}, {0, hidden}, hidden)}),
          split.shares(rows), share};
}

Embedding::Embedding(ParameterList& parameters, const Settings& settings, const Stream& stream,
                     const Split& split, Table tokens, RandomKey dropout_key)
    : stream_(stream),
      exchange_(split, stream.batch, stream.hidden),
      tokens_(tokens),
      dropout_(dropout_key, "embedding", settings.dropout, settings.sequence) {
  if (settings.positions == Positions::learned)
    positions_ = add_table(parameters, "embedding.positions", settings.max_positions, settings);
}

std::vector<GroupId> Embedding::groups() const {
  if (!positions_) return {tokens_.group};
  return {tokens_.group, positions_->group};
}

Footprint Embedding::footprint() const {
  return {.output = stream_.bytes(),
          .forward_scratch = exchange_.scratch_bytes(),
          .backward_scratch = dropout_.drops() ? stream_.bytes() : 0,
          .decoding_scratch = exchange_.scratch_bytes()};
}

void Embedding::forward(const Pass& pass) const {
  const Tensor x = stream_.of(pass).in(pass.output);
  const Tensor positions = positions_ && exchange_.is_first() ? pass.weights[positions_->weight] : Tensor{};
  pass.kernels.embed_forward({pass.batch.inputs, pass.weights[tokens_.weight], tokens_.rows.begin},
                             {pass.batch.positions, positions}, x);
  exchange_.add_up(pass, x, pass.scratch);
  dropout_.forward(pass, x);
}

void Embedding::backward(const Pass& pass) const {
  const ConstTensor d_x = dropout_.backward(pass, stream_.in(pass.d_output), stream_.in(pass.scratch));
  pass.kernels.embed_backward(pass.batch.inputs, tokens_.rows.begin, d_x, pass.gradients[tokens_.weight],
                              pass.adds_to_tied);
  if (positions_)
    pass.kernels.embed_backward(pass.batch.positions, 0, d_x, pass.gradients[positions_->weight], false);
}

Block::Block(ParameterList& parameters, const std::string& name, const Settings& settings,
             const Stream& stream, const Split& split, RandomKey dropout_key)
    : stream_(stream),
      exchange_(split, stream.batch, stream.hidden),
      group_(parameters.begin_group()),
      attention_(parameters, name, settings, split, exchange_, dropout_key),
      mlp_(parameters, name, settings, split, exchange_, dropout_key) {}

Block::Saved Block::saved(Arena& arena) const {
  return {attention_.saved(arena), arena.per_token(stream_.hidden), mlp_.saved(arena)};
}

template <class Branch>
BranchScratch Block::scratch(const Branch& branch, const Pass& pass) const {
  Arena arena(stream_.of(pass).batch, pass.scratch);
  return branch.scratch(arena);
}

Footprint Block::footprint() const {
  const Index scratch_bytes =
      std::max(measure(stream_.batch, [&](Arena& arena) { attention_.scratch(arena); }),
               measure(stream_.batch, [&](Arena& arena) { mlp_.scratch(arena); }));
  return {
      .output = stream_.bytes(),
      .saved = measure(stream_.batch, [&](Arena& arena) { saved(arena); }),
      .forward_scratch = scratch_bytes,
      .backward_scratch = scratch_bytes,
      .decoding_scratch = scratch_bytes,
      .cache_per_position = attention_.cached_per_position() * bytes_per_element(stream_.batch.precision)};
}

void Block::forward(const Pass& pass) const {
  const Stream stream = stream_.of(pass);
  Arena arena(stream.batch, pass.saved);
  const Saved kept = saved(arena);
  attention_.forward(pass, stream.in(pass.input), kept.attention, scratch(attention_, pass), kept.between);
  mlp_.forward(pass, kept.between, kept.mlp, scratch(mlp_, pass), stream.in(pass.output));
}

void Block::backward(const Pass& pass) const {
  Arena arena(stream_.batch, pass.saved);
  const Saved kept = saved(arena);
  const Tensor d_x = stream_.in(pass.d_input);
  mlp_.backward(pass, kept.between, kept.mlp, scratch(mlp_, pass), stream_.in(pass.d_output), d_x);
  attention_.backward(pass, stream_.in(pass.input), kept.attention, scratch(attention_, pass), d_x, d_x);
}

namespace {

// Each chunk passes over the output matrix three times, so chunks should be long. At `hidden` tokens the
// logits are as large as the table itself.
Index tokens_per_chunk(const Stream& stream) {
  const Index tokens = stream.batch.tokens();
  // A GPU multiplies so fast that it takes longer chunks to hide those passes.
  const Index most = ops::target == ops::Target::cpu ? std::clamp<Index>(stream.hidden, 256, 512) : 4096;
  return ceil_div(tokens, ceil_div(tokens, most));
}

}  // namespace

Head::Head(ParameterList& parameters, const Settings& settings, const Stream& stream, const Split& split,
           Table tokens)
    : stream_(stream),
      exchange_(split, stream.batch, stream.hidden),
      chunk_(tokens_per_chunk(stream)),
      group_(parameters.begin_group()),
      norm_(parameters, "final_norm", settings),
      table_(settings.tied ? tokens
                           : add_table(parameters, "output.weight", settings.vocabulary, settings, split)) {}

Head::Scratch Head::scratch(Arena& arena) const {
  const Index summaries = exchange_.parts() > 1 ? exchange_.parts() * chunk_ : 0;
  return {arena.per_token(stream_.hidden), arena.tensor(chunk_, table_.rows.size()),
          arena.floats(ops::layer_norm_scratch(stream_.batch.tokens(), stream_.hidden)),
          arena.bytes(summaries * Index{sizeof(ops::LogitSummary)}), arena.bytes(exchange_.scratch_bytes())};
}

Footprint Head::footprint() const {
  const Index bytes = measure(stream_.batch, [&](Arena& arena) { scratch(arena); });
  return {.forward_scratch = bytes, .backward_scratch = bytes, .decoding_scratch = stream_.bytes()};
}

void Head::cross_entropy(const Pass& pass, Range tokens, Tensor logits, Memory summaries) const {
  const ops::TokenIds targets = pass.batch.targets.slice(tokens);
  const Vector<float> losses = pass.batch.losses.slice(tokens);
  if (exchange_.parts() == 1)
    return pass.kernels.cross_entropy(logits, targets, pass.batch.loss_gradient, losses);

  constexpr Index kFloats = sizeof(ops::LogitSummary) / sizeof(float);
  const Index count = tokens.size();
  const ops::LogitPart part{logits, table_.rows.begin, targets};
  const Matrix<ops::LogitSummary> all{vector_of<ops::LogitSummary>(summaries).data, exchange_.parts(), count,
                                      count};
  pass.kernels.summarise_logits(part, {all.row(exchange_.part()), count});
  exchange_.gather_rows(pass, dense_tensor(summaries.data, Precision::fp32, all.rows, count * kFloats));
  pass.kernels.finish_cross_entropy(part, all, pass.batch.loss_gradient, losses);
}

template <class Use>
void Head::for_each_chunk(const Pass& pass, const Scratch& scratch, const Use& use) const {
  norm_.forward(pass, stream_.in(pass.input), scratch.normed);
  for (Index chunk = 0; chunk < ceil_div(scratch.normed.rows, chunk_); ++chunk) {
    const Range tokens = piece_of(scratch.normed.rows, chunk_, chunk);
    const Tensor logits = scratch.logits.slice_rows({0, tokens.size()});
    pass.kernels.matmul(
        {plain(scratch.normed.slice_rows(tokens)), transposed(pass.weights[table_.weight]), logits});
    cross_entropy(pass, tokens, logits, scratch.summaries);
    use(tokens, logits);
  }
}

void Head::predict(const Pass& pass, Tensor logits) const {
  if (logits.empty()) return;
  const Tensor x = stream_.of(pass).in(pass.input);
  const Tensor normed = stream_.in(pass.scratch).slice_rows({0, logits.rows});
  norm_.forward(pass, x.slice_rows({x.rows - logits.rows, x.rows}), normed);
  const Tensor mine = logits.slice_cols(table_.rows);
  pass.kernels.matmul({plain(normed), transposed(pass.weights[table_.weight]), mine});
  exchange_.gather_columns(pass, table_.shares, mine, logits, {});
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
  exchange_.add_up(pass, buffers.normed, buffers.messages);
  norm_.backward(pass, stream_.in(pass.input), buffers.normed, {}, stream_.in(pass.d_input), buffers.floats);
}

}  // namespace lockstep::model
