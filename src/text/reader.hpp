#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "core/index.hpp"
#include "core/utf16.hpp"
#include "text/gzip_file.hpp"

namespace lockstep::text {

// Reads a text file or a pipe a piece at a time, the same whichever system saved it: gzip is unpacked, UTF-16
// becomes UTF-8, a byte-order mark is dropped, and CRLF and CR become LF. Errors are InputError, and a file
// that is not text is one.
class Reader {
 public:
  static constexpr std::size_t kPieceBytes = 1 << 18;
  static constexpr Index kLongestLine = Index{256} << 20;

  explicit Reader(std::string path);

  const std::string& path() const { return file_.path(); }
  // Before unpacking, unless it is a pipe.
  Index stored_bytes_read() const { return file_.stored_bytes_read(); }

  // The start of what is left to read: empty only at the end. Valid until the next call.
  std::string_view peek();
  // The same, and moves past it.
  std::string_view next_piece();

  // Without its line end. Returns false at the end.
  bool next_line(std::string& line);
  // Of the last line that next_line() gave, from 1.
  Index line_number() const { return line_number_; }

 private:
  std::string read_bytes();
  void decode(std::string bytes);
  void unify_line_ends();

  GzipFile file_;
  bool at_end_ = false;
  std::optional<Utf16Decoder> utf16_;
  std::string piece_;
  std::size_t consumed_ = 0;
  Index line_number_ = 0;
  // What a piece's end leaves undecided.
  bool after_carriage_return_ = false;
};

}  // namespace lockstep::text
