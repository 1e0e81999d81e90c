#include "model/units.hpp"

#include <algorithm>

#include "ops/gpu.hpp"

namespace lockstep::model {

using ops::plain;
using ops::transposed;

Table add_table(ParameterList& parameters, const std::string& name, Index rows, const Settings& settings) {
  return {
      parameters.begin_group(Formed::in_parts),
      parameters.add(name, {rows, settings.hidden}, {.deviation = static_cast<float>(settings.init_std)})};
}

Embedding::Embedding(ParameterList& parameters, const Settings& settings, const Stream& stream, Table tokens,
                     RandomKey dropout_key)
    : stream_(stream),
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
  return {.output = stream_.bytes(), .backward_scratch = dropout_.drops() ? stream_.bytes() : 0};
}

void Embedding::forward(const Pass& pass) const {
  const Tensor x = stream_.of(pass).in(pass.output);
  const Tensor positions = positions_ ? pass.weights[positions_->weight] : Tensor{};
  pass.kernels.embed_forward({pass.batch.inputs, pass.weights[tokens_.weight]},
                             {pass.batch.positions, positions}, x);
  if (const ops::Dropout mask = dropout_.mask(pass); mask.active()) pass.kernels.dropout(mask, x, x);
}

void Embedding::backward(const Pass& pass) const {
  const ConstTensor d_x = dropout_.backward(pass, stream_.in(pass.d_output), stream_.in(pass.scratch));
  pass.kernels.embed_backward(pass.batch.inputs, 0, d_x, pass.gradients[tokens_.weight], pass.adds_to_tied);
  if (positions_)
    pass.kernels.embed_backward(pass.batch.positions, 0, d_x, pass.gradients[positions_->weight], false);
}

Block::Block(ParameterList& parameters, const std::string& name, const Settings& settings,
             const Stream& stream, RandomKey dropout_key)
    : stream_(stream),
      group_(parameters.begin_group()),
      attention_(parameters, name, settings, dropout_key),
      mlp_(parameters, name, settings, dropout_key) {}

Block::Saved Block::saved(Carver& carver) const {
  return {attention_.saved(carver), carver.per_token(stream_.hidden), mlp_.saved(carver)};
}

template <class Branch>
BranchScratch Block::scratch(const Branch& branch, const Pass& pass) const {
  Carver carver(stream_.of(pass).batch, pass.scratch);
  return branch.scratch(carver);
}

Footprint Block::footprint() const {
  const Index scratch_bytes =
      std::max(measure(stream_.batch, [&](Carver& carver) { attention_.scratch(carver); }),
               measure(stream_.batch, [&](Carver& carver) { mlp_.scratch(carver); }));
  return {
      .output = stream_.bytes(),
      .saved = measure(stream_.batch, [&](Carver& carver) { saved(carver); }),
      .forward_scratch = scratch_bytes,
      .backward_scratch = scratch_bytes,
      .decoding_scratch = scratch_bytes,
      .cache_per_position = attention_.cached_per_position() * bytes_per_element(stream_.batch.precision)};
}

void Block::forward(const Pass& pass) const {
  const Stream stream = stream_.of(pass);
  Carver carver(stream.batch, pass.saved);
  const Saved kept = saved(carver);
  attention_.forward(pass, stream.in(pass.input), kept.attention, scratch(attention_, pass), kept.between);
  mlp_.forward(pass, kept.between, kept.mlp, scratch(mlp_, pass), stream.in(pass.output));
}

void Block::backward(const Pass& pass) const {
  Carver carver(stream_.batch, pass.saved);
  const Saved kept = saved(carver);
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

Head::Head(ParameterList& parameters, const Settings& settings, const Stream& stream, Table tokens)
    : stream_(stream),
      vocabulary_(settings.vocabulary),
      chunk_(tokens_per_chunk(stream)),
      group_(parameters.begin_group()),
      norm_(parameters, "final_norm", settings),
      table_(settings.tied ? tokens : add_table(parameters, "output.weight", vocabulary_, settings)) {}

Head::Scratch Head::scratch(Carver& carver) const {
  return {carver.per_token(stream_.hidden), carver.tensor(chunk_, vocabulary_),
          carver.floats(ops::layer_norm_scratch(stream_.batch.tokens(), stream_.hidden))};
}

Footprint Head::footprint() const {
  const Index bytes = measure(stream_.batch, [&](Carver& carver) { scratch(carver); });
  return {.forward_scratch = bytes, .backward_scratch = bytes, .decoding_scratch = stream_.bytes()};
}

template <class Use>
void Head::for_each_chunk(const Pass& pass, const Scratch& scratch, const Use& use) const {
  const MicroBatch& batch = pass.batch;
  norm_.forward(pass, stream_.in(pass.input), scratch.normed);
  for (Index chunk = 0; chunk < ceil_div(scratch.normed.rows, chunk_); ++chunk) {
    const Range tokens = piece_of(scratch.normed.rows, chunk_, chunk);
    const Tensor logits = scratch.logits.slice_rows({0, tokens.size()});
    pass.kernels.matmul(
        {plain(scratch.normed.slice_rows(tokens)), transposed(pass.weights[table_.weight]), logits});
    pass.kernels.cross_entropy(logits, batch.targets.slice(tokens), batch.loss_gradient,
                               batch.losses.slice(tokens));
    use(tokens, logits);
  }
}

void Head::predict(const Pass& pass, Tensor logits) const {
  if (logits.empty()) return;
  const Tensor x = stream_.of(pass).in(pass.input);
  const Tensor normed = stream_.in(pass.scratch).slice_rows({0, logits.rows});
  norm_.forward(pass, x.slice_rows({x.rows - logits.rows, x.rows}), normed);
  pass.kernels.matmul({plain(normed), transposed(pass.weights[table_.weight]), logits});
}

void Head::forward(const Pass& pass) const {
  if (pass.decoding != nullptr) return predict(pass, pass.decoding->logits);
  Carver carver(stream_.batch, pass.scratch);
  for_each_chunk(pass, scratch(carver), [](Range /*tokens*/, ConstTensor /*d_logits*/) {});
}

void Head::backward(const Pass& pass) const {
  Carver carver(stream_.batch, pass.scratch);
  const Scratch buffers = scratch(carver);
  for_each_chunk(pass, buffers, [&](Range tokens, ConstTensor d_logits) {
    const Tensor normed = buffers.normed.slice_rows(tokens);
    pass.kernels.matmul({transposed(d_logits), plain(normed), pass.gradients[table_.weight],
                         /*accumulate=*/tokens.begin > 0});
    // These rows have served, and take their own gradient.
    pass.kernels.matmul({plain(d_logits), plain(pass.weights[table_.weight]), normed});
  });
  norm_.backward(pass, stream_.in(pass.input), buffers.normed, {}, stream_.in(pass.d_input), buffers.floats);
}

}  // namespace lockstep::model
