#include "records/window.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace lockstep::records {

Window::Window(std::string path, std::unique_ptr<Feed> feed, std::string_view start,
               const std::string& encoding)
    : path_(std::move(path)), feed_(std::move(feed)), transcoder_(start, encoding), is_last_(start.empty()) {
  transcoder_.append(start, is_last_, buffer_);
}

std::string_view Window::fill(std::size_t bytes) {
  while (text().size() < bytes && !is_last_) {
    buffer_.erase(0, std::exchange(used_, 0));
    const std::string piece = feed_->read();
    is_last_ = piece.empty();
    transcoder_.append(piece, is_last_, buffer_);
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
