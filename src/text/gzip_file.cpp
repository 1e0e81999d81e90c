#include "text/gzip_file.hpp"

#include <fmt/core.h>
#include <zlib.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "core/error.hpp"

namespace lockstep::text {

GzipFile::GzipFile(std::string path)
    : path_(std::move(path)), file_(::gzopen(path_.c_str(), "rbe"), ::gzclose) {
  if (!file_) throw InputError(fmt::format("cannot open {}: {}", path_, std::strerror(errno)));
  constexpr unsigned kBufferBytes = 128 << 10;
  ::gzbuffer(file_.get(), kBufferBytes);
}

bool GzipFile::is_compressed() const { return ::gzdirect(file_.get()) == 0; }

Index GzipFile::stored_bytes_read() const {
  const Index offset = ::gzoffset(file_.get());
  return offset >= 0 ? offset : bytes_read_;
}

Index GzipFile::read(void* to, Index count) {
  const auto got = static_cast<Index>(::gzfread(to, 1, count, file_.get()));
  int status = Z_OK;
  ::gzerror(file_.get(), &status);
  if (status == Z_ERRNO) throw InputError(fmt::format("cannot read {}: {}", path_, std::strerror(errno)));
  if (status != Z_OK) {
    throw InputError(fmt::format("{} is a gzip file that is {}; copy it again", path_,
                                 status == Z_BUF_ERROR ? "cut short" : "damaged"));
  }
  bytes_read_ += got;
  return got;
}

}  // namespace lockstep::text
