#include <cmath>

#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

template <class Real>
void turn(const ops::Rotation& rotation, ops::TokenIds positions, float direction, Matrix<Real> x) {
  Kokkos::parallel_for(
      "ops::rotate", each(x.rows * rotation.pairs), KOKKOS_LAMBDA(Index i) {
        const Index t = i / rotation.pairs;
        const Index pair = i % rotation.pairs;
        const float angle = static_cast<float>(positions[t]) * rotation.frequencies[pair];
        const float cos = std::cos(angle);
        const float sin = direction * std::sin(angle);
        for (Index c = pair; c < x.cols; c += rotation.head_size) {
          const float u = x(t, c);
          const float w = x(t, c + rotation.pairs);
          x(t, c) = Real(u * cos - w * sin);
          x(t, c + rotation.pairs) = Real(w * cos + u * sin);
        }
      });
}

}  // namespace

void Kernels::rotate(const ops::Rotation& rotation, ops::TokenIds positions, bool backwards, Tensor x) const {
  with_storage_type(x.precision, [&](auto real) {
    turn(rotation, positions, backwards ? -1.0F : 1.0F, x.as<decltype(real)>());
  });
}

}  // namespace lockstep::portable
