#include "data/images/cifar_batch.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "core/error.hpp"
#include "core/quantity.hpp"
#include "text/reader.hpp"

namespace lockstep::data {
namespace {

constexpr Index kCifarClasses = 10;
constexpr Index kCifarRecordBytes = 1 + 3 * 32 * 32;

}  // namespace

Index count_cifar_batch(const std::filesystem::path& path) {
  std::error_code error;
  const auto bytes = static_cast<Index>(std::filesystem::file_size(path, error));
  if (error) throw InputError(fmt::format("cannot open {}: {}", path.string(), error.message()));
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

}  // namespace lockstep::data
