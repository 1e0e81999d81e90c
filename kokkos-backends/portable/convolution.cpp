// The ops of a convolutional network, beside its products: kernels over the planes of images.
#include "portable/kernels.hpp"
#include "portable/launch.hpp"

namespace lockstep::portable {
namespace {

// A thread takes a square of a plane: on a CPU enough for vectors and a few divisions, on a GPU one element.
constexpr Index kSquareEdge = kOnHost ? 32 : 1;

struct Square {
  Range ys;
  Range xs;
};

template <class Body>
struct EachSquare {
  Body body;
  Index height, width;
  Index down, across;

  KOKKOS_FUNCTION void operator()(Index number) const {
    if (down * across == 1) return body(number, Square{{0, height}, {0, width}});
    const Index row = number / across;
    body(row / down,
         Square{piece_of(height, kSquareEdge, row % down), piece_of(width, kSquareEdge, number % across)});
  }
};

// body(plane, square) for each square of each plane.
template <class Body>
void for_each_square(const char* label, Index planes, Index height, Index width, const Body& body) {
  const Index down = ceil_div(height, kSquareEdge);
  const Index across = ceil_div(width, kSquareEdge);
  for_each(label, planes * down * across, EachSquare<Body>{body, height, width, down, across});
}

// The part of `range` that lies in [begin, end). If there is none, it is empty and still within `range`.
KOKKOS_FORCEINLINE_FUNCTION Range clipped(Range range, Index begin, Index end) {
  const Index first = begin < range.begin ? range.begin : begin < range.end ? begin : range.end;
  return {first, end < first ? first : end < range.end ? end : range.end};
}

using ops::Convolution;
using ops::kRectified;
using ops::Winners;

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

// Row (channel, i, j) of the patches, the right factor of the product, is that channel's
// planes, shifted by (i, j).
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

// The ops below choose among numbers. Each lets a NaN win, so that an overflow reaches the loss.

// KnownPool is layer.pool, or 0. With the usual 2 known to the compiler, the loops become vector code.
template <int KnownPool, class Real>
void take_largest(const Convolution& layer, Matrix<const Real> sums, Matrix<const Real> bias, Matrix<Real> y,
                  Winners winners) {
  const ImageShape in = layer.convolved();
  const ImageShape out = layer.pooled();
  const Index samples = sums.cols / in.area();
  for_each_square(
      "ops::pool::forward", out.channels * samples, out.height, out.width,
      KOKKOS_LAMBDA(Index plane, Square square) {
        const int pool = KnownPool > 0 ? KnownPool : static_cast<int>(layer.pool);
        const int width = static_cast<int>(in.width);
        const int count = static_cast<int>(square.xs.size());
        const Index filter = plane / samples;
        const Index sample = plane % samples;
        const Real* const from = &sums(filter, sample * in.area());
        const float shift = Conversion<Real>::widen(bias(0, filter));
        for (Index row = square.ys.begin; row < square.ys.end; ++row) {
          const int corner = static_cast<int>(row * width + square.xs.begin) * pool;
          const Real* const windows = from + corner;
          const Index first = filter * out.area() + row * out.width + square.xs.begin;
          std::int32_t* const places = &winners[sample * out.size() + first];
          float values[kSquareEdge];
          for (int col = 0; col < count; ++col) {
            float largest = Conversion<Real>::widen(windows[col * pool]);
            int winner = 0;
            for (int i = 0; i < pool; ++i) {
              for (int j = 0; j < pool; ++j) {
                const float sum = Conversion<Real>::widen(windows[Index{i} * width + Index{col} * pool + j]);
                const bool wins = (sum > largest) | (sum != sum);
                largest = wins ? sum : largest;
                winner = wins ? i * width + j : winner;
              }
            }
            const float z = largest + shift;
            values[col] = z <= 0 ? 0 : z;
            places[col] = z <= 0 ? kRectified : corner + col * pool + winner;
          }
          if (y.empty()) continue;
          for (int col = 0; col < count; ++col)
            y(sample, first + col) = Conversion<Real>::narrow(values[col]);
        }
      });
}

// A square of windows clears its own sums, and what lies between it and the plane's edges.
template <class Word>
void route_to_winners(const Convolution& layer, Matrix<const Word> d_y, Winners winners,
                      Matrix<Word> d_sums) {
  const ImageShape in = layer.convolved();
  const ImageShape out = layer.pooled();
  for_each_square(
      "ops::pool::backward", out.channels * d_y.rows, out.height, out.width,
      KOKKOS_LAMBDA(Index plane, Square square) {
        const Index filter = plane / d_y.rows;
        const Index sample = plane % d_y.rows;
        const Index pool = layer.pool;
        const Index width = in.width;
        Word* const to = &d_sums(filter, sample * in.area());
        const Range ys{square.ys.begin * pool,
                       square.ys.end == out.height ? in.height : square.ys.end * pool};
        const Range xs{square.xs.begin * pool, square.xs.end == out.width ? width : square.xs.end * pool};
        if (xs.size() == width) {
          for (Index i = ys.begin * width; i < ys.end * width; ++i) to[i] = 0;
        } else {
          for (Index row = ys.begin; row < ys.end; ++row) {
            for (Index col = xs.begin; col < xs.end; ++col) to[row * width + col] = 0;
          }
        }

        for (Index row = square.ys.begin; row < square.ys.end; ++row) {
          const Index first = filter * out.area() + row * out.width;
          const std::int32_t* const places = &winners[sample * out.size() + first];
          const Word* const from = &d_y(sample, first);
          const Index corner = row * pool * width;
          // No processor predicts a ReLU, so a window without a winner writes a zero to its corner.
          for (Index col = square.xs.begin; col < square.xs.end; ++col) {
            const Index mask = places[col] == kRectified ? 0 : -1;
            to[(places[col] & mask) | ((corner + col * pool) & ~mask)] = static_cast<Word>(from[col] & mask);
          }
        }
      });
}

// A lane takes the same packs of each sample's plane.
template <class Real>
void sum_for_bias(ops::Target target, const ImageShape& out, Matrix<const Real> d_y, Winners winners,
                  Matrix<Real> d_bias) {
  for_each_team(
      target, "ops::pool::bias", {out.channels, Reducer::kFloats}, KOKKOS_LAMBDA(const Team& team) {
        const Index first = team.league_rank() * out.area();
        const float sum = Reducer(team).sum_of_row(out.area(), [&](Index col) {
          const int width = width_at(out.area(), col);
          Pack total{};
          for (Index sample = 0; sample < d_y.rows; ++sample) {
            const Real* const terms = &d_y(sample, first + col);
            const std::int32_t* const places = &winners[sample * out.size() + first + col];
            for (int i = 0; i < width; ++i) {
              const std::uint32_t mask = places[i] == kRectified ? 0 : ~0U;
              total[i] += reinterpret_bits<float>(
                  reinterpret_bits<std::uint32_t>(Conversion<Real>::widen(terms[i])) & mask);
            }
          }
          return total;
        });
        team_once(team, [&] { d_bias(0, team.league_rank()) = Conversion<Real>::narrow(sum); });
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

void Kernels::pool_forward(const Convolution& layer, ConstTensor sums, ConstTensor bias, Tensor y,
                           Winners winners) const {
  with_storage_type(sums.precision, [&](auto real) {
    using Real = decltype(real);
    const auto take = layer.pool == 2 ? take_largest<2, Real> : take_largest<0, Real>;
    take(layer, sums.as<Real>(), bias.as<Real>(), y.as<Real>(), winners);
  });
}

void Kernels::pool_backward(const Convolution& layer, ConstTensor d_y, Winners winners, Tensor d_sums,
                            Tensor d_bias) const {
  if (d_y.precision == Precision::fp32) {
    route_to_winners(layer, d_y.as<std::uint32_t>(), winners, d_sums.as<std::uint32_t>());
  } else {
    route_to_winners(layer, d_y.as<std::uint16_t>(), winners, d_sums.as<std::uint16_t>());
  }
  if (d_bias.empty()) return;
  with_storage_type(d_y.precision, [&](auto real) {
    using Real = decltype(real);
    sum_for_bias(target(), layer.pooled(), d_y.as<Real>(), winners, d_bias.as<Real>());
  });
}

void Kernels::rectify(ConstTensor z, ConstTensor x, Tensor y) const {
  for_each_pack(
      target(), "ops::rectify", z.rows, z.cols, KOKKOS_LAMBDA(Index row, Index col) {
        const Pack gates = load(z, row, col);
        const Pack values = load(x, row, col);
        store(y, row, col, pack_of([&](int i) { return gates[i] <= 0 ? 0.0F : values[i]; }));
      });
}

void Kernels::mark_hits(ConstTensor logits, ops::TokenIds targets, Vector<float> hits) const {
  for_each(
      "ops::mark_hits", logits.rows, KOKKOS_LAMBDA(Index row) {
        Index likeliest = 0;
        float largest = -INFINITY;
        for (Index col = 0; col < logits.cols; ++col) {
          const float logit = load(logits, row, col, 1)[0];
          if (logit <= largest) continue;
          likeliest = col;
          largest = logit;
        }
        hits[row] = likeliest == targets[row] ? 1 : 0;
      });
}

}  // namespace lockstep::portable
