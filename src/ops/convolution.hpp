#pragma once

#include <cstdint>

#include "core/image_shape.hpp"
#include "core/view.hpp"

// Between the layers of a convolutional network a row is one sample's planes, as in PyTorch. Within a
// convolution a row is one plane of all samples, so that the product's vectors run along thousands of places
// and not along a few channels:
//   sums [filters, places] = weight [filters, patch size] * patches [patch size, places]
namespace lockstep::ops {

// A convolution with stride 1 and zero padding, and the max pooling that follows it.
struct Convolution {
  ImageShape in;
  Index filters;
  Index kernel;
  Index padding;
  Index pool;  // the edge and the stride of its windows; what they leave over is dropped

  LOCKSTEP_KERNEL_FUNCTION Index patch_size() const { return in.channels * kernel * kernel; }
  LOCKSTEP_KERNEL_FUNCTION ImageShape convolved() const {
    return {filters, in.height + 2 * padding - kernel + 1, in.width + 2 * padding - kernel + 1};
  }
  LOCKSTEP_KERNEL_FUNCTION ImageShape pooled() const {
    return {filters, convolved().height / pool, convolved().width / pool};
  }
};

// For each window of the pooling: the place of its largest sum in their plane, or kRectified.
using Winners = Vector<std::int32_t>;
constexpr std::int32_t kRectified = -1;

}  // namespace lockstep::ops
