#include "support/image_files.hpp"

#include <fmt/core.h>
#include <zlib.h>

#include "core/file.hpp"
#include "core/random.hpp"

namespace lockstep::testing {

MadeUpImages::MadeUpImages(Index count, ImageShape shape, Index classes, Index seed) {
  for (Index image = 0; image < count; ++image) {
    labels += static_cast<char>(image % classes);
    for (Index pixel = 0; pixel < shape.size(); ++pixel) {
      const bool is_bright = pixel % shape.area() / shape.width % classes == image % classes;
      pixels += static_cast<char>(RandomKey(seed).at(image).at(pixel).bits() % 160 + (is_bright ? 96 : 0));
    }
  }
}

std::string idx_file(const std::vector<Index>& extents, const std::string& elements) {
  std::string header = {0, 0, 8, static_cast<char>(extents.size())};
  for (const Index extent : extents) {
    for (const int shift : {24, 16, 8, 0}) header += static_cast<char>(extent >> shift);
  }
  return header + elements;
}

std::string gzipped(const std::string& bytes) {
  const Scratch scratch;
  gzFile file = ::gzopen((scratch / "packed").c_str(), "wb");
  ::gzfwrite(bytes.data(), 1, bytes.size(), file);
  ::gzclose(file);
  return read_file(scratch / "packed");
}

std::string write_idx_folder(const Scratch& scratch, const std::string& folder, ImageShape shape,
                             Index classes, Index training, Index test) {
  std::filesystem::create_directories(scratch / folder);
  const auto write = [&](const char* split, Index count, Index seed) {
    const MadeUpImages images(count, shape, classes, seed);
    scratch.write(fmt::format("{}/{}-images-idx3-ubyte", folder, split),
                  idx_file({count, shape.height, shape.width}, images.pixels));
    scratch.write(fmt::format("{}/{}-labels-idx1-ubyte", folder, split), idx_file({count}, images.labels));
  };
  write("train", training, 1);
  write("t10k", test, 2);
  return scratch / folder;
}

std::string write_cifar_folder(const Scratch& scratch, const std::string& folder, Index per_batch) {
  std::filesystem::create_directories(scratch / folder);
  const auto write = [&](const std::string& name, const MadeUpImages& images, Index first) {
    std::string records;
    for (Index image = first; image < first + per_batch; ++image)
      records += images.labels[image] + images.pixels.substr(image * 3072, 3072);
    scratch.write(folder + "/" + name, records);
  };
  const MadeUpImages training(5 * per_batch, {3, 32, 32}, 10, 1);
  for (Index batch = 0; batch < 5; ++batch)
    write(fmt::format("data_batch_{}.bin", batch + 1), training, batch * per_batch);
  write("test_batch.bin", MadeUpImages(per_batch, {3, 32, 32}, 10, 2), 0);
  scratch.write(folder + "/batches.meta.txt",
                "airplane\nautomobile\nbird\ncat\ndeer\ndog\nfrog\nhorse\nship\ntruck\n\n");
  return scratch / folder;
}

}  // namespace lockstep::testing
