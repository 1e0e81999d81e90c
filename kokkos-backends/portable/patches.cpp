// Between images and the right factor of a convolution's product. Row (channel, i, j) of the patches is that
// channel's planes, shifted by (i, j).
#include "portable/kernels.hpp"
#include "portable/planes.hpp"

namespace lockstep::portable {
namespace {

using ops::Convolution;

// Rows are so short that a call of memcpy would cost more than they do. The last move overlaps the one
// before.
template <class Word>
KOKKOS_FORCEINLINE_FUNCTION void copy_row(const Word* from, Word* to, Index count) {
  using Move = Access<Word>;
  if (count < Move::kCount || !kOnHost) {
    for (Index i = 0; i < Move::kCount - 1; ++i) {
      if (i < count) to[i] = from[i];
    }
    return;
  }
  const Index last = count - Move::kCount;
  for (Index i = 0; i < kSquareEdge - Move::kCount; i += Move::kCount) {
    if (i < last) std::memcpy(to + i, from + i, sizeof(Move));
  }
  std::memcpy(to + last, from + last, sizeof(Move));
}

// It only moves numbers, so their size is all that it knows of them.
template <class Word>
void gather_words(const Convolution& layer, Matrix<const Word> x, Matrix<Word> patches) {
  const ImageShape out = layer.convolved();
  for_each_square(
      "ops::gather_patches", layer.in.channels * x.rows, out.height, out.width,
      KOKKOS_LAMBDA(Index plane, Square square) {
        const ImageShape in = layer.in;
        const Index width = out.width;
        const Index channel = plane / x.rows;
        const Index sample = plane % x.rows;
        const Word* const from = &x(sample, channel * in.area());
        for (Index i = 0; i < layer.kernel; ++i) {
          for (Index j = 0; j < layer.kernel; ++j) {
            Word* const to = &patches((channel * layer.kernel + i) * layer.kernel + j, sample * out.area());
            const Index dy = i - layer.padding;
            const Index dx = j - layer.padding;
            const Range ys = clipped(square.ys, -dy, in.height - dy);
            const Range xs = clipped(square.xs, -dx, in.width - dx);
            for (Index y = ys.begin; y < ys.end && !xs.empty(); ++y)
              copy_row(from + ((y + dy) * in.width + xs.begin + dx), to + y * width + xs.begin, xs.size());

            for (const Range padded : {Range{square.ys.begin, ys.begin}, Range{ys.end, square.ys.end}}) {
              for (Index y = padded.begin; y < padded.end; ++y) {
                for (Index col = square.xs.begin; col < square.xs.end; ++col) to[y * width + col] = 0;
              }
            }
            for (const Range padded : {Range{square.xs.begin, xs.begin}, Range{xs.end, square.xs.end}}) {
              for (Index col = padded.begin; col < padded.end; ++col) {
                for (Index y = ys.begin; y < ys.end; ++y) to[y * width + col] = 0;
              }
            }
          }
        }
      });
}

template <class Real>
void fold(const Convolution& layer, Matrix<const Real> d_patches, Matrix<Real> d_x) {
  const ImageShape out = layer.convolved();
  for_each_square(
      "ops::fold_patches", layer.in.channels * d_x.rows, layer.in.height, layer.in.width,
      KOKKOS_LAMBDA(Index plane, Square square) {
        const Index channel = plane / d_x.rows;
        const Index sample = plane % d_x.rows;
        const Index top = square.ys.begin;
        const Index left = square.xs.begin;
        float sums[kSquareEdge][kSquareEdge];
        for (Index y = 0; y < square.ys.size(); ++y) {
          for (float& sum : sums[y]) sum = 0;
        }
        for (Index i = 0; i < layer.kernel; ++i) {
          for (Index j = 0; j < layer.kernel; ++j) {
            const Real* const from =
                &d_patches((channel * layer.kernel + i) * layer.kernel + j, sample * out.area());
            const Index dy = i - layer.padding;
            const Index dx = j - layer.padding;
            const Range ys = clipped(square.ys, dy, out.height + dy);
            const Range xs = clipped(square.xs, dx, out.width + dx);
            for (Index y = ys.begin; y < ys.end; ++y) {
              for (Index col = xs.begin; col < xs.end; ++col)
                sums[y - top][col - left] += Conversion<Real>::widen(from[(y - dy) * out.width + col - dx]);
            }
          }
        }
        Real* const to = &d_x(sample, channel * layer.in.area());
        for (Index y = top; y < square.ys.end; ++y) {
          for (Index col = left; col < square.xs.end; ++col)
            to[y * layer.in.width + col] = Conversion<Real>::narrow(sums[y - top][col - left]);
        }
      });
}

}  // namespace

void Kernels::gather_patches(const Convolution& layer, ConstTensor x, Tensor patches) const {
  if (x.precision == Precision::fp32)
    return gather_words(layer, x.as<std::uint32_t>(), patches.as<std::uint32_t>());
  gather_words(layer, x.as<std::uint16_t>(), patches.as<std::uint16_t>());
}

void Kernels::fold_patches(const Convolution& layer, ConstTensor d_patches, Tensor d_x) const {
  with_storage_type(d_x.precision, [&](auto real) {
    using Real = decltype(real);
    fold(layer, d_patches.as<Real>(), d_x.as<Real>());
  });
}

}  // namespace lockstep::portable
