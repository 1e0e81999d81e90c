#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "records/feed.hpp"
#include "records/source.hpp"
#include "text/encoding.hpp"

namespace lockstep::records {

constexpr std::size_t kNone = std::string_view::npos;
// How much of a file is seen before its kind is decided.
constexpr std::size_t kLookahead = 4 * kBatchBytes;

// The text of a file that has been read and not yet used. It may hold text::kInvalidByte.
class Window {
 public:
  // `start` is the feed's first piece.
  Window(std::string path, std::unique_ptr<Feed> feed, std::string_view start, const std::string& encoding);

  const std::string& path() const { return path_; }
  const Feed& feed() const { return *feed_; }
  const std::string& encoding() const { return transcoder_.encoding(); }

  // Valid until the next call of fill() or take().
  std::string_view text() const { return std::string_view(buffer_).substr(used_); }
  // Whether the text reaches the end of the file.
  bool is_last() const { return is_last_; }

  // Reads until the text has that many bytes or is the last, and returns it.
  std::string_view fill(std::size_t bytes);
  // Reads about as much again as there is, so that searching anew after each call takes linear time. Returns
  // false if there is no more, or if the text is already longer than a row may be.
  bool grow();
  // Gives the last line of the file a line end, if it is in the window and has none.
  void end_last_line();

  void skip(std::size_t bytes) { used_ += bytes; }
  std::string take(std::size_t bytes);

  // A row's problem, if it holds an invalid byte.
  std::string invalid_text() const;

 private:
  void append(std::string_view bytes);

  std::string path_;
  std::unique_ptr<Feed> feed_;
  text::Transcoder transcoder_;
  std::string buffer_;
  std::size_t used_ = 0;
  bool is_last_ = false;
  bool may_be_mistaken_;  // the encoding is a legacy one, and all has been ASCII so far
};

}  // namespace lockstep::records
