#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/random.hpp"
#include "data/images/image_files.hpp"
#include "data/samples.hpp"
#include "data/settings.hpp"

namespace lockstep::data {

constexpr double kBrightest = 255;

// The training or the test images of a folder, as bytes in memory. Copies share them.
class Images {
 public:
  // Throws InputError.
  explicit Images(ImageFiles files, const IndexMemory& memory = unshared_index);

  static Index bytes_for(const ImageFiles& files) { return files.count() * (1 + files.shape().size()); }

  const ImageFiles& files() const { return files_; }
  Index count() const { return files_.count(); }
  std::span<const std::uint8_t> labels() const { return {bytes(), static_cast<std::size_t>(count())}; }
  const std::uint8_t* pixels(Index image) const { return bytes() + count() + image * files_.shape().size(); }

  // How many images each label has, up to the largest that has any.
  std::vector<Index> class_sizes() const;
  // Of all labels and pixels, however they were stored.
  std::string fingerprint() const;

 private:
  const std::uint8_t* bytes() const { return reinterpret_cast<const std::uint8_t*>(memory_.get()); }

  ImageFiles files_;
  std::shared_ptr<const std::byte> memory_;
};

// Reads all of a folder's images, and returns lines for a person. Throws InputError if a file is damaged.
std::string describe_images(const std::string& folder);

// Each epoch in a new order. A sample's flip and crop depend on its number, and so differ between epochs.
std::unique_ptr<Samples> shuffled_images(Images images, const ImageSettings& settings, RandomKey order_key,
                                         RandomKey augmentation_key);

// Only normalised: all those of label 0 in the order of their files, then those of label 1, and so on.
std::unique_ptr<Samples> images_by_class(Images images, const ImageSettings& settings);

}  // namespace lockstep::data
