// A lane takes a pack of channels.
#include "ops/recurrence.hpp"
#include "portable/kernels.hpp"
#include "portable/launch.hpp"
#include "portable/passes.hpp"

namespace lockstep::portable {
namespace {

// The weights of the input that lies `back` tokens before the output.
KOKKOS_FORCEINLINE_FUNCTION Pack taps_at(const ConstTensor& weights, Index back, Index col) {
  return pack_of([&](int i) {
    return col + i < weights.rows ? load(weights, col + i, weights.cols - 1 - back, 1)[0] : 0.0F;
  });
}

// Before the SiLU.
KOKKOS_FORCEINLINE_FUNCTION Pack convolved(const ops::ShortConvolution& layer, Index token, Index col) {
  Pack sum{};
  for (Index back = 0; back < layer.weights.cols && token >= 0; ++back, token = layer.lineage.parent(token))
    sum = sum + taps_at(layer.weights, back, col) * load(layer.x, token, col);
  return sum;
}

KOKKOS_FORCEINLINE_FUNCTION Pack silu_of(const Pack& z) {
  return pack_of([&](int i) { return ops::activate(ops::Gating::silu, z[i]).value; });
}

}  // namespace

void Kernels::short_convolution_forward(const ops::ShortConvolution& layer, Tensor y) const {
  for_each_pack(
      target(), "ops::short_convolution::forward", y.rows, y.cols,
      KOKKOS_LAMBDA(Index t, Index col) { store(y, t, col, silu_of(convolved(layer, t, col))); });
}

void Kernels::short_convolution_backward(const ops::ShortConvolution& layer, Tensor d_y, Tensor d_x,
                                         Tensor d_weights, Vector<float> scratch) const {
  constexpr Index kPiece = ops::ShortConvolution::kPiece;
  const Index taps = layer.weights.cols;
  for_each_pack(
      target(), "ops::short_convolution::backward_silu", d_y.rows, d_y.cols,
      KOKKOS_LAMBDA(Index t, Index col) {
        const Pack z = convolved(layer, t, col);
        const Pack slope = pack_of([&](int i) { return ops::activate(ops::Gating::silu, z[i]).slope; });
        store(d_y, t, col, slope * load(d_y, t, col));
      });
  if (!d_weights.empty()) {
    const Index pieces = ceil_div(d_y.rows, kPiece);
    for_each_pack(
        target(), "ops::short_convolution::backward_weights", pieces * taps, d_y.cols,
        KOKKOS_LAMBDA(Index row, Index col) {
          const Index back = row % taps;
          const Range tokens = piece_of(d_y.rows, Index{kPiece}, row / taps);
          Pack sum{};
          for (Index t = tokens.begin; t < tokens.end; ++t) {
            if (t - back >= layer.lineage.first(t))
              sum = sum + load(d_y, t, col) * load(layer.x, t - back, col);
          }
          for (int i = 0; i < width_at(d_y.cols, col); ++i)
            scratch[(row / taps * d_y.cols + col + i) * taps + taps - 1 - back] = sum[i];
        });
    sum_pieces(target(), scratch, pieces, d_weights);
  }
  for_each_pack(
      target(), "ops::short_convolution::backward_input", d_y.rows, d_y.cols,
      KOKKOS_LAMBDA(Index t, Index col) {
        Pack sum{};
        for (Index on = 0; on < taps && t + on < d_y.rows && layer.lineage.first(t + on) <= t; ++on)
          sum = sum + taps_at(layer.weights, on, col) * load(d_y, t + on, col);
        store(d_x, t, col, sum);
      });
}

void Kernels::cached_short_convolution(const ops::ShortConvolution& layer, const ops::Continuation& next,
                                       Tensor y) const {
  const Index taps = layer.weights.cols;
  for_each_pack(
      target(), "ops::cached_short_convolution", next.states.rows, y.cols,
      KOKKOS_LAMBDA(Index slot, Index col) {
        const Matrix<float> ring{next.states.row(slot), taps, y.cols, y.cols};
        const int width = width_at(y.cols, col);
        for (Index t = 0; t < y.rows; ++t) {
          if (next.slots[t] != slot) continue;
          const Index position = next.positions[t];
          store(&ring(position % taps, col), width, load(layer.x, t, col));
          Pack sum{};
          for (Index back = 0; back < taps && back <= position; ++back)
            sum = sum + taps_at(layer.weights, back, col) * load(&ring((position - back) % taps, col), width);
          store(y, t, col, silu_of(sum));
        }
      });
}

}  // namespace lockstep::portable
