#include <algorithm>
#include <array>

#include "host/simd/epilogue.hpp"
#include "host/simd/kernels.hpp"
#include "host/simd/pack.hpp"
#include "ops/recurrence.hpp"
#include "portable/passes.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::host::HWY_NAMESPACE {
namespace {

constexpr Index kChannels = 512;  // of a task
constexpr Index kConvolvedTokens = ops::ShortConvolution::kPiece;

// The rows that meet in one output, the nearest first.
struct Window {
  std::array<ConstRow, ops::kMostTaps> rows;
  Index count = 0;
};

// Some channels' weights, with a row for each tap.
class Taps {
 public:
  Taps(ConstTensor weights, Range channels, Buffers& buffers)
      : rows_{buffers.take(weights.cols * kChannels), weights.cols, channels.size(), kChannels} {
    pack_floats(weights.slice_rows(channels), Depth::across, true, {rows_.data, rows_.stride, kTileCols});
  }

  Index count() const { return rows_.rows; }

  // use(at, the weighted sum) for each vector.
  template <class Use>
  HWY_INLINE void apply(const Window& window, const Use& use) const {
    for_each_vector(rows_.cols, [&](auto at) HWY_ATTR {
      Floats sum = zeros();
      for (Index i = 0; i < window.count; ++i)
        sum = hn::MulAdd(at.load(rows_.row(count() - 1 - i)), at.load(window.rows[i]), sum);
      use(at, sum);
    });
  }

  HWY_INLINE void activate(const Window& window, Row y) const {
    apply(window, [&](auto at, Floats sum) HWY_ATTR { at.store(Silu(sum).value(), y); });
  }

 private:
  Matrix<float> rows_;
};

Window window_of(const ops::ShortConvolution& layer, Index token, Index first_channel) {
  Window window;
  for (; window.count < layer.weights.cols && token >= 0; token = layer.lineage.parent(token))
    window.rows[window.count++] = row_in(layer.x, token, first_channel);
  return window;
}

// work(tokens, channels, their taps, the rest of the scratch memory)
template <class Work>
void run_convolution(const Workers& workers, const char* label, const ops::ShortConvolution& layer,
                     const Work& work) {
  const Index across = ceil_div(layer.x.cols, kChannels);
  workers.run(label, ceil_div(layer.x.rows, kConvolvedTokens) * across,
              [&](Index task, float* scratch) HWY_ATTR {
                const Range channels = piece_of(layer.x.cols, kChannels, task % across);
                Buffers buffers(scratch);
                const Taps taps(layer.weights, channels, buffers);
                work(piece_of(layer.x.rows, kConvolvedTokens, task / across), channels, taps, buffers);
              });
}

}  // namespace

void Kernels::short_convolution_forward(const ops::ShortConvolution& layer, Tensor y) const {
  run_convolution(workers_, "host::short_convolution::forward", layer,
                  [&](Range tokens, Range channels, const Taps& taps, Buffers /*rest*/) HWY_ATTR {
                    for (Index t = tokens.begin; t < tokens.end; ++t)
                      taps.activate(window_of(layer, t, channels.begin), row_in(y, t, channels.begin));
                  });
}

void Kernels::short_convolution_backward(const ops::ShortConvolution& layer, Tensor d_y, Tensor d_x,
                                         Tensor d_weights, Vector<float> scratch) const {
  const auto backward_weights = [&](Range tokens, Range channels, const Taps& taps, Buffers rest) HWY_ATTR {
    const Matrix<float> sums{rest.take(taps.count() * kChannels), taps.count(), channels.size(), kChannels};
    std::fill_n(sums.data, sums.rows * sums.stride, 0.0F);
    for (Index t = tokens.begin; t < tokens.end; ++t) {
      const Window window = window_of(layer, t, channels.begin);
      const Row d_row = row_in(d_y, t, channels.begin);
      taps.apply(window, [&](auto at, Floats sum) HWY_ATTR {
        const Floats d_sum = at.load(d_row) * Silu(sum).slope();
        at.store(d_sum, d_row);
        for (Index i = 0; i < window.count; ++i)
          at.store(hn::MulAdd(d_sum, at.load(window.rows[i]), at.load(sums.row(i))), sums.row(i));
      });
    }
    float* to = &scratch[(tokens.begin / kConvolvedTokens * d_y.cols + channels.begin) * sums.rows];
    for (Index channel = 0; channel < sums.cols; ++channel) {
      for (Index i = sums.rows - 1; i >= 0; --i) *to++ = sums(i, channel);
    }
  };
  run_convolution(workers_, "host::short_convolution::backward_weights", layer, backward_weights);
  if (!d_weights.empty())
    portable::sum_pieces(target(), scratch, ceil_div(d_y.rows, kConvolvedTokens), d_weights);

  const auto backward_input = [&](Range tokens, Range channels, const Taps& taps, Buffers /*rest*/) HWY_ATTR {
    for (Index t = tokens.begin; t < tokens.end; ++t) {
      Window later;
      for (Index u = t; u < std::min(t + taps.count(), d_y.rows) && layer.lineage.first(u) <= t; ++u)
        later.rows[later.count++] = row_in(d_y, u, channels.begin);
      const Row to = row_in(d_x, t, channels.begin);
      taps.apply(later, [&](auto at, Floats sum) HWY_ATTR { at.store(sum, to); });
    }
  };
  run_convolution(workers_, "host::short_convolution::backward_input", layer, backward_input);
}

void Kernels::cached_short_convolution(const ops::ShortConvolution& layer, const ops::Continuation& next,
                                       Tensor y) const {
  // A task has all tokens, so it takes fewer channels.
  constexpr Index kFew = kChannels / 4;
  workers_.run(
      "host::cached_short_convolution", ceil_div(y.cols, kFew), [&](Index task, float* scratch) HWY_ATTR {
        const Range channels = piece_of(y.cols, kFew, task);
        Buffers buffers(scratch);
        const Taps taps(layer.weights, channels, buffers);
        for (Index t = 0; t < y.rows; ++t) {
          const Index position = next.positions[t];
          const Tensor ring = tensor_of(
              {next.states.row(next.slots[t]) + channels.begin, taps.count(), channels.size(), y.cols});
          const Index newest = position % ring.rows;
          copy_rows(layer.x.slice_rows({t, t + 1}).slice_cols(channels),
                    ring.slice_rows({newest, newest + 1}));
          Window window;
          for (; window.count < std::min(ring.rows, position + 1); ++window.count)
            window.rows[window.count] = row_in(ring, (position - window.count) % ring.rows);
          taps.activate(window, row_in(y, t, channels.begin));
        }
      });
}

}  // namespace lockstep::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
