#pragma once

#include <vector>

#include "ops/convolution.hpp"

namespace lockstep::model {

// The [model] keys of the convnet family.
struct ConvnetSettings {
  ImageShape image;
  Index classes{};
  std::vector<Index> channels;  // of each convolution's output
  // One for each convolution, or one for all.
  std::vector<Index> kernel, padding, pool;
  std::vector<Index> linear;  // the widths of the hidden linear layers
  double convolution_dropout{};

  // Each takes the output of the one before.
  std::vector<ops::Convolution> convolutions() const {
    std::vector<ops::Convolution> layers;
    for (const Index filters : channels) {
      const auto own = [&](const std::vector<Index>& list) {
        return list[list.size() > 1 ? layers.size() : 0];
      };
      layers.push_back(
          {layers.empty() ? image : layers.back().pooled(), filters, own(kernel), own(padding), own(pool)});
    }
    return layers;
  }
};

}  // namespace lockstep::model
