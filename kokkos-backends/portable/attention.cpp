// One thread streams over the keys of a query, or over the queries of a key, and computes each score anew.
#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

// A position in one head of one sample. The kernels' index runs over (sample, head, position), as log_sum
// does.
template <class Real>
struct Heads {
  ops::Qkv<Matrix<const Real>> in;
  Index sequence;
  Index heads;
  Index size;
  float scale;  // for scores in units of log 2

  explicit Heads(const ops::Attention& attention)
      : in{attention.in.q.as<Real>(), attention.in.k.as<Real>(), attention.in.v.as<Real>()},
        sequence(attention.sequence),
        heads(attention.heads),
        size(attention.head_size()),
        scale(attention.score_scale() * ops::kLog2E) {}

  template <class Element>
  KOKKOS_FUNCTION Element* at(const Matrix<Element>& matrix, Index index) const {
    const Index head = index / sequence;
    return matrix.row(head / heads * sequence + index % sequence) + head % heads * size;
  }
  KOKKOS_FUNCTION float dot(const Real* x, const Real* y) const {
    float sum = 0;
    for (Index c = 0; c < size; ++c) sum += float(x[c]) * float(y[c]);
    return sum;
  }
  KOKKOS_FUNCTION float score(Index query, Index key) const {
    return scale * dot(at(in.q, query), at(in.k, key));
  }
  KOKKOS_FUNCTION Range keys_of(Index query) const { return {query - query % sequence, query + 1}; }
  KOKKOS_FUNCTION Range queries_of(Index key) const { return {key, key - key % sequence + sequence}; }

  // to = the sum over i in `range` of weight(i) * source's vector i
  template <class Weight>
  KOKKOS_FUNCTION void mix(Range range, const Matrix<const Real>& source, Real* to,
                           const Weight& weight) const {
    constexpr Index kHeld = 128;  // fp32 sums that a thread holds; a wider head takes more passes
    for (Index pass = 0; pass < ceil_div(size, kHeld); ++pass) {
      const Range cols = piece_of(size, kHeld, pass);
      float sums[kHeld] = {};
      for (Index i = range.begin; i < range.end; ++i) {
        const float factor = weight(i);
        const Real* vector = at(source, i) + cols.begin;
        for (Index c = 0; c < cols.size(); ++c) sums[c] += factor * float(vector[c]);
      }
      for (Index c = 0; c < cols.size(); ++c) to[cols.begin + c] = Real(sums[c]);
    }
  }
};

template <class Real>
void forward(const ops::Attention& attention) {
  const Heads<Real> heads(attention);
  const Matrix<Real> out = attention.out.as<Real>();
  const Vector<float> log_sum = attention.log_sum;
  const ops::Dropout dropout = attention.dropout;
  Kokkos::parallel_for(
      "ops::attention::forward", each(log_sum.size), KOKKOS_LAMBDA(Index query) {
        const Range keys = heads.keys_of(query);
        float largest = heads.score(query, keys.begin);
        float sum = 1;
        for (Index key = keys.begin + 1; key < keys.end; ++key) {
          const float score = heads.score(query, key);
          const float raised = std::fmax(largest, score);
          sum = sum * std::exp2(largest - raised) + std::exp2(score - raised);
          largest = raised;
        }
        log_sum[query] = largest + std::log2(sum);
        heads.mix(keys, heads.in.v, heads.at(out, query), [&](Index key) {
          return std::exp2(heads.score(query, key) - log_sum[query]) *
                 dropout.factor(query, key - keys.begin);
        });
      });
}

// The gradient of a score is p * (d_p - sum of p * d_p over the query's keys), and that sum is out . d_out.
template <class Real>
struct ScoreGradients {
  Heads<Real> heads;
  Matrix<const Real> d_out;
  Vector<const float> log_sum;
  Vector<const float> out_dot_d_out;
  ops::Dropout dropout;

  KOKKOS_FUNCTION float kept(Index query, Index key) const {
    return dropout.factor(query, key % heads.sequence);
  }
  KOKKOS_FUNCTION float probability(Index query, Index key) const {
    return std::exp2(heads.score(query, key) - log_sum[query]);
  }
  KOKKOS_FUNCTION float d_dot(Index query, Index key) const {
    const float d_probability =
        kept(query, key) * heads.dot(heads.at(d_out, query), heads.at(heads.in.v, key));
    return probability(query, key) * (d_probability - out_dot_d_out[query]) * (heads.scale / ops::kLog2E);
  }
};

template <class Real>
void backward(const ops::Attention& attention, Matrix<const Real> d_out, const ops::Qkv<Tensor>& gradients,
              Vector<float> out_dot_d_out) {
  const Heads<Real> heads(attention);
  const Matrix<const Real> out = attention.out.as<Real>();
  const ops::Qkv<Matrix<Real>> d{gradients.q.as<Real>(), gradients.k.as<Real>(), gradients.v.as<Real>()};
  const ScoreGradients<Real> scores{heads, d_out, attention.log_sum, out_dot_d_out, attention.dropout};
  Kokkos::parallel_for(
      "ops::attention::backward_queries", each(out_dot_d_out.size), KOKKOS_LAMBDA(Index query) {
        out_dot_d_out[query] = heads.dot(heads.at(out, query), heads.at(d_out, query));
        heads.mix(heads.keys_of(query), heads.in.k, heads.at(d.q, query),
                  [&](Index key) { return scores.d_dot(query, key); });
      });
  Kokkos::parallel_for(
      "ops::attention::backward_keys", each(out_dot_d_out.size), KOKKOS_LAMBDA(Index key) {
        const Range queries = heads.queries_of(key);
        heads.mix(queries, heads.in.q, heads.at(d.k, key),
                  [&](Index query) { return scores.d_dot(query, key); });
        heads.mix(queries, d_out, heads.at(d.v, key),
                  [&](Index query) { return scores.probability(query, key) * scores.kept(query, key); });
      });
}

}  // namespace

void Kernels::attention_forward(const ops::Attention& attention) const {
  with_storage_type(attention.out.precision, [&](auto real) { forward<decltype(real)>(attention); });
}

void Kernels::attention_backward(const ops::Attention& attention, ConstTensor d_out,
                                 const ops::Qkv<Tensor>& d, Vector<float> scratch) const {
  with_storage_type(d_out.precision, [&](auto real) {
    using Real = decltype(real);
    backward<Real>(attention, d_out.as<Real>(), d, scratch);
  });
}

}  // namespace lockstep::portable
