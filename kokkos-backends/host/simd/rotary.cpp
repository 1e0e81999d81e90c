#include <numbers>

#include "host/simd/kernels.hpp"
#include "host/simd/vectors.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

// The same direction in turns, within about half of one of zero. Angles reach millions of radians, so the
// number of turns is carried in two floats.
HWY_INLINE Floats in_turns(Floats angle) {
  constexpr double kTurnsPerRadian = std::numbers::inv_pi / 2;
  constexpr auto kHigh = static_cast<float>(kTurnsPerRadian);
  constexpr auto kLow = static_cast<float>(kTurnsPerRadian - kHigh);
  const Floats turns = angle * splat(kHigh);
  const Floats rest = hn::MulAdd(angle, splat(kLow), hn::MulSub(angle, splat(kHigh), turns));
  return turns - hn::Round(turns) + rest;
}

struct Direction {
  Floats cos, sin;
};

// By their series, within an eighth of a turn of an axis.
HWY_INLINE Direction direction_of(Floats turns) {
  const Floats quarters = hn::Round(turns * splat(4));
  const Floats x = hn::NegMulAdd(quarters, splat(0.25F), turns) * splat(2 * std::numbers::pi_v<float>);
  const Floats square = x * x;
  Floats cos = splat(-1.0F / 3628800);
  for (const float term : {1.0F / 40320, -1.0F / 720, 1.0F / 24, -0.5F, 1.0F})
    cos = hn::MulAdd(cos, square, splat(term));
  Floats sin = splat(1.0F / 362880);
  for (const float term : {-1.0F / 5040, 1.0F / 120, -1.0F / 6}) sin = hn::MulAdd(sin, square, splat(term));
  sin = hn::MulAdd(x * square, sin, x);

  const Words axis = hn::BitCast(kWords, hn::NearestInt(quarters));
  const Mask is_upright =
      hn::RebindMask(kFloats, hn::BitCast(kIntegers, hn::ShiftLeft<31>(axis)) < hn::Zero(kIntegers));
  const auto with_sign = [](Floats size, Words of_axis) HWY_ATTR {
    return hn::BitCast(kFloats,
                       hn::Xor(hn::BitCast(kWords, size), hn::ShiftLeft<31>(hn::ShiftRight<1>(of_axis))));
  };
  return {with_sign(hn::IfThenElse(is_upright, sin, cos), axis + hn::Set(kWords, 1)),
          with_sign(hn::IfThenElse(is_upright, cos, sin), axis)};
}

// All heads of a token share their sines and cosines.
template <class Real>
HWY_INLINE void turn_row(const ops::Rotation& rotation, const float* frequencies, float position,
                         float direction, Real* row, Index cols) {
  const Index pairs = rotation.pairs;
  const Index head_size = rotation.head_size;
  for_each_vector(pairs, [&](auto at) HWY_ATTR {
    const Direction unit = direction_of(in_turns(splat(position) * at.load(frequencies)));
    const Floats cos = unit.cos * splat(rotation.magnitude);
    const Floats sin = unit.sin * splat(direction * rotation.magnitude);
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
