#include "data/images/images.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <zlib.h>

#include <algorithm>
#include <cmath>

#include "core/quantity.hpp"

namespace lockstep::data {
namespace {

// "mean 0.286, std 0.353", as data.mean and data.std would have them.
std::string describe_levels(const Images& images) {
  const ImageShape shape = images.files().shape();
  std::vector<double> means;
  std::vector<double> deviations;
  for (Index channel = 0; channel < shape.channels; ++channel) {
    Index sum = 0;
    Index squares = 0;
    for (Index image = 0; image < images.count(); ++image) {
      for (const Index byte : std::span(images.pixels(image) + channel * shape.area(), shape.area())) {
        sum += byte;
        squares += byte * byte;
      }
    }
    const auto pixels = static_cast<double>(images.count() * shape.area());
    const double mean = sum / pixels;
    means.push_back(mean / kBrightest);
    deviations.push_back(std::sqrt(std::max(0.0, squares / pixels - mean * mean)) / kBrightest);
  }
  return fmt::format("mean {:.4f}, std {:.4f}", fmt::join(means, ","), fmt::join(deviations, ","));
}

}  // namespace

Images::Images(ImageFiles files, const IndexMemory& memory)
    : files_(std::move(files)), memory_(memory(bytes_for(files_), [this](std::byte* to) {
        auto* const labels = reinterpret_cast<std::uint8_t*>(to);
        files_.read(labels, labels + files_.count());
      })) {}

std::vector<Index> Images::class_sizes() const {
  std::vector<Index> sizes(std::ranges::max(labels()) + 1);
  for (const std::uint8_t label : labels()) ++sizes[label];
  return sizes;
}

std::string Images::fingerprint() const {
  return fmt::format("{}x{}-{:08x}", count(), files_.shape().text(),
                     ::crc32_z(0, bytes(), bytes_for(files_)));
}

std::string describe_images(const std::string& folder) {
  std::string lines;
  for (const ImageSplit split : {ImageSplit::train, ImageSplit::test}) {
    const Images images{ImageFiles(folder, split)};
    if (lines.empty()) lines = fmt::format("Images {}: {}\n", folder, images.files().format());
    lines +=
        fmt::format("  {:<12}{} of {}; {}\n  {:<12}{}\n", split == ImageSplit::train ? "training" : "test",
                    counted(images.count(), "image"), images.files().shape().text(), describe_levels(images),
                    "  by label", fmt::join(images.class_sizes(), ", "));
  }
  return lines + "All files are whole.";
}

}  // namespace lockstep::data
