#include "kernel_suite.hpp"

namespace lockstep::testing {
namespace {

constexpr Index kImages = 2;

// Planes of several squares, rows shorter than a vector, a kernel wider than its input, and windows that
// leave something over.
const std::vector<ops::Convolution> kConvolutions = {{{2, 9, 12}, 3, /*kernel=*/5, /*padding=*/0, /*pool=*/2},
                                                     {{1, 35, 67}, 2, 3, 1, 2},
                                                     {{1, 36, 34}, 1, 2, 0, 1},
                                                     {{3, 2, 3}, 2, 4, 3, 3}};

// use(row, col of the patches; sample, element of the image) wherever a patch is not padding.
template <class Use>
void for_each_patch_element(const ops::Convolution& layer, const Use& use) {
  const ImageShape out = layer.convolved();
  for (Index row = 0; row < layer.patch_size(); ++row) {
    for (Index col = 0; col < kImages * out.area(); ++col) {
      const Index y = col % out.area() / out.width + row / layer.kernel % layer.kernel - layer.padding;
      const Index x = col % out.width + row % layer.kernel - layer.padding;
      if (y < 0 || y >= layer.in.height || x < 0 || x >= layer.in.width) continue;
      use(row, col, col / out.area(),
          (row / layer.kernel / layer.kernel * layer.in.height + y) * layer.in.width + x);
    }
  }
}

TEST_P(Kernel, GathersAndFoldsPatches) {
  for (const ops::Convolution& layer : kConvolutions) {
    const Doubles x = random(kImages, layer.in.size());
    const Doubles d_patches = random(layer.patch_size(), kImages * layer.convolved().area());
    Doubles patches{d_patches.rows, d_patches.cols};
    Doubles d_x{x.rows, x.cols};
    for_each_patch_element(layer, [&](Index row, Index col, Index sample, Index element) {
      patches(row, col) = x(sample, element);
      d_x(sample, element) += d_patches(row, col);
    });

    const OnDevice gathered(patches.rows, patches.cols, precision);
    kernels().gather_patches(layer, OnDevice(x, precision), gathered);
    EXPECT_EQ(gathered.read().values, patches.values) << layer.in.text();
    const OnDevice folded(x.rows, x.cols, precision);
    kernels().fold_patches(layer, OnDevice(d_patches, precision), folded);
    EXPECT_LT(relative_error(folded, d_x), kRounding) << layer.in.text();
  }
}

// Rounded to 16 bits, some windows have two largest sums, and the first must win.
TEST_P(Kernel, Pools) {
  for (const ops::Convolution& layer : kConvolutions) {
    const ImageShape in = layer.convolved();
    const ImageShape out = layer.pooled();
    const Doubles sums = random(layer.filters, kImages * in.area());
    const Doubles bias = random(1, layer.filters);
    const Doubles d_y = random(kImages, out.size());
    Doubles d_sums{sums.rows, sums.cols};
    Doubles d_bias{1, layer.filters};
    const Doubles y = tabulate(kImages, out.size(), [&](Index sample, Index element) {
      const Index filter = element / out.area();
      const Index corner = sample * in.area() +
                           (element % out.area() / out.width * in.width + element % out.width) * layer.pool;
      Index winner = corner;
      for (Index i = 0; i < layer.pool * layer.pool; ++i) {
        const Index place = corner + i / layer.pool * in.width + i % layer.pool;
        if (sums(filter, place) > sums(filter, winner)) winner = place;
      }
      const double z = sums(filter, winner) + bias(0, filter);
      if (z > 0) d_bias(0, filter) += d_sums(filter, winner) = d_y(sample, element);
      return std::max(z, 0.0);
    });

    const ops::Allocation memory("test", kImages * out.size() * 4);
    const ops::Winners winners = vector_of<std::int32_t>(memory.memory());
    const OnDevice pooled(kImages, out.size(), precision);
    kernels().pool_forward(layer, OnDevice(sums, precision), OnDevice(bias, precision), pooled, winners);
    EXPECT_LT(relative_error(pooled, y), kRounding) << layer.in.text();
    const OnDevice routed(sums.rows, sums.cols, precision);
    const OnDevice summed(1, layer.filters, precision);
    kernels().pool_backward(layer, OnDevice(d_y, precision), winners, routed, summed);
    EXPECT_EQ(routed.read().values, d_sums.values) << layer.in.text();
    EXPECT_LT(relative_error(summed, d_bias), kRounding) << layer.in.text();
  }
}

TEST_P(Kernel, KeepsANanThroughPoolingAndRelu) {
  const ops::Allocation memory("test", 4);
  for (Index place = 0; place < 4; ++place) {
    Doubles sums = random(1, 4);
    sums(0, place) = std::nan("");
    const OnDevice y(Doubles{1, 1}, precision);
    kernels().pool_forward({{1, 2, 2}, 1, 1, 0, 2}, OnDevice(sums, precision),
                           OnDevice(random(1, 1), precision), y, vector_of<std::int32_t>(memory.memory()));
    kernels().rectify(y, y, y);
    EXPECT_TRUE(std::isnan(y.read()(0, 0))) << place;
  }
}

TEST_P(Kernel, Rectifies) {
  const Doubles z = random(3, 21);
  const Doubles x = random(3, 21);
  const OnDevice y(z, precision);
  kernels().rectify(y, OnDevice(x, precision), y);
  EXPECT_EQ(y.read().values,
            tabulate(3, 21, [&](Index r, Index c) { return z(r, c) > 0 ? x(r, c) : 0; }).values);
}

TEST_P(Kernel, MarksHits) {
  const Doubles logits{5, 3, {1, 2, 3, /**/ -3, -1, -2, /**/ 2, 2, 1, /**/ 2, 2, 1, /**/ 5, 0, 0}};
  const OnDevice hits(1, 5);
  kernels().mark_hits(OnDevice(logits, precision), Ids({2, 1, 0, 1, -1}), hits.row());
  EXPECT_EQ(hits.read().values, (std::vector<double>{1, 1, 1, 0, 0}));
}

}  // namespace
}  // namespace lockstep::testing
