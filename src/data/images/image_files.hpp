#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "core/image_shape.hpp"

namespace lockstep::data {

enum class ImageSplit { train, test };

// The files in a folder that hold its training or its test images, under their published names: CIFAR-10's
// binary batches, or a pair of IDX files, gzipped or not. Errors are InputError, and name the file.
class ImageFiles {
 public:
  static constexpr Index kMostImages = Index{1} << 30;
  static constexpr Index kLongestEdge = 4096;

  // Reads only headers and sizes.
  ImageFiles(const std::filesystem::path& folder, ImageSplit split);

  // Whether the folder has any file of either format.
  static bool are_in(const std::filesystem::path& folder);

  std::string_view format() const { return labels_.empty() ? "CIFAR-10 batches" : "IDX files"; }
  ImageShape shape() const { return shape_; }
  Index count() const { return count_; }
  // For messages.
  std::string file_of_images() const { return images_.front().string(); }
  std::string file_of_label(Index image) const;
  // Those of batches.meta.txt; there may be none.
  const std::vector<std::string>& class_names() const { return class_names_; }

  // labels: [count()]    pixels: [count(), shape().size()]
  void read(std::uint8_t* labels, std::uint8_t* pixels) const;

 private:
  void open_cifar(const std::filesystem::path& folder, ImageSplit split);
  void open_idx(const std::filesystem::path& folder, ImageSplit split);

  std::vector<std::filesystem::path> images_;  // each has the same number
  std::filesystem::path labels_;               // empty if they are beside their images
  ImageShape shape_;
  Index count_ = 0;
  std::vector<std::string> class_names_;
};

}  // namespace lockstep::data
