// One thread streams over the keys of a query, or over the queries of a key, and computes each score anew.
#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

// Queries are numbered by (sample, head, position), as log_sum is. A key has the number of the query at its
// position, so it has a number in each head of the group that shares it.
template <class Real>
struct Heads {
  ops::Qkv<Matrix<const Real>> in;
  ops::TokenIds first_visible;
  Index sequence;
  Index heads;
  Index group;
  Index size;
  float scale;  // for scores in units of log 2

  explicit Heads(const ops::Attention& attention)
      : in{attention.in.q.as<Real>(), attention.in.k.as<Real>(), attention.in.v.as<Real>()},
        first_visible(attention.first_visible),
        sequence(attention.sequence),
        heads(attention.heads),
        group(attention.heads_per_group()),
        size(attention.head_size()),
        scale(attention.score_scale() * ops::kLog2E) {}

  KOKKOS_FUNCTION Index token(Index index) const {
    return index / sequence / heads * sequence + index % sequence;
  }
  template <class Element>
  KOKKOS_FUNCTION Element* at(const Matrix<Element>& matrix, Index query) const {
    return matrix.row(token(query)) + query / sequence % heads * size;
  }
  template <class Element>
  KOKKOS_FUNCTION Element* kv_at(const Matrix<Element>& matrix, Index key) const {
    return matrix.row(token(key)) + key / sequence % heads / group * size;
  }
  KOKKOS_FUNCTION float dot(const Real* x, const Real* y) const {
    float sum = 0;
    for (Index c = 0; c < size; ++c) sum += float(x[c]) * float(y[c]);
    return sum;
  }
  KOKKOS_FUNCTION float score(Index query, Index key) const {
    return scale * dot(at(in.q, query), kv_at(in.k, key));
  }
  KOKKOS_FUNCTION Range keys_of(Index query) const {
    return {query - query % sequence + (first_visible.empty() ? 0 : first_visible[token(query)]), query + 1};
  }
  KOKKOS_FUNCTION Range queries_of(Index key) const {
    Index end = key + 1;
    while (end % sequence != 0 && keys_of(end).begin <= key) ++end;
    return {key, end};
  }

  // to = the sum over the query's keys of weight(key) * the key's vector in `source`
  template <class Weight>
  KOKKOS_FUNCTION void mix_keys(Index query, const Matrix<const Real>& source, Real* to,
                                const Weight& weight) const {
    const Range keys = keys_of(query);
    mix(to, [&](const auto& add) {
      for (Index key = keys.begin; key < keys.end; ++key) add(weight(key), kv_at(source, key));
    });
  }

  // to = the sum over the key's queries, head by head, of weight(query, key) * the query's vector in
  // `source`. `key` is its number in the group's first head.
  template <class Weight>
  KOKKOS_FUNCTION void mix_queries(Index key, const Matrix<const Real>& source, Real* to,
                                   const Weight& weight) const {
    const Range queries = queries_of(key);
    mix(to, [&](const auto& add) {
      for (Index shift = 0; shift < group * sequence; shift += sequence) {
        for (Index query = queries.begin + shift; query < queries.end + shift; ++query)
          add(weight(query, key + shift), at(source, query));
      }
    });
  }

  // to = the sum of the terms for which for_each_term(add) calls add(factor, vector)
  template <class Terms>
  KOKKOS_FUNCTION void mix(Real* to, const Terms& for_each_term) const {
    constexpr Index kHeld = 128;  // fp32 sums that a thread holds; a wider head takes more passes
    for (Index pass = 0; pass < ceil_div(size, kHeld); ++pass) {
      const Range cols = piece_of(size, kHeld, pass);
      float sums[kHeld] = {};
      for_each_term([&](float factor, const Real* vector) {
        for (Index c = 0; c < cols.size(); ++c) sums[c] += factor * float(vector[cols.begin + c]);
      });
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
        heads.mix_keys(query, heads.in.v, heads.at(out, query), [&](Index key) {
          return std::exp2(heads.score(query, key) - log_sum[query]) *
                 dropout.factor(query, key % heads.sequence);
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
        kept(query, key) * heads.dot(heads.at(d_out, query), heads.kv_at(heads.in.v, key));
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
        heads.mix_keys(query, heads.in.k, heads.at(d.q, query),
                       [&](Index key) { return scores.d_dot(query, key); });
      });
  Kokkos::parallel_for(
      "ops::attention::backward_keys", each(out_dot_d_out.size / heads.group), KOKKOS_LAMBDA(Index i) {
        const Index position = i % heads.sequence;
        const Index first = (i - position) * heads.group + position;
        heads.mix_queries(first, heads.in.q, heads.kv_at(d.k, first),
                          [&](Index query, Index key) { return scores.d_dot(query, key); });
        heads.mix_queries(first, d_out, heads.kv_at(d.v, first), [&](Index query, Index key) {
          return scores.probability(query, key) * scores.kept(query, key);
        });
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
    backward<Real>(attention, d_out.as<Real>(), d, scratch.slice({0, attention.log_sum.size}));
  });
}

}  // namespace lockstep::portable
