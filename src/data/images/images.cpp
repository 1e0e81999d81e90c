#include "data/images/images.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/quantity.hpp"
#include "data/permutation.hpp"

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

// Pixel (y, x) of a sample is pixel (y + down, x + right) of its image, or black outside; then it is flipped.
struct Augmentation {
  Index down = 0;
  Index right = 0;
  bool flip = false;
};

// Turns an image into a sample.
class Preprocessor {
 public:
  Preprocessor(Images images, const ImageSettings& settings) : images_(std::move(images)) {
    for (Index channel = 0; channel < images_.files().shape().channels; ++channel) {
      const auto own = [&](const std::vector<double>& list) { return list[list.size() > 1 ? channel : 0]; };
      Levels& levels = levels_.emplace_back();
      for (std::size_t byte = 0; byte < levels.size(); ++byte)
        levels[byte] = static_cast<float>((byte / kBrightest - own(settings.mean)) / own(settings.deviation));
    }
  }

  const Images& images() const { return images_; }

  void write(Index image, const Augmentation& change, const Sample& sample) const {
    const ImageShape shape = images_.files().shape();
    const Range inside{std::clamp<Index>(-change.right, 0, shape.width),
                       std::clamp<Index>(shape.width - change.right, 0, shape.width)};
    sample.targets[0] = images_.labels()[image];
    for (Index channel = 0; channel < shape.channels; ++channel) {
      const Levels& levels = levels_[channel];
      const std::uint8_t* const plane = images_.pixels(image) + channel * shape.area();
      for (Index y = 0; y < shape.height; ++y) {
        const auto row = sample.pixels.subspan(channel * shape.area() + y * shape.width, shape.width);
        const Index from = y + change.down;
        const Range xs = from >= 0 && from < shape.height ? inside : Range{};
        if (xs.size() < shape.width) std::ranges::fill(row, levels[0]);
        for (Index x = xs.begin; x < xs.end; ++x)
          row[x] = levels[plane[from * shape.width + x + change.right]];
        if (change.flip) std::ranges::reverse(row);
      }
    }
  }

 private:
  using Levels = std::array<float, 256>;  // what each byte becomes

  Images images_;
  std::vector<Levels> levels_;  // by channel
};

class ShuffledImages final : public Samples {
 public:
  ShuffledImages(Images images, const ImageSettings& settings, RandomKey order_key,
                 RandomKey augmentation_key)
      : preprocessor_(std::move(images), settings),
        flips_(settings.flip),
        crop_(settings.crop),
        order_key_(order_key),
        augmentation_key_(augmentation_key) {}

  Index count() const override { return preprocessor_.images().count(); }

  void read(Index number, const Sample& sample) const override {
    const auto draw = [&](Index purpose, Index choices) {
      return static_cast<Index>(augmentation_key_.at(number).at(purpose).bits() % choices);
    };
    preprocessor_.write(permute(number % count(), count(), order_key_.at(number / count())),
                        {.down = draw(0, 2 * crop_ + 1) - crop_,
                         .right = draw(1, 2 * crop_ + 1) - crop_,
                         .flip = flips_ && draw(2, 2) == 1},
                        sample);
  }

 private:
  Preprocessor preprocessor_;
  bool flips_;
  Index crop_;
  RandomKey order_key_;
  RandomKey augmentation_key_;
};

class ImagesByClass final : public Samples {
 public:
  ImagesByClass(Images images, const ImageSettings& settings)
      : preprocessor_(std::move(images), settings), order_(preprocessor_.images().count()) {
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(
        order_, {}, [labels = preprocessor_.images().labels()](auto image) { return labels[image]; });
  }

  Index count() const override { return std::ssize(order_); }
  void read(Index number, const Sample& sample) const override {
    preprocessor_.write(order_[number], {}, sample);
  }

 private:
  Preprocessor preprocessor_;
  std::vector<std::int32_t> order_;
};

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

std::unique_ptr<Samples> shuffled_images(Images images, const ImageSettings& settings, RandomKey order_key,
                                         RandomKey augmentation_key) {
  return std::make_unique<ShuffledImages>(std::move(images), settings, order_key, augmentation_key);
}

std::unique_ptr<Samples> images_by_class(Images images, const ImageSettings& settings) {
  return std::make_unique<ImagesByClass>(std::move(images), settings);
}

}  // namespace lockstep::data
