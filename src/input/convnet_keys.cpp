#include <algorithm>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "data/images/image_files.hpp"
#include "input/sections.hpp"
#include "input/text.hpp"
#include "input/values.hpp"

namespace lockstep::input {
namespace {

constexpr Index kMostConvnetLayers = 64;  // of each kind
constexpr Index kMostChannels = 4096;
constexpr Index kWidestKernel = 31;
constexpr Index kMostClasses = 256;  // a label is a byte
// Of a sample's features, and of a channel's places in a micro-batch.
constexpr Index kMostElements = 1 << 24;

Field image_shape(ImageShape& target) {
  constexpr Index kEdge = data::ImageFiles::kLongestEdge;
  const std::string accepts = fmt::format("channels x height x width, each 1 to {}", kEdge);
  return {accepts, [&target, accepts](std::string_view text) {
            std::string spelled(text);
            constexpr std::string_view kTimes = "×";
            for (auto at = spelled.find(kTimes); at != kNone; at = spelled.find(kTimes))
              spelled.replace(at, kTimes.size(), "x");
            std::vector<Index> extents;
            for (const std::string_view word : split_words(spelled, "xX*,()[]"))
              extents.push_back(is_number(word) ? parse_count(word) : 0);
            if (extents.size() != 3 || std::ranges::min(extents) < 1 || std::ranges::max(extents) > kEdge)
              throw BadValue(fmt::format("is not a shape; use {}, such as 3x32x32", accepts));
            target = {extents[0], extents[1], extents[2]};
            return target.text();
          }};
}

void check_convolution(const ops::Convolution& layer, Index number, Index micro_batch) {
  const ImageShape convolved = layer.convolved();
  if (layer.padding >= layer.kernel) {
    throw SettingError(
        "model.padding",
        fmt::format("is not below the kernel of convolution {}; use at most {}", number, layer.kernel - 1));
  }
  if (std::min(convolved.height, convolved.width) < 1) {
    throw SettingError("model.kernel",
                       fmt::format("is too wide for convolution {}, whose input is {}; use a smaller kernel, "
                                   "more model.padding or less model.pool",
                                   number, layer.in.text()));
  }
  if (layer.pooled().area() == 0) {
    throw SettingError("model.pool",
                       fmt::format("is too wide for convolution {}, whose output is {}; use at most {}",
                                   number, convolved.text(), std::min(convolved.height, convolved.width)));
  }
  if (convolved.size() > kMostElements) {
    throw SettingError(
        "model.channels",
        fmt::format("makes the output of convolution {} {}, which is more than {} elements; use "
                    "fewer channels, or more model.pool",
                    number, convolved.text(), kMostElements));
  }
  if (const Index most = kMostElements / std::max(convolved.area(), layer.in.area()); micro_batch > most) {
    throw SettingError("train.micro_batch",
                       fmt::format("gives a channel of convolution {} more than {} elements; use at most {}",
                                   number, kMostElements, most));
  }
}

}  // namespace

std::vector<Key> convnet_keys(Targets& targets) {
  using enum OnResume;
  model::ConvnetSettings& model = targets.job.model.convnet;
  const Range layers{1, kMostConvnetLayers};

  // clang-format off
  return only_for(images(targets), {
    {"model.image", image_shape(model.image), required(), fixed,
     "The shape of an image: 3x32x32 for CIFAR-10, 1x28x28 for MNIST."},
    {"model.classes", count(model.classes, 2, kMostClasses), is("10"), fixed,
     "Labels count from 0 to one below this."},
    {"model.channels", counts(model.channels, layers, 1, kMostChannels), required(), fixed,
     "The output channels of each convolution. Each is followed by ReLU and max pooling."},
    {"model.kernel", counts(model.kernel, layers, 1, kWidestKernel), is("3"), fixed,
     "The edge of each convolution's square kernel, or one for all. The stride is 1."},
    {"model.padding", counts(model.padding, layers, 0, kWidestKernel - 1), is("0"), fixed,
     "The zeros around each convolution's input, or one for all; less than its kernel."},
    {"model.pool", counts(model.pool, layers, 1, data::ImageFiles::kLongestEdge), is("2"), fixed,
     "The edge and stride of the pooling after each convolution, or one for all; 1: none."},
    {"model.linear", counts(model.linear, {0, kMostConvnetLayers}, 1, 1 << 17), is("none"), fixed,
     "The width of each hidden linear layer, with ReLU. One more layer, of model.classes, gives the logits."},
    {"model.convolution_dropout", real(model.convolution_dropout, 0, 0.999), is("0"), guarded,
     "Dropout rate after each convolution's pooling."},
  });
  // clang-format on
}

std::vector<Key> image_keys(Targets& targets) {
  using enum OnResume;
  data::ImageSettings& data = targets.job.data.images;
  const Range channels{1, data::ImageFiles::kLongestEdge};

  // clang-format off
  return only_for(images(targets), {
    {"data.mean", reals(data.mean, channels, 0, 1), is("0.5"), guarded,
     "A pixel becomes (byte / 255 - mean) / std. One for each channel, or one for all."},
    {"data.std", reals(data.deviation, channels, 0.001, 10), is("0.5"), guarded,
     "Likewise. `lockstep inspect` prints a folder's own mean and std."},
    {"data.flip", flag(data.flip), is("false"), guarded,
     "Mirror half of the training samples from left to right."},
    {"data.crop", count(data.crop, 0, data::ImageFiles::kLongestEdge), is("0"), guarded,
     "Pad each training sample with this many black pixels, and crop it to its size at a random place."},
  });
  // clang-format on
}

void check_convnet(const Job& job) {
  if (job.model.lora.rank > 0)
    throw SettingError("lora.rank", "is only for language models; remove it, or use model.freeze");
  const model::ConvnetSettings& model = job.model.convnet;
  const auto check_length = [](const char* key, Index length, Index wanted, std::string_view noun) {
    if (length == 1 || length == wanted) return;
    throw SettingError(key, fmt::format("has {} numbers for {}; give one for each, or one for all", length,
                                        counted(wanted, noun)));
  };
  check_length("model.kernel", std::ssize(model.kernel), std::ssize(model.channels), "convolution");
  check_length("model.padding", std::ssize(model.padding), std::ssize(model.channels), "convolution");
  check_length("model.pool", std::ssize(model.pool), std::ssize(model.channels), "convolution");
  if (model.image.size() > kMostElements)
    throw SettingError("model.image",
                       fmt::format("is more than {} elements; use smaller images", kMostElements));
  Index number = 0;
  for (const ops::Convolution& layer : model.convolutions())
    check_convolution(layer, ++number, job.train.micro_batch);
  if (job.model.dropout > 0 && model.linear.empty()) {
    throw SettingError("model.dropout",
                       "has no effect without model.linear; remove it, or use model.convolution_dropout");
  }

  const data::ImageSettings& images = job.data.images;
  check_length("data.mean", std::ssize(images.mean), model.image.channels, "channel");
  check_length("data.std", std::ssize(images.deviation), model.image.channels, "channel");
  if (const Index edge = std::min(model.image.height, model.image.width); images.crop >= edge) {
    throw SettingError("data.crop", fmt::format("could shift all of an image away, for it is the padding and "
                                                "not the size of the crop; use less than {}, such as {}",
                                                edge, edge / 8));
  }
  if (job.parallel.tensor > 1) {
    throw SettingError("parallel.tensor",
                       "splits heads and feed-forward layers, which a convnet does not have; use 1, and more "
                       "data-parallel ranks or parallel.pipeline");
  }
  if (!job.data.path.weights.empty())
    throw SettingError("data.path", "is a blend, which is for text; give one folder of images");
  if (job.run.log_format != LogFormat::lockstep)
    throw SettingError("run.log_format", "is for language models; use lockstep");
}

}  // namespace lockstep::input
