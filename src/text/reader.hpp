#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "core/index.hpp"
#include "text/byte_stream.hpp"
#include "text/encoding.hpp"

namespace lockstep::text {

// Reads a text file or a pipe a piece at a time, unpacked and converted, so that it is the same whichever
// system saved it. Errors are InputError, and a file that is not text is one.
class Reader {
 public:
  static constexpr std::size_t kPieceBytes = 1 << 18;
  static constexpr Index kLongestLine = Index{256} << 20;

  explicit Reader(std::string path);

  const std::string& path() const { return file_.path(); }

  // The start of what is left to read: empty only at the end. Valid until the next call.
  std::string_view peek();
  // The same, and moves past it.
  std::string_view next_piece();

  // Without its line end. Returns false at the end.
  bool next_line(std::string& line);
  // Of the last line that next_line() gave, from 1.
  Index line_number() const { return line_number_; }

 private:
  void read_piece();

  ByteStream file_;
  bool at_end_ = false;
  std::optional<Transcoder> transcoder_;
  std::string piece_;
  Index first_line_of_piece_ = 1;
  std::size_t consumed_ = 0;
  Index line_number_ = 0;
};

// All that a Reader gives. Over `most_bytes` of it are an InputError.
std::string read_text(const std::string& path, Index most_bytes);

}  // namespace lockstep::text
