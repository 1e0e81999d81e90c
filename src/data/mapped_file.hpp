#pragma once

#include <cstring>
#include <string>
#include <string_view>

#include "core/index.hpp"

namespace lockstep::data {

// A file mapped for reading. The ranks of a node share its pages, and only those that are touched are read.
class MappedFile {
 public:
  // Throws InputError if the file cannot be opened.
  explicit MappedFile(std::string path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  const std::string& path() const { return path_; }
  Index size() const { return size_; }
  // Its inode, size and times when it was opened.
  const std::string& stamp() const { return stamp_; }
  std::string_view bytes() const { return {data_, static_cast<std::size_t>(size_)}; }

  // The value at byte `offset`, which need not be aligned.
  template <class T>
  T load(Index offset) const {
    T value;
    std::memcpy(&value, data_ + offset, sizeof(T));
    return value;
  }

 private:
  std::string path_;
  std::string stamp_;
  char* data_ = nullptr;
  Index size_ = 0;
};

}  // namespace lockstep::data
