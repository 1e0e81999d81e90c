#include "data/idx_file.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "core/error.hpp"

namespace lockstep::data {

IdxFile::IdxFile(const std::filesystem::path& path, int rank)
    : path_(path.string()), file_(nullptr, ::gzclose) {
  std::error_code error;
  const auto stored = static_cast<double>(std::filesystem::file_size(path, error));
  if (error) throw InputError(fmt::format("cannot open {}: {}", path_, error.message()));
  file_.reset(::gzopen(path_.c_str(), "rbe"));
  if (!file_) throw InputError(fmt::format("cannot open {}: {}", path_, std::strerror(errno)));
  check_magic(rank);

  double elements = 1;
  for (int axis = 0; axis < rank; ++axis) {
    std::array<std::uint8_t, 4> bytes{};
    if (read_bytes(bytes.data(), 4) < 4)
      throw InputError(fmt::format("{} is cut short within its header; copy it again", path_));
    extents_.push_back(Index{bytes[0]} << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3]);
    elements *= static_cast<double>(extents_.back());
  }
  if (elements == 0)
    throw InputError(
        fmt::format("{} is an empty array, of {}; use other files", path_, fmt::join(extents_, "x")));

  // So that no memory is taken for what is not there. Deflate packs at most 1032 bytes into one.
  const bool is_gzip = ::gzdirect(file_.get()) == 0;
  const double most = is_gzip ? 1032 * stored : stored - 4 * (1 + rank);
  if (elements > most) refuse_size(is_gzip ? "fewer" : fmt::format("only {:.0f}", most));
  if (elements < most && !is_gzip) refuse_size(fmt::format("{:.0f}", most));
}

void IdxFile::check_magic(int rank) {
  constexpr int kUnsignedByte = 0x08;
  constexpr int kLastType = 0x0e;
  std::array<std::uint8_t, 4> magic{};
  const Index count = read_bytes(magic.data(), 4);
  if (count == 0) throw InputError(fmt::format("{} is empty; copy it again", path_));
  if (magic[0] == 0x1f && magic[1] == 0x8b)
    throw InputError(fmt::format("{} is compressed twice; unpack it once with `gunzip`", path_));
  if (count < 4 || magic[0] != 0 || magic[1] != 0 || magic[2] < kUnsignedByte || magic[2] > kLastType) {
    throw InputError(
        fmt::format("{} is not an IDX file: it begins with {:02x}, and not 00 00 08 {:02x}; copy it again",
                    path_, fmt::join(magic.begin(), magic.begin() + count, " "), rank));
  }
  if (magic[2] != kUnsignedByte) {
    throw InputError(fmt::format(
        "{} holds numbers of IDX type {:#04x}; convert them to unsigned bytes, type 0x08", path_, magic[2]));
  }
  if (magic[3] == rank) return;
  const auto content = [](int of_rank) {
    return of_rank == kLabels   ? "labels"
           : of_rank == kImages ? "images"
                                : fmt::format("{} dimensions", of_rank);
  };
  throw InputError(fmt::format("{} holds {}, and not {}; check the files' names", path_, content(magic[3]),
                               content(rank)));
}

void IdxFile::read(std::uint8_t* to, Index count) {
  if (const Index got = read_bytes(to, count); got < count) refuse_size(fmt::format("only {}", got));
  // This also makes zlib check its sum.
  if (std::uint8_t beyond = 0; read_bytes(&beyond, 1) > 0) refuse_size("more");
}

Index IdxFile::read_bytes(std::uint8_t* to, Index count) {
  const auto got = static_cast<Index>(::gzfread(to, 1, count, file_.get()));
  int status = Z_OK;
  ::gzerror(file_.get(), &status);
  if (status == Z_ERRNO) throw InputError(fmt::format("cannot read {}: {}", path_, std::strerror(errno)));
  if (status != Z_OK) {
    throw InputError(fmt::format("{} is a gzip file that is {}; copy it again", path_,
                                 status == Z_BUF_ERROR ? "cut short" : "damaged"));
  }
  return got;
}

void IdxFile::refuse_size(const std::string& found) const {
  throw InputError(
      fmt::format("{} is cut short or damaged: its header promises {} bytes, and it has {}; copy it again",
                  path_, fmt::join(extents_, "x"), found));
}

}  // namespace lockstep::data
