// One thread streams over the cached keys of a query, with the softmax's largest score and sum kept running.
#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

template <class Real>
void remember(const ops::CachedAttention& attention) {
  const Matrix<const Real> k = attention.in.k.as<Real>();
  const Matrix<const Real> v = attention.in.v.as<Real>();
  const Matrix<Real> cache = attention.cache.as<Real>();
  const ops::CacheShape shape = attention.shape;
  const Vector<const std::int32_t> slots = attention.slots;
  const Vector<const std::int32_t> positions = attention.positions;
  Kokkos::parallel_for(
      "ops::cached_attention::remember", each(k.rows * k.cols), KOKKOS_LAMBDA(Index index) {
        const Index t = index / k.cols;
        const Index col = index % k.cols;
        const Index head = col / shape.head_size;
        const Index c = col % shape.head_size;
        cache(0, shape.key(slots[t], head, positions[t]) + c * ops::kCacheBlock) = k(t, col);
        cache(1, shape.value(slots[t], head, positions[t]) + c) = v(t, col);
      });
}

template <class Real>
void attend(const ops::CachedAttention& attention) {
  const Matrix<const Real> q = attention.in.q.as<Real>();
  const Matrix<const Real> cache = attention.cache.as<Real>();
  const Matrix<Real> out = attention.out.as<Real>();
  const ops::CacheShape shape = attention.shape;
  const Vector<const std::int32_t> slots = attention.slots;
  const Vector<const std::int32_t> positions = attention.positions;
  const Index group = attention.group();
  const Index heads = shape.heads * group;
  const float scale = attention.score_scale() * ops::kLog2E;
  constexpr Index kHeld = 128;  // fp32 sums that a thread holds; a wider head takes more threads
  const Index parts = ceil_div(shape.head_size, kHeld);
  Kokkos::parallel_for(
      "ops::cached_attention::attend", each(q.rows * heads * parts), KOKKOS_LAMBDA(Index index) {
        const Index t = index / (heads * parts);
        const Index head = index / parts % heads;
        const Range cols = piece_of(shape.head_size, kHeld, index % parts);
        const Real* query = &q(t, head * shape.head_size);
        float sums[kHeld] = {};
        float largest = -INFINITY;
        float total = 0;
        for (Index position = 0; position <= positions[t]; ++position) {
          const Real* key = &cache(0, shape.key(slots[t], head / group, position));
          const Real* value = &cache(1, shape.value(slots[t], head / group, position) + cols.begin);
          float dot = 0;
          for (Index c = 0; c < shape.head_size; ++c)
            dot += float(query[c]) * float(key[c * ops::kCacheBlock]);
          const float raised = std::fmax(largest, scale * dot);
          const float fade = std::exp2(largest - raised);
          const float weight = std::exp2(scale * dot - raised);
          for (Index c = 0; c < cols.size(); ++c) sums[c] = sums[c] * fade + weight * float(value[c]);
          total = total * fade + weight;
          largest = raised;
        }
        Real* result = &out(t, head * shape.head_size + cols.begin);
        for (Index c = 0; c < cols.size(); ++c) result[c] = Real(sums[c] / total);
      });
}

}  // namespace

void Kernels::cached_attention(const ops::CachedAttention& attention) const {
  with_storage_type(attention.out.precision, [&](auto real) {
    remember<decltype(real)>(attention);
    attend<decltype(real)>(attention);
  });
}

}  // namespace lockstep::portable
