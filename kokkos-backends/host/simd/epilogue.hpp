#pragma once

#include "host/simd/functions.hpp"
#include "ops/activation.hpp"

// What happens to a product that has just been completed: ops::activate on vectors, dropout and residuals.
HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {

// 1 / (1 + 2^x)
HWY_INLINE Floats falling_sigmoid(Floats x) {
  const Mask vanishes = x > splat(-kLeastExponent);
  return hn::IfThenZeroElse(vanishes, splat(1) / (splat(1) + exp2(hn::IfThenZeroElse(vanishes, x))));
}

// z * share, where share = (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)).
class TanhGelu {
 public:
  HWY_INLINE explicit TanhGelu(Floats z) : z_(z), square_(z * z) {
    constexpr float kLinear = -2 * ops::kLog2E * ops::kGeluScale;
    share_ = falling_sigmoid(z * hn::MulAdd(square_, splat(kLinear * ops::kGeluCubic), splat(kLinear)));
  }

  HWY_INLINE Floats value() const { return z_ * share_; }
  HWY_INLINE Floats slope() const {
    const Floats inner =
        hn::MulAdd(square_, splat(6 * ops::kGeluScale * ops::kGeluCubic), splat(2 * ops::kGeluScale));
    return hn::MulAdd(value() * (splat(1) - share_), inner, share_);
  }

 private:
  Floats z_;
  Floats square_;
  Floats share_;
};

// z * the normal distribution's share below z. Its tail is the bell curve, which the slope needs anyway,
// times a polynomial: Abramowitz and Stegun's 7.1.26, good to 1e-7.
class ExactGelu {
 public:
  HWY_INLINE explicit ExactGelu(Floats z) : z_(z), bell_(exp2(z * z * splat(-0.5F * ops::kLog2E))) {
    const Floats t = splat(1) / hn::MulAdd(hn::Abs(z), splat(0.3275911F * ops::kRootHalf), splat(1));
    Floats series = hn::MulAdd(splat(1.061405429F), t, splat(-1.453152027F));
    series = hn::MulAdd(series, t, splat(1.421413741F));
    series = hn::MulAdd(series, t, splat(-0.284496736F));
    series = hn::MulAdd(series, t, splat(0.254829592F));
    const Floats tail = splat(0.5F) * series * t * bell_;
    share_ = hn::IfThenElse(z < zeros(), tail, splat(1) - tail);
  }

  HWY_INLINE Floats value() const { return z_ * share_; }
  HWY_INLINE Floats slope() const { return hn::MulAdd(z_ * splat(ops::kNormalDensityAtZero), bell_, share_); }

 private:
  Floats z_;
  Floats bell_;
  Floats share_;
};

class SquaredRelu {
 public:
  HWY_INLINE explicit SquaredRelu(Floats z) : positive_(hn::IfThenZeroElse(z < zeros(), z)) {}

  HWY_INLINE Floats value() const { return positive_ * positive_; }
  HWY_INLINE Floats slope() const { return positive_ + positive_; }

 private:
  Floats positive_;
};

class Silu {
 public:
  HWY_INLINE explicit Silu(Floats z) : z_(z), share_(falling_sigmoid(z * splat(-ops::kLog2E))) {}

  HWY_INLINE Floats value() const { return z_ * share_; }
  HWY_INLINE Floats slope() const { return hn::MulAdd(value(), splat(1) - share_, share_); }

 private:
  Floats z_;
  Floats share_;
};

class Sigmoid {
 public:
  HWY_INLINE explicit Sigmoid(Floats z) : share_(falling_sigmoid(z * splat(-ops::kLog2E))) {}

  HWY_INLINE Floats value() const { return share_; }
  HWY_INLINE Floats slope() const { return share_ * (splat(1) - share_); }

 private:
  Floats share_;
};

// Both halves of ops::Activation::swiglu_clamped.
class ClampedSwiglu {
 public:
  HWY_INLINE ClampedSwiglu(Floats gate, Floats up)
      : gate_passes_(hn::Not(gate > splat(ops::kSwigluLimit))),
        up_passes_(hn::Not(hn::Abs(up) > splat(ops::kSwigluLimit))),
        silu_(hn::IfThenElse(gate_passes_, gate, splat(ops::kSwigluLimit)) * splat(ops::kSwigluSlope)),
        factor_(hn::IfThenElse(up_passes_, up, hn::CopySign(splat(ops::kSwigluLimit), up)) + splat(1)) {}

  HWY_INLINE Floats value() const { return of_gate() * factor_; }
  HWY_INLINE Floats slope_by_gate() const {
    return hn::IfThenElseZero(gate_passes_, silu_.slope() * factor_);
  }
  HWY_INLINE Floats slope_by_up() const { return hn::IfThenElseZero(up_passes_, of_gate()); }

 private:
  HWY_INLINE Floats of_gate() const { return silu_.value() * splat(1 / ops::kSwigluSlope); }

  Mask gate_passes_, up_passes_;
  Silu silu_;
  Floats factor_;
};

// Calls body(at, f(z)) for each vector of a row, with the choice of f outside the loop.
template <class RowType, class Body>
HWY_INLINE void for_each_activated(ops::Activation activation, RowType z, Index cols, const Body& body) {
  if (activation == ops::Activation::gelu_tanh) {
    for_each_vector(cols, [&](auto at) HWY_ATTR { body(at, TanhGelu(at.load(z))); });
  } else if (activation == ops::Activation::gelu) {
    for_each_vector(cols, [&](auto at) HWY_ATTR { body(at, ExactGelu(at.load(z))); });
  } else {
    for_each_vector(cols, [&](auto at) HWY_ATTR { body(at, SquaredRelu(at.load(z))); });
  }
}

// The same for f(gate).
template <class Body>
HWY_INLINE void for_each_gate(ops::Activation activation, ConstRow gate, Index cols, const Body& body) {
  if (activation == ops::Activation::swiglu) {
    for_each_vector(cols, [&](auto at) HWY_ATTR { body(at, Silu(at.load(gate))); });
  } else if (activation == ops::Activation::geglu_tanh) {
    for_each_vector(cols, [&](auto at) HWY_ATTR { body(at, TanhGelu(at.load(gate))); });
  } else {
    for_each_vector(cols, [&](auto at) HWY_ATTR { body(at, ExactGelu(at.load(gate))); });
  }
}

// Epilogue::activated.
inline void activate_row(ops::Activation activation, const float* out, ConstRow gate, Row activated,
                         Index cols) {
  if (activation == ops::Activation::swiglu_clamped) {
    return for_each_vector(cols, [&](auto at) HWY_ATTR {
      at.store(ClampedSwiglu(at.load(gate), at.load(out)).value(), activated);
    });
  }
  if (ops::is_gated(activation)) {
    return for_each_gate(activation, gate, cols, [&](auto at, const auto& f) HWY_ATTR {
      at.store(f.value() * at.load(out), activated);
    });
  }
  for_each_activated(activation, out, cols,
                     [&](auto at, const auto& f) HWY_ATTR { at.store(f.value(), activated); });
}

// Epilogue::activation_backward, which is z here.
inline void activate_row_backward(ops::Activation activation, const float* sums, Row out, Row gate, Row z,
                                  Index cols) {
  if (activation == ops::Activation::swiglu_clamped) {
    return for_each_vector(cols, [&](auto at) HWY_ATTR {
      const Floats d_activated = at.load(sums);
      const ClampedSwiglu f(at.load(gate), at.load(z));
      at.store(d_activated * f.slope_by_up(), out);
      at.store(d_activated * f.slope_by_gate(), gate);
      at.store(f.value(), z);
    });
  }
  if (ops::is_gated(activation)) {
    return for_each_gate(activation, gate, cols, [&](auto at, const auto& f) HWY_ATTR {
      const Floats d_activated = at.load(sums);
      const Floats up = at.load(z);
      at.store(d_activated * f.value(), out);
      at.store(d_activated * up * f.slope(), gate);
      at.store(f.value() * up, z);
    });
  }
  for_each_activated(activation, z, cols, [&](auto at, const auto& f) HWY_ATTR {
    at.store(at.load(sums) * f.slope(), out);
    at.store(f.value(), z);
  });
}

// Applies a product's epilogue to sums that have just been completed, and rounds them into its output.
class Finish {
 public:
  explicit Finish(const ops::Product& product) : out_(product.out), epilogue_(product.epilogue) {}

  // The matrices beside the output that apply() touches. other() is empty if there is no epilogue.
  ConstTensor other() const {
    if (!epilogue_.residual.empty()) return epilogue_.residual;
    return epilogue_.activated.empty() ? epilogue_.activation_backward : epilogue_.activated;
  }
  ConstTensor gate() const { return epilogue_.gate; }

  // `sums` belong to these rows and columns of the output, and may be that part of it.
  void apply(Matrix<const float> sums, Range rows, Range cols) const {
    for (Index r = rows.begin; r < rows.end; ++r) {
      const float* const sum = sums.row(r - rows.begin);
      const Row out = row_in(out_, r, cols.begin);
      const Row gate = row_in(epilogue_.gate, r, cols.begin);
      if (!epilogue_.residual.empty()) {
        add_residual(sum, out, r, cols);
      } else if (!epilogue_.activation_backward.empty()) {
        const Row z = row_in(epilogue_.activation_backward, r, cols.begin);
        activate_row_backward(epilogue_.activation, sum, out, gate, z, cols.size());
      } else if (const float cap = epilogue_.cap; cap > 0) {
        for_each_vector(cols.size(), [&](auto at) HWY_ATTR {
          at.store(tanh(at.load(sum) * splat(1 / cap)) * splat(cap), out);
        });
      } else if (static_cast<const void*>(sum) != out.data) {
        for_each_vector(cols.size(), [&](auto at) HWY_ATTR { at.store(at.load(sum), out); });
      }
      if (!epilogue_.activated.empty())
        activate_row(epilogue_.activation, sum, gate, row_in(epilogue_.activated, r, cols.begin),
                     cols.size());
    }
  }

 private:
  HWY_INLINE void add_residual(const float* sum, Row out, Index row, Range cols) const {
    const ConstRow residual = row_in(epilogue_.residual, row, cols.begin);
    if (!epilogue_.dropout.active()) {
      for_each_vector(cols.size(),
                      [&](auto at) HWY_ATTR { at.store(at.load(sum) + at.load(residual), out); });
      return;
    }
    const DropoutFactors factors(epilogue_.dropout);
    const ops::Dropout::RowKey key = epilogue_.dropout.row_key(row);
    for_each_vector(cols.size(), [&](auto at) HWY_ATTR {
      at.store(hn::MulAdd(at.load(sum), factors.along_row(key, cols.begin + at.column), at.load(residual)),
               out);
    });
  }

  Tensor out_;
  const ops::Epilogue& epilogue_;
};

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
