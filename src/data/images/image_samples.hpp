#pragma once

#include <memory>

#include "core/random.hpp"
#include "data/images/images.hpp"
#include "data/samples.hpp"
#include "data/settings.hpp"

namespace lockstep::data {

// Each epoch in a new order. A sample's flip and crop depend on its number, and so differ between epochs.
std::unique_ptr<Samples> shuffled_images(Images images, const ImageSettings& settings, RandomKey order_key,
                                         RandomKey augmentation_key);

// Only normalised: all those of label 0 in the order of their files, then those of label 1, and so on.
std::unique_ptr<Samples> images_by_class(Images images, const ImageSettings& settings);

}  // namespace lockstep::data
