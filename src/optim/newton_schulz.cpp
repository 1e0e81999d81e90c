#include "optim/newton_schulz.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/math.hpp"

namespace lockstep::optim {
namespace {

// x <- a x + (b G + c G^2) x, where G = x x^T.
constexpr double kA = 3.4445, kB = -4.775, kC = 2.0315;
constexpr float kLeastNorm = 1e-7F;

// With an addend, a product becomes addend + scale * product.
ops::Epilogue added_to(ConstTensor addend, double scale) {
  return {.residual = addend, .dropout = {.scale = static_cast<float>(scale)}};
}

// out = f f^T, or addend + scale * f f^T. Each band of rows ends at the diagonal, and the rest is mirrored.
void multiply_symmetric(const ops::Kernels& kernels, ops::Factor f, Tensor out, ConstTensor addend = {},
                        double scale = 1) {
  constexpr Index kMostBands = 8;
  constexpr Index kGrain = 64;
  const Index lowest_band = kernels.target() == ops::Target::gpu ? 1024 : 192;
  const Index bands = std::clamp<Index>(out.rows / lowest_band, 1, kMostBands);
  const auto rows_of = [&](Range rows) {
    return f.transposed ? f.matrix.slice_cols(rows) : f.matrix.slice_rows(rows);
  };
  for (Index band = 0; band < bands; ++band) {
    const Range rows = share_of(out.rows, bands, band, kGrain);
    const Range cols{0, rows.end};
    kernels.matmul(
        {.a = {rows_of(rows), f.transposed},
         .b = {rows_of(cols), !f.transposed},
         .out = out.slice_rows(rows).slice_cols(cols),
         .epilogue = added_to(addend.empty() ? addend : addend.slice_rows(rows).slice_cols(cols), scale),
         .may_round = true});
    const Range before{0, rows.begin};
    if (band > 0)
      kernels.transpose(out.slice_rows(rows).slice_cols(before), out.slice_rows(before).slice_cols(rows));
  }
}

}  // namespace

NewtonSchulz::NewtonSchulz(const Orthogonalisation& settings, Index rows, Index cols, model::Arena& arena)
    : settings_(settings),
      x_(arena.tensor(rows, cols)),
      spare_(arena.tensor(rows, cols)),
      gram_(arena.tensor(std::min(rows, cols), std::min(rows, cols))),
      polynomial_(arena.tensor(gram_.rows, gram_.rows)),
      scratch_(arena.floats(rows + 1)) {}

// The first gives the direction AdamW's usual root mean square of 0.2 (Liu et al., 2025).
double NewtonSchulz::adjustment() const {
  if (settings_.adjust_lr == Orthogonalisation::Adjustment::match_rms_adamw)
    return 0.2 * std::sqrt(std::max(x_.rows, x_.cols));
  return std::sqrt(std::max(1.0, 1.0 * x_.rows / x_.cols));
}

// An iterate is stored `scale` times too large. Each step leaves out its factor a, so that it is only
// products with addends, and after the last one the scale is the adjustment.
void NewtonSchulz::run(const ops::Kernels& kernels) const {
  double scale = adjustment() * math::pow(double{kA}, static_cast<double>(settings_.ns_steps));
  Tensor x = x_, next = spare_;
  if (settings_.ns_steps % 2 == 1) std::swap(x, next);
  kernels.normalise(x_, static_cast<float>(scale), kLeastNorm, x, scratch_);
  const bool is_tall = x.rows > x.cols;
  for (Index step = 0; step < settings_.ns_steps; ++step, scale /= kA) {
    multiply_symmetric(kernels, {x, /*transposed=*/is_tall}, gram_);
    multiply_symmetric(kernels, ops::plain(gram_), polynomial_, gram_, kC / kB / (scale * scale));
    kernels.matmul({.a = ops::plain(is_tall ? x : polynomial_),
                    .b = ops::plain(is_tall ? polynomial_ : x),
                    .out = next,
                    .epilogue = added_to(x, kB / kA / (scale * scale)),
                    .may_round = true});
    std::swap(x, next);
  }
}

}  // namespace lockstep::optim
