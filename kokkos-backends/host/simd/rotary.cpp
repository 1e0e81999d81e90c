#if !defined(__riscv) && !defined(__powerpc64__)
#include <hwy/contrib/math/math-inl.h>
#endif

#include <numbers>

#include "host/simd/kernels.hpp"
#include "host/simd/vectors.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// The same direction, within about half a turn of zero. Angles reach millions of radians, far beyond the
// range of the library's sine, so the number of turns is carried in two floats.
HWY_INLINE Floats reduced(Floats angle) {
  constexpr double kTurnsPerRadian = std::numbers::inv_pi / 2;
  constexpr auto kHigh = static_cast<float>(kTurnsPerRadian);
  constexpr auto kLow = static_cast<float>(kTurnsPerRadian - kHigh);
  const Floats turns = angle * splat(kHigh);
  const Floats rest = hn::MulAdd(angle, splat(kLow), hn::MulSub(angle, splat(kHigh), turns));
  return (turns - hn::Round(turns) + rest) * splat(2 * std::numbers::pi_v<float>);
}

// All heads of a token share their sines and cosines.
template <class Real>
HWY_INLINE void turn_row(const ops::Rotation& rotation, const float* frequencies, float position,
                         float direction, Real* row, Index cols) {
  const Index pairs = rotation.pairs;
  const Index head_size = rotation.head_size;
  for_each_vector(pairs, [&](auto at) HWY_ATTR {
    const Floats angle = reduced(splat(position) * at.load(frequencies));
    const Floats cos = hn::Cos(kFloats, angle) * splat(rotation.magnitude);
    const Floats sin = hn::Sin(kFloats, angle) * splat(direction * rotation.magnitude);
    for (Real* head = row; head < row + cols; head += head_size) {
      const Floats u = at.load(head);
      const Floats w = at.load(head + pairs);
      at.store(hn::NegMulAdd(w, sin, u * cos), head);
      at.store(hn::MulAdd(u, sin, w * cos), head + pairs);
    }
  });
}

}  // namespace

void Kernels::rotate(const ops::Rotation& rotation, const ops::Places& places, bool backwards,
                     Tensor x) const {
  constexpr Index kRows = 16;
  workers_.run_pieces("host::rotate", x.rows, kRows, [&](Range rows) HWY_ATTR {
    float own[ops::Rotation::kMostPairs];
    const float* frequencies = rotation.frequencies;
    for (Index t = rows.begin; t < rows.end; ++t) {
      if (rotation.longest_short > 0 && (t == rows.begin || places.lengths[t] != places.lengths[t - 1])) {
        for (Index pair = 0; pair < rotation.pairs; ++pair)
          own[pair] = rotation.frequency(pair, places.lengths[t]);
        frequencies = own;
      }
      with_storage_type(x.precision, [&]<class Real>(Real /*zero*/) HWY_ATTR {
        turn_row(rotation, frequencies, places.positions[t], backwards ? -1 : 1, x.as<Real>().row(t), x.cols);
      });
    }
  });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
