#pragma once

#include <string>

#include "core/index.hpp"

namespace lockstep {

// An image, or a layer's features of one, is stored as a plane for each channel, and a plane row by row.
struct ImageShape {
  Index channels = 0;
  Index height = 0;
  Index width = 0;

  LOCKSTEP_KERNEL_FUNCTION Index area() const { return height * width; }
  LOCKSTEP_KERNEL_FUNCTION Index size() const { return channels * area(); }

  // 3x32x32
  std::string text() const {
    return std::to_string(channels) + "x" + std::to_string(height) + "x" + std::to_string(width);
  }
  bool operator==(const ImageShape& other) const {
    return channels == other.channels && height == other.height && width == other.width;
  }
};

}  // namespace lockstep
