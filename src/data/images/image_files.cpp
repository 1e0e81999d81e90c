#include "data/images/image_files.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "data/images/cifar_batch.hpp"
#include "data/images/idx_file.hpp"

namespace lockstep::data {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kImageFolderAdvice =
    "give the folder that holds CIFAR-10's data_batch_1.bin, or an IDX file train-images-idx3-ubyte[.gz]";

bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(fs::symlink_status(path, unreadable));
}

std::vector<fs::path> cifar_batches(const fs::path& folder, ImageSplit split) {
  if (split == ImageSplit::test) return {folder / "test_batch.bin"};
  std::vector<fs::path> paths;
  for (const int number : {1, 2, 3, 4, 5}) paths.push_back(folder / fmt::format("data_batch_{}.bin", number));
  return paths;
}

// The name that is there, or else the usual one. Some archivers unpack to a name with a dot.
fs::path idx_path(const fs::path& folder, ImageSplit split, bool of_labels) {
  const auto spelled = [&](char joint, std::string_view ending) {
    return folder / fmt::format("{}-{}{}idx{}-ubyte{}", split == ImageSplit::train ? "train" : "t10k",
                                of_labels ? "labels" : "images", joint, of_labels ? 1 : 3, ending);
  };
  for (const std::string_view ending : {"", ".gz"}) {
    for (const char joint : {'-', '.'}) {
      std::error_code unreadable;
      const fs::path path = spelled(joint, ending);
      if (is_there(path) && !fs::is_directory(path, unreadable)) return path;
    }
  }
  return spelled('-', "");
}

bool has_cifar(const fs::path& folder) {
  return std::ranges::any_of(cifar_batches(folder, ImageSplit::train), is_there) ||
         std::ranges::any_of(cifar_batches(folder, ImageSplit::test), is_there);
}

bool has_idx(const fs::path& folder) {
  return std::ranges::any_of(std::array{ImageSplit::train, ImageSplit::test}, [&](ImageSplit split) {
    return is_there(idx_path(folder, split, false)) || is_there(idx_path(folder, split, true));
  });
}

// CIFAR-10's archive unpacks into a folder of its own, and torchvision keeps IDX files in one.
std::optional<fs::path> folder_of_images(const fs::path& given) {
  for (const fs::path& folder : {given, given / "cifar-10-batches-bin", given / "raw"}) {
    if (has_cifar(folder) || has_idx(folder)) return folder;
  }
  return std::nullopt;
}

InputError without_images(const fs::path& given) {
  const std::string name = given.string();
  std::error_code error;
  const fs::file_status status = fs::status(given, error);
  if (status.type() == fs::file_type::not_found)
    return InputError(fmt::format("{} does not exist; {}", name, kImageFolderAdvice));
  if (error) return InputError(fmt::format("cannot read {}: {}", name, error.message()));
  if (name.ends_with(".tar.gz") || name.ends_with(".tar"))
    return InputError(fmt::format("{} is an archive; unpack it with `tar -xf`, and give the folder", name));
  if (!fs::is_directory(status))
    return InputError(fmt::format("{} is not a folder; {}", name, kImageFolderAdvice));
  if (is_there(given / "data_batch_1") || is_there(given / "cifar-10-batches-py")) {
    return InputError(fmt::format(
        "{} holds the Python version of CIFAR-10; use the binary version, cifar-10-binary.tar.gz", name));
  }
  return InputError(fmt::format("{} holds no images; {}", name, kImageFolderAdvice));
}

}  // namespace

bool ImageFiles::are_in(const fs::path& folder) { return folder_of_images(folder).has_value(); }

ImageFiles::ImageFiles(const fs::path& folder, ImageSplit split) {
  const std::optional<fs::path> found = folder_of_images(folder);
  if (!found) throw without_images(folder);
  if (has_cifar(*found) && has_idx(*found)) {
    throw InputError(fmt::format(
        "{} holds both CIFAR-10 batches and IDX files; give each a folder of its own", found->string()));
  }
  has_cifar(*found) ? open_cifar(*found, split) : open_idx(*found, split);
  if (count_ > kMostImages)
    throw InputError(
        fmt::format("{} is part of more than {} images; use fewer", file_of_images(), kMostImages));
}

void ImageFiles::open_cifar(const fs::path& folder, ImageSplit split) {
  images_ = cifar_batches(folder, split);
  std::vector<Index> counts;
  counts.reserve(images_.size());
  for (const fs::path& path : images_) counts.push_back(count_cifar_batch(path));
  if (const auto [least, most] = std::ranges::minmax_element(counts); *least != *most) {
    throw InputError(fmt::format("{} has {} and {} has {}, but the batches are of one size; copy them again",
                                 images_[least - counts.begin()].string(), counted(*least, "image"),
                                 images_[most - counts.begin()].string(), *most));
  }
  shape_ = kCifarShape;
  count_ = counts.front() * std::ssize(counts);
  if (const fs::path names = folder / "batches.meta.txt"; is_there(names))
    class_names_ = read_cifar_class_names(names);
}

void ImageFiles::open_idx(const fs::path& folder, ImageSplit split) {
  images_ = {idx_path(folder, split, /*of_labels=*/false)};
  labels_ = idx_path(folder, split, /*of_labels=*/true);
  const std::vector<Index> extents = IdxFile(images_.front(), IdxFile::kImages).extents();
  count_ = extents[0];
  shape_ = {1, extents[1], extents[2]};
  if (std::max(shape_.height, shape_.width) > kLongestEdge) {
    throw InputError(fmt::format("{} has images of {}; use at most {} pixels each way", file_of_images(),
                                 shape_.text(), kLongestEdge));
  }
  if (const Index labels = IdxFile(labels_, IdxFile::kLabels).extents()[0]; labels != count_) {
    throw InputError(fmt::format("{} has {}, but {} has {}; use files that belong together", labels_.string(),
                                 counted(labels, "label"), file_of_images(), counted(count_, "image")));
  }
}

std::string ImageFiles::file_of_label(Index image) const {
  return (labels_.empty() ? images_[image / (count_ / std::ssize(images_))] : labels_).string();
}

void ImageFiles::read(std::uint8_t* labels, std::uint8_t* pixels) const {
  if (!labels_.empty()) {
    IdxFile(labels_, IdxFile::kLabels).read(labels, count_);
    return IdxFile(images_.front(), IdxFile::kImages).read(pixels, count_ * shape_.size());
  }
  const Index each = count_ / std::ssize(images_);
  for (Index batch = 0; batch < std::ssize(images_); ++batch)
    read_cifar_batch(images_[batch], each, labels + batch * each, pixels + batch * each * shape_.size());
}

}  // namespace lockstep::data
