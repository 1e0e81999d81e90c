#pragma once

#include <string>
#include <vector>

#include "core/image_shape.hpp"
#include "support/scratch.hpp"

// Image files spelt out byte by byte, from their published formats.
namespace lockstep::testing {

// Image i has the label i % classes. Its pixels are noise, and brighter in the rows of its label.
struct MadeUpImages {
  MadeUpImages(Index count, ImageShape shape, Index classes, Index seed);

  std::string labels;
  std::string pixels;
};

std::string idx_file(const std::vector<Index>& extents, const std::string& elements);
std::string gzipped(const std::string& bytes);

// These create the folder, and return its path. The training images have the seed 1, and the test images 2.
std::string write_idx_folder(const Scratch& scratch, const std::string& folder, ImageShape shape,
                             Index classes, Index training, Index test);
std::string write_cifar_folder(const Scratch& scratch, const std::string& folder, Index per_batch);

}  // namespace lockstep::testing
