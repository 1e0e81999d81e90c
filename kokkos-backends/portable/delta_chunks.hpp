#pragma once

#include <cmath>

#include "ops/recurrence.hpp"
#include "portable/passes.hpp"

// The gated delta rule as products of small matrices, for every back end. For one head and a chunk of tokens
// that begins with the state S, let D[i, j] be the decay from token j to token i, gamma[i] that from S to
// token i, and delta[j] that from token j to the chunk's end. With rows scaled by the vectors,
//
//   U = (I + beta (K K^T * D below the diagonal))^-1 beta (V - gamma K S)      what each token writes
//   O = gamma Q S + (Q K^T * D) U                   the next S = gamma[last] S + K^T delta U
//
// A document's first token has the decay 0, so documents need nothing else.
namespace lockstep::portable {

using Block = Matrix<float>;

// Which factor of a product is stored transposed.
enum class Transposed { none, a, b };

// Part of a head's values. A column of the state depends on no other, so strips of any width give the same
// bits.
struct DeltaStrip {
  Index sequence;  // a sample, or a slot
  Index head;
  Range cols;

  // Task `number`, counted through all strips of all heads of all sequences.
  LOCKSTEP_KERNEL_FUNCTION static DeltaStrip of(const ops::DeltaShape& shape, Index width, Index number) {
    const Index strips = ceil_div(shape.value_size, width);
    return {number / strips / shape.value_heads, number / strips % shape.value_heads,
            piece_of(shape.value_size, width, number % strips)};
  }
  static Index count(const ops::DeltaShape& shape, Index width, Index sequences) {
    return sequences * shape.value_heads * ceil_div(shape.value_size, width);
  }
};

// What the backward pass works with beside the rule's own operands.
struct DeltaBackward {
  ConstTensor d_out;
  ops::DeltaInputs<Tensor> d;
  Vector<float> d_states;             // as DeltaRule::states, but after each chunk
  Tensor d_residual;                  // fp32, as d_out: of beta (V - gamma K S)
  Tensor a_log_terms, dt_bias_terms;  // fp32, [tokens, value_heads]

  DeltaBackward(const ops::DeltaRule& rule, ConstTensor d_output, const ops::DeltaInputs<Tensor>& d_inputs,
                Vector<float> scratch)
      : d_out(d_output), d(d_inputs), d_states(scratch.slice({0, rule.states.size})) {
    const Index width = d_out.cols;
    const Index heads = rule.shape.value_heads;
    const Tensor rest = dense_tensor(row_of(scratch.slice({d_states.size, scratch.size})).data,
                                     Precision::fp32, d_out.rows, width + 2 * heads);
    d_residual = rest.slice_cols({0, width});
    a_log_terms = rest.slice_cols({width, width + heads});
    dt_bias_terms = rest.slice_cols({width + heads, rest.cols});
  }

  void add_up_terms(ops::Target target) const {
    if (!d.a_log.empty()) sum_rows(target, a_log_terms, d_out.rows, d.a_log);
    if (!d.dt_bias.empty()) sum_rows(target, dt_bias_terms, d_out.rows, d.dt_bias);
  }
};

// `Threads` work together on one task, and are all done when one of their functions returns:
//   each(rows, cols, f)                     f(i, j) for each element
//   dots(a, b, f)                           f(i, row i of a . row i of b)
//   multiply(a, b, c, transposed, adds)     c = a b, or c += a b
//   read(tensor, row, col, block)           and write(block, tensor, row, col)
template <class Threads>
class DeltaChunks {
 public:
  // `memory` is DeltaShape::team_workspace.
  LOCKSTEP_KERNEL_FUNCTION DeltaChunks(const Threads& threads, const ops::DeltaRule& rule, float* memory)
      : threads_(threads), rule_(rule), shape_(rule.shape), memory_(memory), stride_(shape_.team_stride()) {}

  LOCKSTEP_KERNEL_FUNCTION void forward(const DeltaStrip& strip) {
    const Block state = own_state(strip);
    clear(state);
    for (Index chunk = 0; chunk < rule_.chunks(); ++chunk) {
      const Range whole = tokens_of(strip.sequence, chunk);
      for (Range run{whole.begin, whole.begin}; run.begin < whole.end; run.begin = run.end) {
        for (++run.end; run.end < whole.end && !rule_.lineage.forks(run.end);) ++run.end;
        if (rule_.lineage.forks(run.begin)) return_to_fork(strip, run.begin);
        if (run.begin == whole.begin) copy(state, kept(rule_.states, strip, chunk));
        advance(strip, run, /*writes_out=*/true);
      }
    }
  }

  // The first half of the backward pass: the gradients of the states and the residuals, from the last chunk.
  LOCKSTEP_KERNEL_FUNCTION void backward_states(const DeltaStrip& strip, const DeltaBackward& backward) {
    const Block d_state = own_state(strip);
    clear(d_state);
    for (Index chunk = rule_.chunks() - 1; chunk >= 0; --chunk) {
      copy(d_state, kept(backward.d_states, strip, chunk));
      prepare(strip.head, tokens_of(strip.sequence, chunk));
      const Index width = strip.cols.size();
      const Block d_o = rows(Buffer::out, width), d_u = rows(Buffer::u, width),
                  d_r = rows(Buffer::residual, width);
      const float *const beta = vector(PerToken::beta), *const gamma = vector(PerToken::gamma);
      threads_.read(backward.d_out, first_, value_col(strip), d_o);
      multiply(keys(Buffer::k), d_state, d_u);
      scale_rows(delta(), d_u);
      add_product(square(Buffer::p), d_o, d_u, Transposed::a);
      multiply(square(Buffer::inverse), d_u, d_r, Transposed::a);
      threads_.write(d_r, backward.d_residual, first_, value_col(strip));
      if (chunk == 0) return;
      threads_.each(size_, width, [=](Index i, Index j) {
        d_o(i, j) *= gamma[i];
        d_r(i, j) *= -gamma[i] * beta[i];
      });
      fade(d_state);
      add_product(keys(Buffer::q), d_o, d_state, Transposed::a);
      add_product(keys(Buffer::k), d_r, d_state, Transposed::a);
    }
  }

  // The second half, in which chunks need nothing of each other. Tasks are [samples, chunks, key heads].
  LOCKSTEP_KERNEL_FUNCTION void backward_inputs(Index task, const DeltaBackward& backward) {
    const Index key_head = task % shape_.key_heads;
    const Index chunk = task / shape_.key_heads % rule_.chunks();
    const Index sample = task / shape_.key_heads / rule_.chunks();
    read_keys(key_head, tokens_of(sample, chunk));
    multiply_keys();
    const Block q = keys(Buffer::q), k = keys(Buffer::k), d_q = keys(Buffer::dq), d_k = keys(Buffer::dk);
    const Block d_qk = square(Buffer::dqk), d_kk = square(Buffer::dkk);
    clear(d_q);
    clear(d_k);
    clear(d_qk);
    clear(d_kk);
    for (Index head = key_head * shape_.group(); head < (key_head + 1) * shape_.group(); ++head)
      backward_head({sample, head, {0, shape_.value_size}}, chunk, backward);
    add_product(d_qk, k, d_q);
    add_product(d_qk, q, d_k, Transposed::a);
    add_product(d_kk, k, d_k);
    add_product(d_kk, k, d_k, Transposed::a);
    normalise_backward(q, vector(PerToken::q_scale), 1 / static_cast<float>(shape_.key_size), d_q);
    normalise_backward(k, vector(PerToken::k_scale), 1, d_k);
    threads_.write(d_q, backward.d.qkv, first_, key_head * shape_.key_size);
    threads_.write(d_k, backward.d.qkv, first_, shape_.key_width() + key_head * shape_.key_size);
  }

  // Token by token, so that no bit depends on where a prompt is cut.
  LOCKSTEP_KERNEL_FUNCTION void decode(const DeltaStrip& strip, const ops::Continuation& next) {
    const Block state = of_strip(next.states.row(strip.sequence), strip);
    const Index width = strip.cols.size();
    // A token's q and k are the two rows of one factor, and so are what they read from the state.
    const Block qk{rows(Buffer::q, 0).data, 2, shape_.key_size, ops::kDeltaChunk * stride_};
    const Block recalled{rows(Buffer::recalled, 0).data, 2, width, stride_};
    const float *const decay = vector(PerToken::decay), *const beta = vector(PerToken::beta);
    float* const overlap = vector(PerToken::gamma);
    for (Index token = 0; token < next.slots.size; ++token) {
      if (next.slots[token] != strip.sequence) continue;
      if (next.positions[token] == 0) clear(state);
      read_keys(strip.head / shape_.group(), {token, token + 1});
      read_gates(strip.head);
      const Block k = keys(Buffer::k), u = rows(Buffer::u, width), o = rows(Buffer::out, width);
      threads_.read(rule_.in.qkv, token, 2 * shape_.key_width() + value_col(strip), u);
      threads_.dots(keys(Buffer::q), k, [=](Index /*i*/, float dot) { *overlap = dot; });
      multiply(qk, state, recalled);
      const float a = *decay, b = *beta, c = *overlap;
      threads_.each(1, width, [=](Index /*i*/, Index j) {
        u(0, j) = b * (u(0, j) - a * recalled(1, j));
        o(0, j) = a * recalled(0, j) + c * u(0, j);
      });
      threads_.each(state.rows, width,
                    [=](Index i, Index j) { state(i, j) = a * state(i, j) + k(0, i) * u(0, j); });
      threads_.write(o, rule_.out, token, value_col(strip));
    }
  }

 private:
  // Each has a row for each token of the chunk.
  // clang-format off
  enum class Buffer {
    q, k, dq, dk, term,                       // key_size wide
    qk, kk, dqk, dkk, d, lower, inverse, p,   // square
    residual, recalled, u, out,               // a strip wide
    vectors, end
  };
  // clang-format on
  static_assert(static_cast<Index>(Buffer::end) == ops::DeltaShape::kTeamMatrices);
  // The rows of Buffer::vectors.
  enum class PerToken { q_scale, k_scale, beta, log_decay, decay, gamma, d_beta, d_gamma, dots };

  LOCKSTEP_KERNEL_FUNCTION Block rows(Buffer buffer, Index cols) const {
    return {memory_ + static_cast<Index>(buffer) * ops::kDeltaChunk * stride_, size_, cols, stride_};
  }
  LOCKSTEP_KERNEL_FUNCTION Block keys(Buffer buffer) const { return rows(buffer, shape_.key_size); }
  LOCKSTEP_KERNEL_FUNCTION Block square(Buffer buffer) const { return rows(buffer, size_); }
  LOCKSTEP_KERNEL_FUNCTION float* vector(PerToken which) const {
    return rows(Buffer::vectors, 0).row(static_cast<Index>(which));
  }
  LOCKSTEP_KERNEL_FUNCTION const float* delta() const { return square(Buffer::d).row(size_ - 1); }
  LOCKSTEP_KERNEL_FUNCTION Block own_state(const DeltaStrip& strip) const {
    return {rows(Buffer::end, 0).data, shape_.key_size, strip.cols.size(), stride_};
  }
  LOCKSTEP_KERNEL_FUNCTION Block of_strip(float* all_heads, const DeltaStrip& strip) const {
    const Index stride = shape_.state_stride();
    return {all_heads + strip.head * shape_.key_size * stride + strip.cols.begin, shape_.key_size,
            strip.cols.size(), stride};
  }
  LOCKSTEP_KERNEL_FUNCTION Block kept(Vector<float> states, const DeltaStrip& strip, Index chunk) const {
    return of_strip(&states[(strip.sequence * rule_.chunks() + chunk) * shape_.state()], strip);
  }
  LOCKSTEP_KERNEL_FUNCTION Range tokens_of(Index sample, Index chunk) const {
    const Index top = sample * rule_.lineage.sequence;
    const Range within = piece_of(rule_.lineage.sequence, ops::kDeltaChunk, chunk);
    return {top + within.begin, top + within.end};
  }
  LOCKSTEP_KERNEL_FUNCTION Index value_col(const DeltaStrip& strip) const {
    return strip.head * shape_.value_size + strip.cols.begin;
  }

  LOCKSTEP_KERNEL_FUNCTION static float at(const ConstTensor& from, Index row, Index col) {
    const Index index = row * from.stride + col;
    if (from.precision == Precision::bf16) return reinterpret_cast<const Bfloat16*>(from.data)[index];
    if (from.precision == Precision::fp16) return reinterpret_cast<const Float16*>(from.data)[index];
    return reinterpret_cast<const float*>(from.data)[index];
  }
  // Products of decays would pass through the denormals, which are slow.
  LOCKSTEP_KERNEL_FUNCTION static float unless_faded(float x) { return std::fabs(x) < 0x1p-48F ? 0 : x; }
  LOCKSTEP_KERNEL_FUNCTION static float sigmoid(float x) { return 1 / (1 + math::exp(-x)); }

  LOCKSTEP_KERNEL_FUNCTION void multiply(Block a, Block b, Block c,
                                         Transposed which = Transposed::none) const {
    threads_.multiply(a, b, c, which, /*adds=*/false);
  }
  LOCKSTEP_KERNEL_FUNCTION void add_product(Block a, Block b, Block c,
                                            Transposed which = Transposed::none) const {
    threads_.multiply(a, b, c, which, /*adds=*/true);
  }
  LOCKSTEP_KERNEL_FUNCTION void clear(Block x) const {
    threads_.each(x.rows, x.cols, [=](Index i, Index j) { x(i, j) = 0; });
  }
  LOCKSTEP_KERNEL_FUNCTION void copy(Block from, Block to) const {
    threads_.each(to.rows, to.cols, [=](Index i, Index j) { to(i, j) = from(i, j); });
  }
  LOCKSTEP_KERNEL_FUNCTION void scale_rows(const float* factors, Block x) const {
    threads_.each(x.rows, x.cols, [=](Index i, Index j) { x(i, j) *= factors[i]; });
  }
  // By the whole chunk's decay.
  LOCKSTEP_KERNEL_FUNCTION void fade(Block state) const {
    const float factor = vector(PerToken::gamma)[size_ - 1];
    threads_.each(state.rows, state.cols, [=](Index i, Index j) { state(i, j) *= factor; });
  }

  // Gives each row the squared length `square`, and keeps the factors.
  LOCKSTEP_KERNEL_FUNCTION void normalise(Block x, float* scales, float square) const {
    constexpr float kEpsilon = 1e-6F;
    threads_.dots(x, x, [=](Index i, float sum) { scales[i] = std::sqrt(square / (sum + kEpsilon)); });
    scale_rows(scales, x);
  }
  LOCKSTEP_KERNEL_FUNCTION void normalise_backward(Block y, const float* scales, float square,
                                                   Block d) const {
    float* const along = vector(PerToken::dots);
    threads_.dots(y, d, [=](Index i, float dot) { along[i] = dot / square; });
    threads_.each(d.rows, d.cols,
                  [=](Index i, Index j) { d(i, j) = scales[i] * (d(i, j) - along[i] * y(i, j)); });
  }

  // Begins a chunk.
  LOCKSTEP_KERNEL_FUNCTION void read_keys(Index key_head, Range tokens) {
    first_ = tokens.begin;
    size_ = tokens.size();
    threads_.read(rule_.in.qkv, first_, key_head * shape_.key_size, keys(Buffer::q));
    threads_.read(rule_.in.qkv, first_, shape_.key_width() + key_head * shape_.key_size, keys(Buffer::k));
    normalise(keys(Buffer::q), vector(PerToken::q_scale), 1 / static_cast<float>(shape_.key_size));
    normalise(keys(Buffer::k), vector(PerToken::k_scale), 1);
  }

  LOCKSTEP_KERNEL_FUNCTION void multiply_keys() const {
    multiply(keys(Buffer::q), keys(Buffer::k), square(Buffer::qk), Transposed::b);
    multiply(keys(Buffer::k), keys(Buffer::k), square(Buffer::kk), Transposed::b);
  }

  LOCKSTEP_KERNEL_FUNCTION void read_gates(Index head) const {
    const ops::DeltaInputs<ConstTensor>& in = rule_.in;
    const float rate = math::exp(at(in.a_log, 0, head));
    const float bias = at(in.dt_bias, 0, head);
    threads_.each(1, size_, [&](Index /*row*/, Index i) {
      const float x = at(in.decay, first_ + i, head) + bias;
      const float softplus = std::fmax(x, 0.0F) + math::log1p(math::exp(-std::fabs(x)));
      vector(PerToken::log_decay)[i] = -rate * softplus;
      vector(PerToken::decay)[i] = unless_faded(math::exp(-rate * softplus));
      vector(PerToken::beta)[i] = sigmoid(at(in.beta, first_ + i, head));
    });
  }

  // D, gamma, P = Q K^T * D, and the inverse. D is built from products, where differences of summed
  // logarithms would cancel.
  LOCKSTEP_KERNEL_FUNCTION void couple(Index head) const {
    read_gates(head);
    const Block d = square(Buffer::d), lower = square(Buffer::lower), inverse = square(Buffer::inverse),
                p = square(Buffer::p);
    const Block qk = square(Buffer::qk), kk = square(Buffer::kk);
    float *const decay = vector(PerToken::decay), *const gamma = vector(PerToken::gamma);
    const float* const beta = vector(PerToken::beta);
    clear(d);
    clear(inverse);
    threads_.each(1, size_, [&](Index /*row*/, Index i) {
      d(i, i) = inverse(i, i) = 1;
      if (rule_.lineage.first(first_ + i) == first_ + i) decay[i] = 0;
    });
    for (Index i = 1; i < size_; ++i)
      threads_.each(1, i, [=, factor = decay[i]](Index /*row*/, Index j) {
        d(i, j) = unless_faded(factor * d(i - 1, j));
      });
    threads_.each(1, size_, [=](Index /*row*/, Index i) { gamma[i] = unless_faded(decay[0] * d(i, 0)); });
    threads_.each(size_, size_, [=](Index i, Index j) {
      p(i, j) = qk(i, j) * d(i, j);
      lower(i, j) = -beta[i] * kk(i, j) * d(i, j);
    });
    // Forward substitution, on whole vectors: the columns from i on gain only zeros.
    for (Index i = 1; i < size_; ++i) {
      const Index cols = round_up(i, 16);
      add_product({lower.row(i), 1, i, stride_}, {inverse.data, i, cols < size_ ? cols : size_, stride_},
                  {inverse.row(i), 1, cols < size_ ? cols : size_, stride_});
      threads_.each(1, i, [=](Index /*row*/, Index j) { inverse(i, j) = unless_faded(inverse(i, j)); });
    }
  }

  LOCKSTEP_KERNEL_FUNCTION void prepare(Index head, Range tokens) {
    read_keys(head / shape_.group(), tokens);
    multiply_keys();
    couple(head);
  }

  // Fills Buffer::recalled = K S, Buffer::residual = V - gamma K S, and Buffer::u.
  LOCKSTEP_KERNEL_FUNCTION void solve(const DeltaStrip& strip, Block state) const {
    const Index width = strip.cols.size();
    const Block recalled = rows(Buffer::recalled, width), r = rows(Buffer::residual, width),
                scaled = rows(Buffer::out, width);
    const float *const beta = vector(PerToken::beta), *const gamma = vector(PerToken::gamma);
    threads_.read(rule_.in.qkv, first_, 2 * shape_.key_width() + value_col(strip), r);
    multiply(keys(Buffer::k), state, recalled);
    threads_.each(size_, width, [=](Index i, Index j) {
      r(i, j) -= gamma[i] * recalled(i, j);
      scaled(i, j) = beta[i] * r(i, j);
    });
    multiply(square(Buffer::inverse), scaled, rows(Buffer::u, width));
  }

  // Takes the state through some tokens, each of which follows the one before.
  LOCKSTEP_KERNEL_FUNCTION void advance(const DeltaStrip& strip, Range tokens, bool writes_out) {
    const Block state = own_state(strip);
    prepare(strip.head, tokens);
    solve(strip, state);
    const Block u = rows(Buffer::u, state.cols), o = rows(Buffer::out, state.cols);
    if (writes_out) {
      multiply(keys(Buffer::q), state, o);
      scale_rows(vector(PerToken::gamma), o);
      add_product(square(Buffer::p), u, o);
      threads_.write(o, rule_.out, first_, value_col(strip));
    }
    scale_rows(delta(), u);
    fade(state);
    add_product(keys(Buffer::k), u, state, Transposed::a);
  }

  // Gets the state before a token back: from the last kept one on its way, through its ancestors since.
  LOCKSTEP_KERNEL_FUNCTION void return_to_fork(const DeltaStrip& strip, Index token) {
    const ops::Lineage& lineage = rule_.lineage;
    const auto is_ancestor = [&](Index earlier) { return lineage.end_of_branch(earlier) > token; };
    const auto start_of = [&](Index chunk) { return tokens_of(strip.sequence, chunk).begin; };
    const Index root = lineage.first(token);
    Index chunk = (token - 1 - start_of(0)) / ops::kDeltaChunk;
    while (start_of(chunk) > root && !is_ancestor(start_of(chunk))) --chunk;
    copy(kept(rule_.states, strip, chunk), own_state(strip));
    for (Index begin = start_of(chunk) > root ? start_of(chunk) : root; begin < token;) {
      Index end = begin;
      while (end < token && end - begin < ops::kDeltaChunk && is_ancestor(end)) ++end;
      if (end > begin) advance(strip, {begin, end}, /*writes_out=*/false);
      begin = end > begin ? end : lineage.end_of_branch(begin);
    }
  }

  // Writes the gradients of one value head's own inputs, and adds its terms to those of Q, K and their
  // products.
  LOCKSTEP_KERNEL_FUNCTION void backward_head(const DeltaStrip& head, Index chunk,
                                              const DeltaBackward& backward) const {
    const Block state = kept(rule_.states, head, chunk), d_next = kept(backward.d_states, head, chunk);
    couple(head.head);
    solve(head, state);
    const Index width = state.cols;
    const Block u = rows(Buffer::u, width), d_o = rows(Buffer::out, width), term = keys(Buffer::term);
    const Block d_r = rows(Buffer::residual, width), d_q = keys(Buffer::dq), d_k = keys(Buffer::dk);
    const Block d = square(Buffer::d), qk = square(Buffer::qk), kk = square(Buffer::kk),
                d_qk = square(Buffer::dqk), d_kk = square(Buffer::dkk);
    const Block d_p = square(Buffer::p), d_lower = square(Buffer::lower);
    const float *const beta = vector(PerToken::beta), *const gamma = vector(PerToken::gamma),
                       *const to_end = delta();
    // That of a decay is always taken by its logarithm.
    float *const d_beta = vector(PerToken::d_beta), *const d_gamma = vector(PerToken::d_gamma);

    threads_.read(backward.d_residual, first_, value_col(head), d_o);
    threads_.dots(d_o, rows(Buffer::residual, width), [=](Index i, float dot) { d_beta[i] = dot; });
    copy(d_o, d_r);
    multiply(d_r, u, d_lower, Transposed::b);
    scale_rows(beta, d_r);
    threads_.write(d_r, backward.d.qkv, first_, 2 * shape_.key_width() + value_col(head));
    threads_.dots(d_r, rows(Buffer::recalled, width),
                  [=](Index i, float dot) { d_gamma[i] = -gamma[i] * dot; });
    multiply(d_r, state, term, Transposed::b);
    threads_.each(size_, term.cols, [=](Index i, Index j) { d_k(i, j) -= gamma[i] * term(i, j); });

    threads_.read(backward.d_out, first_, value_col(head), d_o);
    multiply(d_o, u, d_p, Transposed::b);
    multiply(d_o, state, term, Transposed::b);
    threads_.dots(keys(Buffer::q), term, [=](Index i, float dot) { d_gamma[i] += gamma[i] * dot; });
    threads_.each(size_, term.cols, [=](Index i, Index j) { d_q(i, j) += gamma[i] * term(i, j); });

    threads_.each(size_, size_, [=](Index i, Index j) { d_lower(i, j) *= -d(i, j); });
    threads_.each(1, size_, [=](Index /*row*/, Index i) { d_lower(i, i) = 0; });
    threads_.dots(d_lower, kk, [=](Index i, float dot) { d_beta[i] += dot; });
    const Block d_d = d_p;
    threads_.each(size_, size_, [=](Index i, Index j) {
      const float of_qk = d_p(i, j) * d(i, j), of_kk = beta[i] * d_lower(i, j);
      d_qk(i, j) += of_qk;
      d_kk(i, j) += of_kk;
      d_d(i, j) = of_qk * qk(i, j) + of_kk * kk(i, j);
    });

    const Index last = size_ - 1;
    multiply(u, d_next, term, Transposed::b);
    threads_.dots(keys(Buffer::k), term, [=](Index i, float dot) { d_d(last, i) += to_end[i] * dot; });
    threads_.each(size_, term.cols, [=](Index i, Index j) { d_k(i, j) += to_end[i] * term(i, j); });
    float* const dots = vector(PerToken::dots);
    threads_.dots(state, d_next, [=](Index i, float dot) { dots[i] = dot; });
    threads_.each(1, 1, [=](Index /*row*/, Index /*col*/) {
      float total = 0;
      for (Index i = 0; i < state.rows; ++i) total += dots[i];
      d_gamma[last] += gamma[last] * total;
      for (Index i = last; i > 0; --i) d_gamma[i - 1] += d_gamma[i];
    });
    backward_gates(head.head, d_d, backward);
  }

  // Token t's decay is a factor of D[i, j] for j < t <= i, and of gamma[i] for t <= i. PerToken::d_gamma has
  // the latter sums.
  LOCKSTEP_KERNEL_FUNCTION void backward_gates(Index head, Block d_d, const DeltaBackward& backward) const {
    for (Index i = size_ - 2; i > 0; --i)
      threads_.each(1, i, [=](Index /*row*/, Index j) { d_d(i, j) += d_d(i + 1, j); });
    const ops::DeltaInputs<ConstTensor>& in = rule_.in;
    const float rate = math::exp(at(in.a_log, 0, head));
    const float bias = at(in.dt_bias, 0, head);
    float *const d_beta = vector(PerToken::d_beta), *const d_decay = vector(PerToken::d_gamma),
                 *const d_a_log = vector(PerToken::log_decay);
    const float* const beta = vector(PerToken::beta);
    threads_.each(1, size_, [&](Index /*row*/, Index t) {
      float d_log_decay = d_decay[t];
      for (Index j = 0; j < t; ++j) d_log_decay += d_d(t, j);
      d_decay[t] = -rate * sigmoid(at(in.decay, first_ + t, head) + bias) * d_log_decay;
      d_a_log[t] *= d_log_decay;
      d_beta[t] *= beta[t] * (1 - beta[t]);
    });
    threads_.write({d_beta, size_, 1, 1}, backward.d.beta, first_, head);
    threads_.write({d_decay, size_, 1, 1}, backward.d.decay, first_, head);
    threads_.write({d_decay, size_, 1, 1}, backward.dt_bias_terms, first_, head);
    threads_.write({d_a_log, size_, 1, 1}, backward.a_log_terms, first_, head);
  }

  const Threads& threads_;
  const ops::DeltaRule& rule_;
  const ops::DeltaShape& shape_;
  float* memory_;
  Index stride_;
  Index first_ = 0;  // the chunk's first token
  Index size_ = 0;
};

}  // namespace lockstep::portable
