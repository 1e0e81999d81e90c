#pragma once

#include <memory>
#include <string>

#include "core/index.hpp"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace lockstep::text {

// Reads a file or a pipe from its start, and unpacks it if it is gzip. Errors are InputError.
class GzipFile {
 public:
  explicit GzipFile(std::string path);

  const std::string& path() const { return path_; }
  bool is_compressed() const;
  // Before unpacking, unless it is a pipe.
  Index stored_bytes_read() const;

  // Returns how many bytes there were, which is fewer than `count` only at the end.
  Index read(void* to, Index count);

 private:
  std::string path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  Index bytes_read_ = 0;
};

}  // namespace lockstep::text
