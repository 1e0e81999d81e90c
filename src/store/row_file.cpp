#include "store/row_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <charconv>
#include <fstream>
#include <string>

namespace lockstep::store {
namespace {

// The bytes up to the end of the last complete row that counts no higher than `last`; 0 without such a row.
Index length_through(const File& file, Index last) {
  std::ifstream lines(file.path(), std::ios::binary);
  Index length = 0;
  Index position = 0;
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    position += std::ssize(line) + 1;
    Index count = 0;
    std::from_chars(line.data(), line.data() + line.size(), count);
    if (count >= 1 && count <= last) length = position;
  }
  if (!lines.eof()) file.fail("read");
  return length;
}

}  // namespace

RowFile::RowFile(const std::filesystem::path& path, std::string_view header, Index resumed)
    : file_(path, O_WRONLY | O_CREAT), length_(length_through(file_, resumed)) {
  if (::ftruncate(file_.descriptor(), length_) != 0) file_.fail("write");
  if (length_ == 0) append(header);
}

void RowFile::append(std::string_view text) {
  unwritten_ += text;
  file_.write_at(length_, std::as_bytes(std::span(unwritten_)));
  length_ += std::ssize(unwritten_);
  unwritten_.clear();
}

void RowFile::sync() {
  append("");
  file_.sync();
}

}  // namespace lockstep::store
