#include "data/images/image_files.hpp"

#include <fmt/core.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <optional>
#include <system_error>

#include "core/error.hpp"
#include "core/index.hpp"
#include "core/quantity.hpp"
#include "text/byte_stream.hpp"
#include "text/reader.hpp"

namespace lockstep::data {
namespace {

// An array of bytes in MNIST's format, compressed or not: two zeros, a type, a rank, that many extents as
// big-endian 32-bit numbers, and the elements. Errors are InputError.
class IdxFile {
 public:
  // Ranks.
  static constexpr int kLabels = 1;
  static constexpr int kImages = 3;

  // Reads the header. No extent is 0, and the file is large enough to hold what they promise.
  IdxFile(const std::filesystem::path& path, int rank);

  const std::vector<Index>& extents() const { return extents_; }

  // All the elements, once.
  void read(std::uint8_t* to, Index count);

 private:
  void check_magic(int rank);
  [[noreturn]] void refuse_size(const std::string& found) const;

  Index stored_bytes_;  // first: it refuses a pipe, whose opening would wait for a writer
  text::ByteStream file_;
  std::vector<Index> extents_;
};

Index stored_size_of(const std::filesystem::path& path) {
  std::error_code error;
  const auto bytes = static_cast<Index>(std::filesystem::file_size(path, error));
  if (error) throw InputError(fmt::format("cannot open {}: {}", path.string(), error.message()));
  return bytes;
}

IdxFile::IdxFile(const std::filesystem::path& path, int rank)
    : stored_bytes_(stored_size_of(path)), file_(path.string()) {
  check_magic(rank);

  double elements = 1;
  for (int axis = 0; axis < rank; ++axis) {
    std::array<std::uint8_t, 4> bytes{};
    if (file_.read(bytes.data(), 4) < 4)
      throw InputError(fmt::format("{} is cut short within its header; copy it again", file_.path()));
    extents_.push_back(Index{bytes[0]} << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3]);
    elements *= static_cast<double>(extents_.back());
  }
  if (elements == 0)
    throw InputError(
        fmt::format("{} is an empty array, of {}; use other files", file_.path(), fmt::join(extents_, "x")));

  // So that no memory is taken for what is not there. Deflate packs at most 1032 bytes into one, and nothing
  // packs real images that well.
  const auto stored = static_cast<double>(stored_bytes_);
  const bool is_compressed = file_.is_compressed();
  const double most = is_compressed ? 1032 * stored : stored - 4 * (1 + rank);
  if (elements > most) refuse_size(is_compressed ? "fewer" : fmt::format("only {:.0f}", most));
  if (elements < most && !is_compressed) refuse_size(fmt::format("{:.0f}", most));
}

void IdxFile::check_magic(int rank) {
  constexpr int kUnsignedByte = 0x08;
  constexpr int kLastType = 0x0e;
  std::array<std::uint8_t, 4> magic{};
  const Index count = file_.read(magic.data(), 4);
  if (count == 0) throw InputError(fmt::format("{} is empty; copy it again", file_.path()));
  if (magic[0] == 0x1f && magic[1] == 0x8b)
    throw InputError(fmt::format("{} is compressed twice; unpack it once with `gunzip`", file_.path()));
  if (count < 4 || magic[0] != 0 || magic[1] != 0 || magic[2] < kUnsignedByte || magic[2] > kLastType) {
    throw InputError(
        fmt::format("{} is not an IDX file: it begins with {:02x}, and not 00 00 08 {:02x}; copy it again",
                    file_.path(), fmt::join(magic.begin(), magic.begin() + count, " "), rank));
  }
  if (magic[2] != kUnsignedByte) {
    throw InputError(
        fmt::format("{} holds numbers of IDX type {:#04x}; convert them to unsigned bytes, type 0x08",
                    file_.path(), magic[2]));
  }
  if (magic[3] == rank) return;
  const auto content = [](int of_rank) {
    return of_rank == kLabels   ? "labels"
           : of_rank == kImages ? "images"
                                : fmt::format("{} dimensions", of_rank);
  };
  throw InputError(fmt::format("{} holds {}, and not {}; check the files' names", file_.path(),
                               content(magic[3]), content(rank)));
}

void IdxFile::read(std::uint8_t* to, Index count) {
  if (const Index got = file_.read(to, count); got < count) refuse_size(fmt::format("only {}", got));
  // This also checks a compressed file's sum.
  if (std::uint8_t beyond = 0; file_.read(&beyond, 1) > 0) refuse_size("more");
}

void IdxFile::refuse_size(const std::string& found) const {
  throw InputError(
      fmt::format("{} is cut short or damaged: its header promises {} bytes, and it has {}; copy it again",
                  file_.path(), fmt::join(extents_, "x"), found));
}

// The binary version of CIFAR-10 (Krizhevsky, 2009). A batch has no header, and each of its records is a
// label and then the red, green and blue planes.
constexpr ImageShape kCifarShape{3, 32, 32};
constexpr Index kCifarClasses = 10;
constexpr Index kCifarRecordBytes = 1 + 3 * 32 * 32;

// At least 1.
Index count_cifar_batch(const std::filesystem::path& path) {
  const Index bytes = stored_size_of(path);
  if (bytes == 0) throw InputError(fmt::format("{} is empty; copy it again", path.string()));
  if (bytes % kCifarRecordBytes != 0) {
    throw InputError(fmt::format(
        "{} is cut short, or is no binary batch of CIFAR-10: its {} bytes are {} of {} and {} more; copy it "
        "again",
        path.string(), bytes, counted(bytes / kCifarRecordBytes, "record"), kCifarRecordBytes,
        bytes % kCifarRecordBytes));
  }
  return bytes / kCifarRecordBytes;
}

// labels: [count]    pixels: [count, kCifarShape.size()]
void read_cifar_batch(const std::filesystem::path& path, Index count, std::uint8_t* labels,
                      std::uint8_t* pixels) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw InputError(fmt::format("cannot open {}: {}", path.string(), std::strerror(errno)));
  for (Index image = 0; image < count; ++image) {
    file.read(reinterpret_cast<char*>(labels + image), 1);
    file.read(reinterpret_cast<char*>(pixels + image * kCifarShape.size()), kCifarShape.size());
    if (!file) throw InputError(fmt::format("cannot read image {} of {}", image + 1, path.string()));
    if (labels[image] >= kCifarClasses) {
      throw InputError(
          fmt::format("{} is damaged, or is no batch of CIFAR-10: image {} has the label {}, and not 0 to 9; "
                      "copy it again",
                      path.string(), image + 1, labels[image]));
    }
  }
}

// batches.meta.txt, which has a name on each line.
std::vector<std::string> read_cifar_class_names(const std::filesystem::path& path) {
  constexpr std::size_t kLongestName = 64;
  const auto refuse = [&] {
    return InputError(fmt::format(
        "{} is not {} names, each on a line of its own and of at most {} bytes; mend it, or remove it",
        path.string(), kCifarClasses, kLongestName));
  };
  std::vector<std::string> names;
  text::Reader reader(path.string());
  for (std::string line; reader.next_line(line);) {
    line.erase(line.find_last_not_of(" \t") + 1);
    line.erase(0, line.find_first_not_of(" \t"));
    if (line.empty()) continue;
    const bool has_controls = std::ranges::any_of(line, [](unsigned char letter) { return letter < ' '; });
    if (has_controls || line.size() > kLongestName || std::ssize(names) == kCifarClasses) throw refuse();
    names.push_back(line);
  }
  if (std::ssize(names) != kCifarClasses) throw refuse();
  return names;
}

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
