#include "data/images/idx_file.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <system_error>

#include "core/error.hpp"

namespace lockstep::data {
namespace {

Index stored_size_of(const std::filesystem::path& path) {
  std::error_code error;
  const auto bytes = static_cast<Index>(std::filesystem::file_size(path, error));
  if (error) throw InputError(fmt::format("cannot open {}: {}", path.string(), error.message()));
  return bytes;
}

}  // namespace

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

}  // namespace lockstep::data
