#include "records/window.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <boost/algorithm/string/predicate.hpp>
#include <utility>

#include "core/error.hpp"
#include "records/source.hpp"

namespace lockstep::records {

Window::Window(std::string path, std::unique_ptr<Feed> feed, std::string_view start,
               const std::string& encoding)
    : path_(std::move(path)),
      feed_(std::move(feed)),
      transcoder_(start, encoding),
      is_last_(start.empty()),
      may_be_mistaken_(!boost::istarts_with(transcoder_.encoding(), "utf")) {
  append(start);
}

// One --encoding is for all the files, and would turn those in UTF-8 into other letters without any error.
void Window::append(std::string_view bytes) {
  const auto is_ascii = [](char byte) { return static_cast<unsigned char>(byte) < 0x80; };
  if (may_be_mistaken_ && !std::ranges::all_of(bytes, is_ascii)) {
    may_be_mistaken_ = false;
    std::string as_utf8;
    text::Transcoder("", "").append(bytes, is_last_ || bytes.size() < kBatchBytes, as_utf8);
    if (as_utf8.find(text::kInvalidByte) == std::string::npos && !std::ranges::all_of(as_utf8, is_ascii)) {
      throw InputError(fmt::format(
          "{} is UTF-8, which --encoding {} would garble; prepare it on its own, or convert the other "
          "files, as with `iconv -f {} -t UTF-8`",
          path_, encoding(), encoding()));
    }
  }
  transcoder_.append(bytes, is_last_, buffer_);
}

std::string_view Window::fill(std::size_t bytes) {
  while (text().size() < bytes && !is_last_) {
    buffer_.erase(0, std::exchange(used_, 0));
    const std::string piece = feed_->read();
    is_last_ = piece.empty();
    append(piece);
  }
  return text();
}

bool Window::grow() {
  const std::size_t size = text().size();
  if (is_last_ || size > kLongestRow) return false;
  fill(std::min(2 * size, kLongestRow) + 1);
  return true;
}

void Window::end_last_line() {
  if (is_last_ && !text().empty() && !text().ends_with('\n')) buffer_ += '\n';
}

std::string Window::take(std::size_t bytes) {
  if (bytes < buffer_.size() / 2) return buffer_.substr(std::exchange(used_, used_ + bytes), bytes);
  // The larger part stays where it is.
  std::string taken = std::exchange(buffer_, buffer_.substr(used_ + bytes));
  taken.resize(used_ + bytes);
  taken.erase(0, std::exchange(used_, 0));
  return taken;
}

std::string Window::invalid_text() const {
  return fmt::format("the text is not valid {}; {}", encoding(), feed_->remedy());
}

}  // namespace lockstep::records
